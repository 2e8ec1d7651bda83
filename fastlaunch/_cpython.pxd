# The parts of CPython that the core uses directly. A `PyObject*` is always a borrowed reference.

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef extern from "<alloca.h>" nogil:
    void* alloca(size_t size)

cdef extern from "Python.h":
    """
    extern char** environ;
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFloat_Pack2(x, p, le) _PyFloat_Pack2(x, (unsigned char*)(p), le)
    #endif
    #if PY_VERSION_HEX < 0x030C0000
    #define PyFunction_SetVectorcall(f, call) ((f)->vectorcall = (call))
    #define PyUnstable_Long_IsCompact(n) ((size_t)(Py_SIZE(n) + 1) < 3)
    #define PyUnstable_Long_CompactValue(n) (Py_SIZE(n) * (Py_ssize_t)(n)->ob_digit[0])
    #define PyDict_AddWatcher(callback) (PyErr_SetNone(PyExc_RuntimeError), (void)(callback), -1)
    #define PyType_AddWatcher PyDict_AddWatcher
    #define PyDict_Watch(watcher, mapping) 0
    #define PyType_Watch(watcher, cls) 0
    typedef int PyDict_WatchEvent;
    #endif
    #pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    #if PY_VERSION_HEX < 0x030E0000
    #define dict_version(d) (((PyDictObject*)(d))->ma_version_tag)
    #else
    #define dict_version(d) 0
    #endif
    """
    char** environ
    bint likely(bint condition)
    bint unlikely(bint condition)

    ctypedef PyObject* (*vectorcallfunc)(PyObject*, PyObject* const*, size_t, PyObject*) noexcept
    ctypedef PyObject* (*binaryfunc)(PyObject*, PyObject*) noexcept
    ctypedef struct PyMappingMethods:
        binaryfunc mp_subscript
    ctypedef struct Type "PyTypeObject":
        Py_ssize_t tp_basicsize
        Py_ssize_t tp_vectorcall_offset
        PyMappingMethods* tp_as_mapping
        object (*tp_descr_get)(PyObject*, PyObject*, PyObject*)
        unsigned long tp_flags
        unsigned int tp_version_tag  # changes with the type or a base; 0 while unknown
    ctypedef struct PyVarObject:
        Py_ssize_t ob_size
    ctypedef struct PyDictObject:
        void* ma_keys
        void* ma_values  # NULL unless the dict is split
    ctypedef struct PyTupleObject:
        PyObject* ob_item[1]
    ctypedef struct PyLongObject
    ctypedef struct PyFunctionObject:
        vectorcallfunc vectorcall
    ctypedef int PyDict_WatchEvent

    int PY_VERSION_HEX
    unsigned long Py_TPFLAGS_HAVE_VECTORCALL, Py_TPFLAGS_HEAPTYPE
    Type PyLong_Type, PyFloat_Type, PyTuple_Type, PyList_Type, PyUnicode_Type, PyDict_Type, PyGetSetDescr_Type
    PyObject* Py_None
    PyObject* Py_True
    PyObject* Py_False

    Type* Py_TYPE(PyObject* value)
    Py_ssize_t Py_REFCNT(PyObject* value)
    Py_ssize_t Py_SIZE(PyObject* sequence)
    void incref "Py_INCREF"(PyObject* value)
    void decref "Py_DECREF"(PyObject* value)
    bint PyObject_GC_IsTracked(PyObject* value)
    void PyObject_GC_Track(PyObject* value)
    PyObject** _PyObject_GetDictPtr(PyObject* value)
    PyObject* _PyType_Lookup(Type* cls, object name)
    int PyType_AddWatcher(int (*callback)(Type*) noexcept) except -1
    int PyType_Watch(int watcher, PyObject* cls)

    uint64_t dict_version(PyObject* mapping)  # no other dict, or state of this one, has it; 0 if unknown
    PyObject* PyDict_GetItem(PyObject* mapping, object key)
    int PyDict_SetItem(object mapping, PyObject* key, PyObject* value) except -1
    bint PyDict_Next(PyObject* mapping, Py_ssize_t* position, PyObject** key, PyObject** value)
    int PyDict_AddWatcher(int (*callback)(PyDict_WatchEvent, PyObject*, PyObject*, PyObject*) noexcept) except -1
    int PyDict_Watch(int watcher, PyObject* mapping)

    PyObject** PySequence_Fast_ITEMS(PyObject* sequence)
    object PySequence_Fast(object sequence, const char* message)
    bint PyUnstable_Long_IsCompact(PyLongObject* number)
    Py_ssize_t PyUnstable_Long_CompactValue(PyLongObject* number)
    double PyFloat_AS_DOUBLE(PyObject* number)
    int PyFloat_Pack2(double number, char* out, int little_endian) except -1

    Py_ssize_t PyVectorcall_NARGS(size_t nargsf)
    object PyObject_Vectorcall(object function, PyObject** args, size_t nargsf, PyObject* kwnames)
    object PyObject_CallOneArg(PyObject* function, object argument)
    object PyVectorcall_Call(object function, tuple args, dict kwargs)
    object PyMethod_New(object function, object first)
    bint PyFunction_Check(PyObject* value)
    void PyFunction_SetVectorcall(PyFunctionObject* function, vectorcallfunc call)
    void* PyThreadState_Get()


cdef inline bint is_small_int(PyObject* value) noexcept:
    """An exact int of one digit: under 2**30 in size."""
    return Py_TYPE(value) == &PyLong_Type and PyUnstable_Long_IsCompact(<PyLongObject*>value)


cdef inline Py_ssize_t small_int(PyObject* value) noexcept:
    return PyUnstable_Long_CompactValue(<PyLongObject*>value)


cdef inline PyObject** items(PyObject* sequence) noexcept:
    """The elements of a tuple or a list."""
    return PySequence_Fast_ITEMS(sequence)


cdef inline PyObject** tuple_items(PyObject* sequence) noexcept:
    return (<PyTupleObject*>sequence).ob_item


cdef inline PyObject* instance_dict(PyObject* owner) noexcept:
    cdef PyObject** place = _PyObject_GetDictPtr(owner)
    return place[0] if place != NULL else NULL
