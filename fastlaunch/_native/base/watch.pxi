# Noticing changes to Triton's state without reading it all on every launch.
#
# State is read through `item` and `attribute`, which have CPython watch each dict and class that they touch. Any
# change to one of those starts a new epoch, and so does giving an instance of such a class another `__dict__`.
#
# Rules for epochs:
# - To revalidate, take a `stamp()` first, then read, and store the stamp last.
# - While `is_current(stamp)`, what was read is still true, and its borrowed references are still alive.
# - Any Python code can end the epoch, so ask again after a callback.
# - Lists cannot be watched: see `length_of`. Whoever reads state by other means calls `end_epoch`.
# - Before Python 3.12 there are no watchers and no stamp is ever current. The memos then keep each reading short.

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


cdef PyGetSetDef plain_dict_access, watched_dict_access


cdef int replace_dict(PyObject* owner, PyObject* mapping, void* closure) noexcept:
    global epoch
    epoch += 1
    return plain_dict_access.set(owner, mapping, closure)


cdef void watch_class(Type* cls) noexcept:
    """No watcher is told of `instance.__dict__ = other`, so the class's setter for that is wrapped."""
    PyType_Watch(type_watcher, <PyObject*>cls)
    cdef PyObject* found = type_lookup(cls, "__dict__")
    if found != NULL and Py_TYPE(found) == &PyGetSetDescr_Type and getset_of(found)[0].set == plain_dict_access.set:
        getset_of(found)[0] = &watched_dict_access


cdef start_watching():
    global type_watcher, dict_watcher, plain_dict_access, watched_dict_access
    descriptor = vars(type("Plain", (), {}))["__dict__"]
    if Py_TYPE(<PyObject*>descriptor) != &PyGetSetDescr_Type:
        return
    plain_dict_access = watched_dict_access = getset_of(<PyObject*>descriptor)[0][0]
    watched_dict_access.set = replace_dict
    try:
        type_watcher = PyType_AddWatcher(type_changed)
        dict_watcher = PyDict_AddWatcher(dict_changed)
    except RuntimeError:  # this Python has no watchers, or none left
        pass


cdef inline uint64_t stamp() noexcept:
    return epoch if dict_watcher >= 0 else 0


cdef inline bint is_current(uint64_t taken) noexcept:
    return taken == epoch


cdef inline void end_epoch() noexcept:
    global epoch
    epoch += 1


cdef int set_within_epoch(owner, name, value) except -1:
    """`setattr`, for an attribute that the core writes often and whose only reader is the caller."""
    global unwatched_key
    unwatched_key = <PyObject*>name
    try:
        setattr(owner, name, value)
    finally:
        unwatched_key = NULL
    return 0


cdef inline uint64_t reliable_version(PyObject* mapping) noexcept:
    """For a dict that has not been through `watch`."""
    return 0 if dict_changes_silently(mapping) else dict_version(mapping)


cdef void watch(PyObject* mapping) noexcept:
    if dict_changes_silently(mapping):  # inserting a non-string key converts a split dict to a combined one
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


cdef void watch_class_dicts(Type* cls) noexcept:
    """From Python 3.13 a class gets no more versions after a thousand changes, and then calls no type watcher."""
    cdef Py_ssize_t i
    cdef PyObject* attributes
    for i in range(Py_SIZE(cls.tp_mro)):
        attributes = (<Type*>tuple_items(cls.tp_mro)[i]).tp_dict
        if attributes != NULL:  # built-in classes have none here, and never change
            watch(attributes)


cdef inline PyObject* class_attribute(Memo* memo, Type* cls, name) noexcept:
    if type_version(cls) != memo.type_version or memo.type_version == 0:
        if type_watcher >= 0:
            watch_class(cls)
        memo.inherited = type_lookup(cls, name)
        memo.type_version = type_version(cls)
        if unlikely(memo.type_version == 0):
            watch_class_dicts(cls)
    return memo.inherited


cdef PyObject* attribute(Memo* memo, PyObject* owner, name) noexcept:
    """A plain attribute of `owner` or of its class; None if there is none."""
    if owner == NULL:
        return Py_None
    cdef PyObject* inherited = class_attribute(memo, Py_TYPE(owner), name)
    cdef PyObject* value = item(memo, instance_dict(owner), name)
    return value if value != NULL else inherited if inherited != NULL else Py_None


cdef Py_ssize_t[2] fixed_lengths = [0, 1]


cdef inline Py_ssize_t* length_of(PyObject* sequence) noexcept:
    """Where to read a list's length on each launch. None counts as empty, and any other object as not empty."""
    if Py_TYPE(sequence) == &PyList_Type:
        return &(<PyVarObject*>sequence).ob_size
    return &fixed_lengths[sequence != Py_None]


def probe_private_interfaces(owner, name):
    """What cpython.h says of an object and one attribute of its class, for `python_private` to check."""
    cdef Type* cls = Py_TYPE(<PyObject*>owner)
    cdef PyObject* attributes = instance_dict(<PyObject*>owner)
    inherited = or_none(type_lookup(cls, name))
    return or_none(attributes), reliable_version(attributes) if attributes != NULL else 0, inherited, type_version(cls)


def probe_inline_attributes(owner):
    return has_inline_attributes(<PyObject*>owner)
