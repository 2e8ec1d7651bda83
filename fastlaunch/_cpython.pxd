# The parts of CPython that the core uses directly. A `PyObject*` here is always a borrowed reference.

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

cdef extern from "<alloca.h>" nogil:
    void* alloca(size_t size)

cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFloat_Pack2(x, p, le) _PyFloat_Pack2(x, (unsigned char*)(p), le)
    #endif
    #if PY_VERSION_HEX < 0x030C0000
    #define PyFunction_SetVectorcall(f, call) ((f)->vectorcall = (call))
    #define PyUnstable_Long_IsCompact(n) ((size_t)(Py_SIZE(n) + 1) < 3)
    #define PyUnstable_Long_CompactValue(n) (Py_SIZE(n) * (Py_ssize_t)(n)->ob_digit[0])
    #endif
    /* Python 3.13 does not keep the tag of a split dict up to date, and 3.14 has no tag. */
    #pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    #if PY_VERSION_HEX < 0x030D0000
    #define dict_version(d) (((PyDictObject*)(d))->ma_version_tag)
    #elif PY_VERSION_HEX < 0x030E0000
    #define dict_version(d) (((PyDictObject*)(d))->ma_values ? 0 : ((PyDictObject*)(d))->ma_version_tag)
    #else
    #define dict_version(d) 0
    #endif
    """
    ctypedef struct Type "PyTypeObject":
        const char* tp_name
        Py_ssize_t tp_basicsize
        Py_ssize_t tp_vectorcall_offset
        unsigned long tp_flags
        unsigned int tp_version_tag  # changes with the type or a base; 0 while unknown
    ctypedef PyObject* (*vectorcallfunc)(PyObject*, PyObject* const*, size_t, PyObject*) noexcept
    ctypedef struct PyLongObject
    ctypedef struct PyFunctionObject:
        vectorcallfunc vectorcall

    Type PyLong_Type, PyFloat_Type, PyBool_Type, PyTuple_Type, PyList_Type, PyUnicode_Type, PyDict_Type
    PyObject* Py_None
    PyObject* Py_True
    PyObject* Py_False
    unsigned long Py_TPFLAGS_HAVE_VECTORCALL

    uint64_t dict_version(PyObject* mapping)  # no other dict, or state of this one, has it; 0 if unknown
    Type* Py_TYPE(PyObject* value)
    Py_ssize_t Py_REFCNT(PyObject* value)
    Py_ssize_t Py_SIZE(PyObject* sequence)
    void incref "Py_INCREF"(PyObject* value)
    void decref "Py_DECREF"(PyObject* value)
    PyObject** PySequence_Fast_ITEMS(PyObject* sequence)
    object PySequence_Fast(object sequence, const char* message)
    PyObject** _PyObject_GetDictPtr(PyObject* value)
    PyObject* _PyType_Lookup(Type* cls, object name)
    PyObject* PyDict_GetItem(PyObject* mapping, object key)
    int PyDict_SetItem(object mapping, PyObject* key, PyObject* value) except -1
    bint PyDict_Next(PyObject* mapping, Py_ssize_t* position, PyObject** key, PyObject** value)
    bint PyUnstable_Long_IsCompact(PyLongObject* number)
    Py_ssize_t PyUnstable_Long_CompactValue(PyLongObject* number)
    double PyFloat_AS_DOUBLE(PyObject* number)
    int PyFloat_Pack2(double number, char* out, int little_endian) except -1
    Py_ssize_t PyVectorcall_NARGS(size_t nargsf)
    object PyObject_Vectorcall(object function, PyObject** args, size_t nargsf, PyObject* kwnames)
    object PyVectorcall_Call(object function, tuple args, dict kwargs)
    void PyFunction_SetVectorcall(PyFunctionObject* function, vectorcallfunc call)
    void* PyThreadState_Get()
    int Py_EnterRecursiveCall(const char* where) except 1
    void Py_LeaveRecursiveCall()


# The last answer to one look-up. It owns nothing, and is believed only while the versions match.
cdef struct Memo:
    uint64_t version
    PyObject* value
    unsigned int type_version
    PyObject* inherited


cdef inline PyObject* item(Memo* memo, PyObject* mapping, key) noexcept:
    """`mapping[key]`, or NULL. One memo serves one key."""
    cdef uint64_t version = dict_version(mapping)
    if version != memo.version or version == 0:
        memo.value = PyDict_GetItem(mapping, key)
        memo.version = version
    return memo.value


cdef inline PyObject* class_attribute(Memo* memo, Type* cls, name) noexcept:
    if cls.tp_version_tag != memo.type_version or memo.type_version == 0:
        memo.inherited = _PyType_Lookup(cls, name)
        memo.type_version = cls.tp_version_tag
    return memo.inherited


cdef inline PyObject* instance_dict(PyObject* owner) noexcept:
    cdef PyObject** place = _PyObject_GetDictPtr(owner)
    return place[0] if place != NULL else NULL


cdef inline PyObject* attribute(Memo* memo, PyObject* owner, PyObject* attributes, name) noexcept:
    """A plain attribute of `owner`, whose instance dict is `attributes`; None if it has none."""
    cdef PyObject* value = item(memo, attributes, name) if attributes != NULL else NULL
    if value == NULL:
        value = class_attribute(memo, Py_TYPE(owner), name)
    return value if value != NULL else Py_None


cdef inline bint is_small_int(PyObject* value) noexcept:
    """An exact int of one digit: under 2**30 in size."""
    return Py_TYPE(value) == &PyLong_Type and PyUnstable_Long_IsCompact(<PyLongObject*>value)


cdef inline Py_ssize_t small_int(PyObject* value) noexcept:
    return PyUnstable_Long_CompactValue(<PyLongObject*>value)


cdef inline PyObject** items(sequence) noexcept:
    """The elements of a tuple or a list."""
    return PySequence_Fast_ITEMS(<PyObject*>sequence)
