# Read a torch tensor. `torch_private` finds and checks the C functions and the offsets.
#
# torch's C functions print a trace when they fail, so a tensor's own fields are looked at first. For most tensors those
# give the whole answer. Where the fields have not been found, the functions do it all.

cdef enum:
    TORCH_DTYPES = 128


# Offsets in a TensorImpl, but for the last two, which are in its StorageImpl.
cdef struct TensorFields:
    void* vtable  # of dense tensors, unlike sparse, nested or batched ones; NULL if the fields have not been found
    Py_ssize_t storage, storage_offset, numel, dtype, device_type
    Py_ssize_t data, is_guarded  # asking a guarded storage for its address raises, warns or copies


cdef struct Torch:
    Py_ssize_t offset, dict_offset  # of the at::Tensor and the instance dict, from the Python object
    TensorFields fields
    int (*data_ptr)(void*, uint64_t*) noexcept
    int (*dtype)(void*, int32_t*) noexcept
    int (*device_type)(void*, int32_t*) noexcept
    int (*device_index)(void*, int32_t*) noexcept
    int (*dim)(void*, int64_t*) noexcept
    int (*sizes)(void*, int64_t**) noexcept
    int (*strides)(void*, int64_t**) noexcept
    int (*numel)(void*, int64_t*) noexcept
    int (*storage_offset)(void*, int64_t*) noexcept
    int (*storage_size)(void*, int64_t*) noexcept
    int32_t gpu  # the device type of tensors that are known to be in device memory
    uint8_t elements[TORCH_DTYPES]  # by torch's dtype number; 0 until a tensor of that dtype has been checked
    uint8_t item_sizes[TORCH_DTYPES]  # likewise


# A tensor's place and shape. The arrays belong to the tensor, and are valid until Python code next runs.
cdef struct TensorShape:
    int32_t device_type, device_index
    int64_t rank
    int64_t* sizes
    int64_t* strides


cdef struct TensorExtent:
    int64_t numel, storage_offset  # in elements
    int64_t storage_size  # in bytes


cdef Torch torch
torch.gpu = 1
cdef object plain_storage_method


def attach_torch(Py_ssize_t offset, functions, example, storage_method, fields):
    """`functions` are addresses and `fields` numbers, each in the order of its struct. `fields` may be empty."""
    global plain_storage_method
    torch.offset, plain_storage_method = offset, storage_method
    torch.dict_offset = <char*>instance_dict_place(<PyObject*>example) - <char*><PyObject*>example
    for index, number in enumerate(fields):
        (<size_t*>&torch.fields)[index] = number
    for index, address in enumerate(functions):
        (<size_t*>&torch.data_ptr)[index] = address


def take_cpu_tensors_for_device_memory(bint flag):
    """For the recording driver."""
    torch.gpu = not flag


cdef inline void* tensor_handle(PyObject* tensor) noexcept:
    return <char*>tensor + torch.offset


cdef inline char* dense_fields(PyObject* tensor) noexcept:
    """The TensorImpl, if its fields can be read; else NULL."""
    cdef char* fields = (<char**>tensor_handle(tensor))[0]
    return fields if likely((<void**>fields)[0] == torch.fields.vtable) else NULL


cdef inline int64_t word_at(char* fields, Py_ssize_t offset) noexcept:
    return (<int64_t*>(fields + offset))[0]


cdef inline char* open_storage(char* fields) noexcept:
    """The StorageImpl, if there is one and it gives its address freely; else NULL."""
    cdef char* storage = <char*>word_at(fields, torch.fields.storage)
    return storage if likely(storage != NULL and not storage[torch.fields.is_guarded]) else NULL


cdef inline int32_t dense_dtype(char* fields) noexcept:
    return (<uint16_t*>(fields + torch.fields.dtype))[0] % TORCH_DTYPES


cdef inline bint may_have_attributes(PyObject* tensor) noexcept:
    """Asking for its instance dict would take longer, and may make one."""
    return word_at(<char*>tensor, torch.dict_offset) != 0 or has_inline_attributes(tensor)


cdef inline bint has_own_address(PyObject* tensor) noexcept:
    """Whether an attribute of the instance takes `data_ptr()` away from torch's C code."""
    return unlikely(may_have_attributes(tensor)) and overrides_address(instance_dict(tensor))


cdef bint overrides_address(PyObject* attributes) noexcept:
    return attributes != NULL and (PyDict_GetItem(attributes, "data_ptr") != NULL
                                   or PyDict_GetItem(attributes, "__torch_function__") != NULL)


cdef inline int read_dense_tensor(PyObject* tensor, uint64_t* address) noexcept:
    """Store the address of an ordinary tensor in device memory, and return its element. 0 for any other tensor."""
    cdef char* fields = dense_fields(tensor)
    if unlikely(fields == NULL or fields[torch.fields.device_type] != torch.gpu or has_own_address(tensor)):
        return 0
    cdef char* storage = open_storage(fields)
    if unlikely(storage == NULL or word_at(fields, torch.fields.numel) <= 0):
        return 0
    cdef int32_t dtype = dense_dtype(fields)
    address[0] = (word_at(storage, torch.fields.data)
                  + word_at(fields, torch.fields.storage_offset) * torch.item_sizes[dtype])
    return torch.elements[dtype]


