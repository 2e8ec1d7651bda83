cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from fastlaunch._cpython cimport Py_TYPE, PyObject, is_small_int, small_int


cpdef enum Kind:
    OTHER  # decided by what the object has, not by its type
    TENSOR  # exactly torch's Tensor or Parameter, read through torch's C functions
    POINTER
    TUPLE
    CONSTEXPR
    FUNCTION  # Triton's JITCallable
    DESCRIPTOR
    GLUON_DESCRIPTOR
    IM2COL_DESCRIPTOR
    DTYPE
    ENUM
    LAYOUT  # one of Gluon's frozen dataclasses
    CUPY


cdef enum:
    TYPE_CACHE = 1024
    TORCH_DTYPES = 128
    TORCH_CUDA = 1
    MAX_DEPTH = 32  # of nested tuples


cdef struct TypeInfo:
    uint32_t version
    uint32_t kind
    uint32_t token  # stands for the type's name in keys


cdef struct Torch:
    Py_ssize_t offset  # of the at::Tensor inside the Python object
    int (*data_ptr)(void*, uint64_t*) noexcept
    int (*dtype)(void*, int32_t*) noexcept
    int (*device_type)(void*, int32_t*) noexcept
    int (*device_index)(void*, int32_t*) noexcept
    int (*dim)(void*, int64_t*) noexcept
    int (*sizes)(void*, int64_t**) noexcept
    int (*strides)(void*, int64_t**) noexcept
    uint8_t elements[TORCH_DTYPES]  # by torch's dtype number; 0 until a tensor of that dtype has been checked


@cython.final
cdef class Pointer:
    cdef readonly uint64_t address
    cdef readonly object owner
    cdef readonly object home  # the owner's stream: None, a handle, or a callable that gives the current one
    cdef object keep
    cdef uint8_t element  # 0 if untyped
    cdef bint on_device
    cdef bint hidden_stream  # the owner's own stream cannot be made to wait, so the host must


cdef TypeInfo types[TYPE_CACHE]
cdef Torch torch
cdef list torch_dtype_names

cdef TypeInfo* learn_type(PyObject* value) except NULL
cdef int learn_tensor(PyObject* tensor, int32_t dtype) except -1
cdef int dtype_element(dtype) except -1
cdef int read_element(PyObject* value) except -1
cdef int read_address(PyObject* value, uint64_t* address) except -1
cdef int64_t read_large_int(PyObject* value) except? -1
cdef uint64_t read_unsigned(value) except? -1
cdef str element_name(int element)


cdef inline TypeInfo* type_info(PyObject* value) except NULL:
    """Valid until Python code next runs."""
    cdef uint32_t version = Py_TYPE(value).tp_version_tag
    cdef TypeInfo* info = &types[version % TYPE_CACHE]
    return info if info.version == version and version != 0 else learn_type(value)


cdef inline void* tensor_handle(PyObject* tensor) noexcept:
    return <char*>tensor + torch.offset


cdef inline int32_t tensor_dtype(PyObject* tensor) noexcept:
    """torch's number for the dtype; the last index of `elements`, which is never filled, if there is none."""
    cdef int32_t dtype = -1
    torch.dtype(tensor_handle(tensor), &dtype)
    return dtype if 0 <= dtype < TORCH_DTYPES else TORCH_DTYPES - 1


cdef inline int tensor_element(PyObject* tensor) except -1:
    cdef int32_t dtype = tensor_dtype(tensor)
    return torch.elements[dtype] or learn_tensor(tensor, dtype)


cdef inline bint tensor_on_device(PyObject* tensor) noexcept:
    cdef int32_t device_type = 0
    torch.device_type(tensor_handle(tensor), &device_type)
    return device_type == TORCH_CUDA


cdef inline int tensor_address(PyObject* tensor, uint64_t* address) except -1:
    if torch.data_ptr(tensor_handle(tensor), address) != 0:
        address[0] = read_unsigned((<object>tensor).data_ptr())  # raises torch's own error
    return 0


cdef inline int64_t read_int(PyObject* value) except? -1:
    return small_int(value) if is_small_int(value) else read_large_int(value)
