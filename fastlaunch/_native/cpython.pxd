# The parts of CPython that the core uses directly. A `PyObject*` is always a borrowed reference.

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef extern from "<alloca.h>" nogil:
    void* alloca(size_t size)

cdef extern from "cpython.h":
    char** environ
    bint likely(bint condition)
    bint unlikely(bint condition)
    void prefetch "__builtin_prefetch"(const void* address)

    ctypedef PyObject* (*vectorcallfunc)(PyObject*, PyObject* const*, size_t, PyObject*) noexcept
    ctypedef struct Type "PyTypeObject":
        Py_ssize_t tp_basicsize
        Py_ssize_t tp_vectorcall_offset
        object (*tp_descr_get)(PyObject*, PyObject*, PyObject*)
        object (*tp_alloc)(Type*, Py_ssize_t)
        object (*tp_call)(object, object, object)
        vectorcallfunc tp_vectorcall
        unsigned long tp_flags
        PyObject* tp_mro
        PyObject* tp_dict
    ctypedef struct PyVarObject:
        Py_ssize_t ob_size
    ctypedef struct PyTupleObject:
        PyObject* ob_item[1]
    ctypedef struct PyLongObject
    ctypedef struct PyFunctionObject:
        vectorcallfunc vectorcall
        PyObject* func_dict
    ctypedef struct PyGetSetDef:
        int (*set)(PyObject*, PyObject*, void*) noexcept
    ctypedef int PyDict_WatchEvent

    unsigned long Py_TPFLAGS_HAVE_VECTORCALL, Py_TPFLAGS_LIST_SUBCLASS, Py_TPFLAGS_TUPLE_SUBCLASS
    Type PyLong_Type, PyFloat_Type, PyTuple_Type, PyList_Type, PyUnicode_Type, PyDict_Type, PyGetSetDescr_Type
    PyObject* Py_None
    PyObject* Py_True
    PyObject* Py_False

    Type* Py_TYPE(PyObject* value)
    Py_ssize_t Py_REFCNT(PyObject* value)
    Py_ssize_t Py_SIZE(PyObject* sequence)
    void incref "Py_INCREF"(PyObject* value)
    void decref "Py_DECREF"(PyObject* value)
    int PyObject_GenericSetDict(object owner, object attributes, void* unused) except -1
    PyObject* instance_dict(PyObject* owner)
    PyObject** instance_dict_place(PyObject* owner)
    bint has_inline_attributes(PyObject* owner)
    PyGetSetDef** getset_of(PyObject* descriptor)
    PyObject* type_lookup(Type* cls, object name)
    unsigned int type_version(Type* cls)
    int PyType_AddWatcher(int (*callback)(Type*) noexcept) except -1
    int PyType_Watch(int watcher, PyObject* cls)

    uint64_t dict_version(PyObject* mapping)
    bint dict_changes_silently(PyObject* mapping)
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
    object PyObject_CallMethodNoArgs(PyObject* owner, object name)
    object PyCell_New(PyObject* value)
    PyObject* PyCell_GET(PyObject* cell)
    object copy_function(object model, tuple closure)
    PyObject* PyFunction_GET_CLOSURE(PyObject* function)
    bint PyFunction_Check(PyObject* value)
    PyObject* PyFunction_GET_DEFAULTS(PyObject* function)
    PyObject* PyFunction_GET_CODE(PyObject* function)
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


cdef inline object or_none(PyObject* value):
    return <object>value if value != NULL else None
