# Read a torch tensor through the C functions that torch exports. `torch_private.py` finds and checks them.

cdef enum:
    TORCH_DTYPES = 128


cdef struct Torch:
    Py_ssize_t offset  # of the at::Tensor inside the Python object
    int (*data_ptr)(void*, uint64_t*) noexcept
    int (*dtype)(void*, int32_t*) noexcept
    int (*device_type)(void*, int32_t*) noexcept
    int (*device_index)(void*, int32_t*) noexcept
    int (*dim)(void*, int64_t*) noexcept
    int (*sizes)(void*, int64_t**) noexcept
    int (*strides)(void*, int64_t**) noexcept
    int32_t gpu  # the device type of tensors that are known to be in device memory
    uint8_t elements[TORCH_DTYPES]  # by torch's dtype number; 0 until a tensor of that dtype has been checked


# A tensor's place and shape. The arrays belong to the tensor, and are valid until Python code next runs.
cdef struct TensorShape:
    int32_t device_type, device_index
    int64_t rank
    int64_t* sizes
    int64_t* strides


cdef Torch torch
torch.gpu = 1


def attach_torch(Py_ssize_t offset, functions):
    """`functions` are addresses, in the order of the struct."""
    torch.offset = offset
    for index, address in enumerate(functions):
        (<size_t*>&torch.data_ptr)[index] = address


def take_cpu_tensors_for_device_memory(bint flag):
    """For the recording driver."""
    torch.gpu = not flag


cdef inline void* tensor_handle(PyObject* tensor) noexcept:
    return <char*>tensor + torch.offset


cdef inline int32_t tensor_dtype(PyObject* tensor) noexcept:
    """torch's number for the dtype; the last index of `elements`, which is never filled, if there is none."""
    cdef int32_t dtype = -1
    torch.dtype(tensor_handle(tensor), &dtype)
    return dtype if 0 <= dtype < TORCH_DTYPES else TORCH_DTYPES - 1


cdef inline int known_tensor_element(PyObject* tensor) noexcept:
    """Runs no Python, and so is 0 until `tensor_element` has seen the dtype."""
    return torch.elements[tensor_dtype(tensor)]


cdef inline int tensor_element(PyObject* tensor) except -1:
    cdef int32_t dtype = tensor_dtype(tensor)
    return torch.elements[dtype] or learn_tensor(tensor, dtype)


cdef inline bint tensor_on_device(PyObject* tensor) noexcept:
    cdef int32_t device_type = 0
    torch.device_type(tensor_handle(tensor), &device_type)
    return device_type == torch.gpu


cdef inline bint try_tensor_address(PyObject* tensor, uint64_t* address) noexcept:
    return torch.data_ptr(tensor_handle(tensor), address) == 0


cdef inline int tensor_address(PyObject* tensor, uint64_t* address) except -1:
    if not try_tensor_address(tensor, address):
        address[0] = read_unsigned((<object>tensor).data_ptr())  # raises torch's own error
    return 0


cdef inline bint try_tensor_shape(PyObject* tensor, TensorShape* shape) noexcept:
    cdef void* handle = tensor_handle(tensor)
    return not (torch.device_type(handle, &shape.device_type) or torch.device_index(handle, &shape.device_index)
                or torch.dim(handle, &shape.rank) or torch.sizes(handle, &shape.sizes)
                or torch.strides(handle, &shape.strides))


cdef int learn_tensor(PyObject* tensor, int32_t dtype) except -1:
    cdef int element = dtype_element((<object>tensor).dtype)
    if dtype != TORCH_DTYPES - 1:
        torch.elements[dtype] = element
    return element
