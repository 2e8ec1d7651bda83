# Getters for the guards, which may run only native code.

cdef extern from "Python.h":
    object PyObject_GenericGetDict(object owner, void* context)
    ctypedef struct HeapClassFields "PyHeapTypeObject":
        PyObject* ht_name
        PyObject* ht_qualname


def class_offsets():
    """Of the attributes of Python classes that are not in their dicts, for OP_FIELD."""
    cdef HeapClassFields fields
    cdef size_t start = <size_t>&fields
    return {"__name__": <size_t>&fields.ht_name - start, "__qualname__": <size_t>&fields.ht_qualname - start}


def attributes_of(owner):
    """The instance dict itself, of a class too, whatever the object's class says."""
    return PyObject_GenericGetDict(owner, NULL)


def order_of(ordered not None):
    """An OrderedDict keeps its order apart from its dict."""
    return tuple(OrderedDict.__iter__(ordered))


def parts_of(value):
    """What a call reads inside one of the core's own objects; None for any other object."""
    if type(value) is Pointer:
        follows = (<Pointer>value).follows_owner
        return (<Pointer>value).owner if follows else (<Pointer>value).address, (<Pointer>value).element
    if isinstance(value, Bound):
        return (<Bound>value).handle, (<Bound>value).grid, (<Bound>value).values, (<Bound>value).names
    if isinstance(value, Handle):
        return (<Handle>value).closed, (<Handle>value).layers
    if isinstance(value, Layer):
        return ((<Layer>value).kernel,)
    if isinstance(value, Callable) and not isinstance(value, Launcher):
        return (<Callable>value).subject, (<Callable>value).grid
