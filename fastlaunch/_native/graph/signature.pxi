# All that a function can know of a tensor without its contents.

cdef enum:
    HEADER_BYTES = 16  # of a C++ tensor or storage: its class and its reference counts
    TENSOR_BYTES = 200
    STORAGE_BYTES = 72
    INLINE_RANK = 5  # the most for which the sizes and strides are inside the C++ tensor


ctypedef uint8_t (*FlagGetter)(void*) noexcept


cdef struct TensorReader:
    Py_ssize_t keys_offset  # of the dispatch keys, in the C++ tensor
    uint64_t dense_key  # among them, if the tensor has plain storage
    uint64_t odd_keys  # any of which says that it has not
    FlagGetter requires_grad  # of the C++ tensor
    Py_ssize_t grad_state, grad_flag  # offsets: of its pointer to its autograd state, and of a leaf's flag in that


# A tensor as it was when its signature was last checked. If these bytes are the same, so is all that was checked.
cdef struct TensorImage:
    bint is_taken, requires_grad
    uint64_t address
    const char* grad_witness  # while this byte is set, `requires_grad` need not be asked again
    char* tensor_place  # where the two were, for prefetching; they may have been freed since
    char* storage_place
    char tensor[TENSOR_BYTES - HEADER_BYTES]
    char storage[STORAGE_BYTES - HEADER_BYTES]


cdef TensorReader tensor_reader
cdef object tensor_base


def attach_torch_for_graphs(Py_ssize_t keys_offset, uint64_t dense_key, uint64_t odd_keys, size_t requires_grad,
                            tuple grad_offsets, base):
    """After `attach_torch`. `requires_grad` is a method of the C++ tensor, and `base` the class of all tensors."""
    global tensor_base
    tensor_reader.keys_offset = keys_offset
    tensor_reader.dense_key, tensor_reader.odd_keys = dense_key, odd_keys
    tensor_reader.requires_grad, tensor_base = <FlagGetter>requires_grad, base
    tensor_reader.grad_state, tensor_reader.grad_flag = grad_offsets


cdef inline bint is_tensor(PyObject* value) noexcept:
    return PyType_IsSubtype(<type>Py_TYPE(value), <type>tensor_base)


cdef inline uint64_t dispatch_keys(PyObject* tensor) noexcept:
    """They say whether it is sparse, conjugate, negative, made in inference mode, a wrapper and the like."""
    cdef char* implementation = (<char**>tensor_handle(tensor))[0]
    return (<uint64_t*>(implementation + tensor_reader.keys_offset))[0]


cdef inline bint is_dense(PyObject* tensor) noexcept:
    cdef uint64_t keys = dispatch_keys(tensor)
    return keys & tensor_reader.dense_key and not keys & tensor_reader.odd_keys


def has_plain_storage(tensor):
    return is_dense(<PyObject*>tensor)


cdef inline bint requires_grad(PyObject* tensor) noexcept:
    return tensor_reader.requires_grad((<void**>tensor_handle(tensor))[0])


cdef inline size_t imaged_bytes() noexcept:
    """The dispatch keys are a C++ tensor's last field."""
    return tensor_reader.keys_offset + 8 - HEADER_BYTES


cdef inline bint matches_image(TensorImage* image, PyObject* tensor) noexcept:
    cdef char* fields = dense_fields(tensor)
    if not image.is_taken or fields == NULL or memcmp(image.tensor, fields + HEADER_BYTES, imaged_bytes()) != 0:
        return False
    cdef char* storage = <char*>word_at(fields, torch.fields.storage)
    return (memcmp(image.storage, storage + HEADER_BYTES, sizeof(image.storage)) == 0
            and (image.grad_witness[0] or requires_grad(tensor) == image.requires_grad))


cdef void take_image(TensorImage* image, PyObject* tensor, uint64_t address, Py_ssize_t rank) noexcept:
    cdef char* fields = dense_fields(tensor)
    image.is_taken = fields != NULL and open_storage(fields) != NULL and rank <= INLINE_RANK
    if image.is_taken:
        memcpy(image.tensor, fields + HEADER_BYTES, imaged_bytes())
        memcpy(image.storage, open_storage(fields) + HEADER_BYTES, sizeof(image.storage))
        image.tensor_place, image.storage_place = fields, open_storage(fields)
        image.address, image.requires_grad = address, requires_grad(tensor)
        image.grad_witness = grad_witness(<char*>word_at(fields, tensor_reader.grad_state))


cdef const char* grad_witness(const char* state) noexcept:
    """A tensor without autograd state requires no gradient, and one whose own flag is set requires one."""
    if state == NULL:
        return b"\1"
    return state + tensor_reader.grad_flag if state[tensor_reader.grad_flag] else <const char*>b""


cdef inline bint put_signature(Words* words, PyObject* tensor, uint64_t alignment, uint64_t* address) except -1:
    """Its first word is the dispatch keys, which the caller knows to be those of a tensor with plain storage."""
    cdef TensorShape shape
    cdef int64_t i
    if unlikely(not try_tensor_address(tensor, address) or not try_tensor_shape(tensor, &shape)):
        return False
    put_word(words, dispatch_keys(tensor))
    put_word(words, <uint64_t>tensor_dtype(tensor) | (address[0] & (alignment - 1)) << 8
             | <uint64_t>requires_grad(tensor) << 16 | <uint64_t>(shape.device_index & 0xFF) << 24 | shape.rank << 32)
    for i in range(shape.rank):
        put_word(words, shape.sizes[i])
        put_word(words, shape.strides[i])
    return True


cdef inline bint has_storage_of(PyObject* tensor, int64_t offset, int64_t size) noexcept:
    """`offset` is in elements, and `size` in bytes."""
    cdef TensorExtent extent
    return try_tensor_extent(tensor, &extent) and extent.storage_offset == offset and extent.storage_size == size


def tensor_signature(tensor, uint64_t alignment):
    """For a tensor with plain storage. Addresses that agree modulo `alignment` give the same."""
    cdef uint64_t address
    cdef Frame* frame = acquire_frame()
    try:
        put_signature(&frame.key, <PyObject*>tensor, alignment, &address)
        return as_bytes(&frame.key)
    finally:
        release_frame(frame)
