# Noticing changes to Triton's state without reading it all on every launch.
#
# State is read through `item` and `attribute`, which have CPython watch each dict and class that they touch. Any
# change to one of those advances `epoch`. So what was read is still true, and its borrowed references still alive,
# as long as the stamp taken before the reading equals `epoch`. Before Python 3.12 there are no watchers and no stamp
# ever matches; the memos then keep each reading short.

cdef uint64_t epoch = 1
cdef int dict_watcher = -1, type_watcher = -1
cdef PyObject* unwatched_key = NULL  # while the core itself writes it


cdef int dict_changed(PyDict_WatchEvent _event, PyObject* _mapping, PyObject* key, PyObject* _value) noexcept:
    global epoch
    epoch += key == NULL or key != unwatched_key
    return 0


cdef int type_changed(Type* _cls) noexcept:
    global epoch
    epoch += 1
    return 0


try:
    type_watcher = PyType_AddWatcher(type_changed)
    dict_watcher = PyDict_AddWatcher(dict_changed)
except RuntimeError:  # this Python has none, or none left
    pass


cdef inline uint64_t stamp() noexcept:
    return epoch if dict_watcher >= 0 else 0


cdef inline bint changes_silently(PyObject* mapping) noexcept:
    """Python 3.13 can set an attribute behind the back of a split dict."""
    return PY_VERSION_HEX >= 0x030D0000 and (<PyDictObject*>mapping).ma_values != NULL


cdef inline uint64_t reliable_version(PyObject* mapping) noexcept:
    """For a dict that has not been through `watch`."""
    return 0 if changes_silently(mapping) else dict_version(mapping)


cdef void watch(PyObject* mapping) noexcept:
    if changes_silently(mapping):  # a key that is no string joins it for good
        (<dict>mapping)[None] = None
        del (<dict>mapping)[None]
    if dict_watcher >= 0:
        PyDict_Watch(dict_watcher, mapping)


# The last answer to one look-up. It owns nothing, and is believed only while the versions match.
cdef struct Memo:
    uint64_t version
    PyObject* value
    unsigned int type_version
    PyObject* inherited


cdef inline PyObject* item(Memo* memo, PyObject* mapping, key) noexcept:
    """`mapping[key]`, or NULL. One memo serves one key."""
    if mapping == NULL:
        return NULL
    if dict_version(mapping) != memo.version or memo.version == 0:
        watch(mapping)
        memo.value = PyDict_GetItem(mapping, key)
        memo.version = dict_version(mapping)
    return memo.value


cdef inline PyObject* class_attribute(Memo* memo, Type* cls, name) noexcept:
    global epoch
    if cls.tp_version_tag != memo.type_version or memo.type_version == 0:
        if type_watcher >= 0:
            PyType_Watch(type_watcher, <PyObject*>cls)
        memo.inherited = _PyType_Lookup(cls, name)
        memo.type_version = cls.tp_version_tag
        epoch += memo.type_version == 0  # a class that has run out of versions tells no watcher
    return memo.inherited


cdef PyObject* attribute(Memo* memo, PyObject* owner, name) noexcept:
    """A plain attribute of `owner` or of its class; None if there is none."""
    if owner == NULL:
        return Py_None
    cdef PyObject* value = item(memo, instance_dict(owner), name)
    if value == NULL:
        value = class_attribute(memo, Py_TYPE(owner), name)
    return value if value != NULL else Py_None


cdef Py_ssize_t ZERO = 0, NOT_ZERO = 1


cdef inline Py_ssize_t* length_of(PyObject* sequence) noexcept:
    """Lists cannot be watched, so this gives where to look. Anything else counts as not empty."""
    return &(<PyVarObject*>sequence).ob_size if Py_TYPE(sequence) == &PyList_Type else &NOT_ZERO