cdef inline int32_t tensor_dtype(PyObject* tensor) noexcept:
    """torch's number for the dtype; the last index of `elements`, which is never filled, if there is none."""
    cdef char* fields = dense_fields(tensor)
    return dense_dtype(fields) if likely(fields != NULL) else ask_for_dtype(tensor)


cdef int32_t ask_for_dtype(PyObject* tensor) noexcept:
    cdef int32_t dtype = -1
    torch.dtype(tensor_handle(tensor), &dtype)
    return dtype if 0 <= dtype < TORCH_DTYPES else TORCH_DTYPES - 1


cdef inline int known_item_size(PyObject* tensor) noexcept:
    """0 until `tensor_element` has seen the dtype."""
    return torch.item_sizes[tensor_dtype(tensor)]


cdef inline int known_tensor_element(PyObject* tensor) noexcept:
    """Runs no Python, and so is 0 until `tensor_element` has seen the dtype."""
    return torch.elements[tensor_dtype(tensor)]


cdef inline int tensor_element(PyObject* tensor) except -1:
    cdef int32_t dtype = tensor_dtype(tensor)
    return torch.elements[dtype] or learn_tensor(tensor, dtype)


cdef inline bint tensor_on_device(PyObject* tensor) noexcept:
    """Whether what `data_ptr()` gives is known to be device memory."""
    cdef int32_t device_type = 0
    cdef char* fields = dense_fields(tensor)
    if likely(fields != NULL):
        device_type = fields[torch.fields.device_type]
    else:
        torch.device_type(tensor_handle(tensor), &device_type)
    return device_type == torch.gpu and not has_own_address(tensor)


cdef inline bint try_tensor_address(PyObject* tensor, uint64_t* address) noexcept:
    """False if only `data_ptr()` can tell."""
    return likely(read_dense_tensor(tensor, address) != 0) or ask_for_address(tensor, address)


cdef bint ask_for_address(PyObject* tensor, uint64_t* address) noexcept:
    cdef char* fields = dense_fields(tensor)
    if has_own_address(tensor) or (torch.fields.vtable != NULL and (fields == NULL or open_storage(fields) == NULL)):
        return False
    return torch.data_ptr(tensor_handle(tensor), address) == 0


cdef inline int tensor_address(PyObject* tensor, uint64_t* address) except -1:
    if not try_tensor_address(tensor, address):
        address[0] = read_unsigned((<object>tensor).data_ptr())  # which may raise torch's own error
    return 0


cdef inline bint try_tensor_shape(PyObject* tensor, TensorShape* shape) noexcept:
    cdef void* handle = tensor_handle(tensor)
    if unlikely(dense_fields(tensor) == NULL) and torch.fields.vtable != NULL:
        return False
    return not (torch.device_type(handle, &shape.device_type) or torch.device_index(handle, &shape.device_index)
                or torch.dim(handle, &shape.rank) or torch.sizes(handle, &shape.sizes)
                or torch.strides(handle, &shape.strides))


cdef inline bint try_tensor_extent(PyObject* tensor, TensorExtent* extent) noexcept:
    cdef void* handle = tensor_handle(tensor)
    return not (torch.numel(handle, &extent.numel) or torch.storage_offset(handle, &extent.storage_offset)
                or torch.storage_size(handle, &extent.storage_size))


cdef bint try_storage_size(PyObject* tensor, int64_t* size) noexcept:
    """The bytes of `untyped_storage()`. False if only Python can tell, or the tensor may have a `ptr_range`."""
    cdef Type* cls = Py_TYPE(tensor)
    cdef char* fields = dense_fields(tensor)
    if (fields == NULL or open_storage(fields) == NULL
            or type_lookup(cls, "untyped_storage") != <PyObject*>plain_storage_method
            or type_lookup(cls, "ptr_range") != NULL or type_lookup(cls, "__getattr__") != NULL):
        return False
    cdef PyObject* attributes = instance_dict(tensor) if may_have_attributes(tensor) else NULL
    if attributes != NULL and (PyDict_GetItem(attributes, "ptr_range") != NULL or overrides_address(attributes)
                               or PyDict_GetItem(attributes, "untyped_storage") != NULL):
        return False
    return torch.storage_size(tensor_handle(tensor), size) == 0


cdef int learn_tensor(PyObject* tensor, int32_t dtype) except -1:
    found = (<object>tensor).dtype
    cdef int element = dtype_element(found)
    if dtype != TORCH_DTYPES - 1 and element != 0:
        torch.item_sizes[dtype] = found.itemsize
        torch.elements[dtype] = element
    return element
