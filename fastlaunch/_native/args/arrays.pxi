# Read other libraries' arrays and streams. An array becomes a Pointer, which the rest of the core understands.

# What the arrays of one call say about streams, and about writing to them.
cdef struct Streams:
    bint follows_torch  # an array goes by Triton's current stream
    PyObject* producer_stream  # of the first array that has one, or NULL; borrowed from the array
    bint has_read_only


cdef struct DLTensor:
    uint64_t data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void* manager
    void* deleter
    uint64_t flags
    DLTensor tensor

cdef object read_by_protocol, get_cupy_stream = None
cdef bint cupy_takes_device = False


cdef configure_arrays(settings):
    global read_by_protocol
    read_by_protocol = settings.read_array


def as_argument(value):
    """The value, with a Pointer in place of each array that Triton would not take."""
    cdef Streams streams = Streams(False, NULL, False)
    return convert_array(value, &streams, 0)


cdef object convert_array(value, Streams* streams, int depth):
    cdef uint32_t kind = type_info(<PyObject*>value).kind
    if kind == Kind.TUPLE:
        return convert_tuple(value, streams, depth)
    if Kind.DESCRIPTOR <= kind <= Kind.IM2COL_DESCRIPTOR:
        convert_array(value.base, streams, depth + 1)  # which is a tensor or a Pointer already
        return value
    if kind == Kind.CUPY:
        value = read_cupy(value, True)
    elif kind == Kind.OTHER and not isinstance(value, (int, float)) and <PyObject*>value != Py_None:
        if hasattr(value, "data_ptr"):
            kind = Kind.TENSOR
        elif (pointer := read_by_protocol(value)) is not None:
            value = pointer
    if kind == Kind.TENSOR:
        streams.follows_torch = True
    elif type(value) is Pointer:
        note_pointer(<Pointer>value, streams)
    return value


cdef inline void note_pointer(Pointer pointer, Streams* streams) noexcept:
    streams.has_read_only |= pointer.read_only
    if streams.producer_stream == NULL and pointer.producer_stream is not None:
        streams.producer_stream = <PyObject*>pointer.producer_stream


cdef object convert_tuple(value, Streams* streams, int depth):
    cdef list parts = None
    cdef Py_ssize_t i
    cdef PyObject* part
    check_depth(depth)
    for i in range(Py_SIZE(<PyObject*>value)):
        part = tuple_items(<PyObject*>value)[i]
        if not is_scalar(part) and (converted := convert_array(<object>part, streams, depth + 1)) is not <object>part:
            parts = parts or list(value)
            parts[i] = converted
    if parts is None:
        return value
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


cdef inline size_t current_cupy_stream() except? 1:
    cdef int device
    if unlikely(get_cupy_stream is None):
        import_cupy()
    # Without a device, CuPy asks its runtime for the context's, which takes longer than all the rest.
    if likely(cupy_takes_device and cuda_api().cuCtxGetDevice(&device) == 0):
        return get_cupy_stream(device).ptr
    return get_cupy_stream().ptr


cdef import_cupy():
    global get_cupy_stream, cupy_takes_device
    import cupy
    cupy_takes_device, get_cupy_stream = int(cupy.__version__.split(".")[0]) >= 13, cupy.cuda.get_current_stream


def _cupy_stream():
    return current_cupy_stream()


cdef object cupy_stream = _cupy_stream
cdef Memo cupy_dtype_memo, cupy_data_memo, cupy_ptr_memo


cdef inline object get_member(Memo* memo, owner, name):
    """`getattr`. Where the class has a C getter, that is called without being looked up again."""
    cdef PyObject* found = class_attribute(memo, Py_TYPE(<PyObject*>owner), name)
    if likely(found != NULL and Py_TYPE(found) == &PyGetSetDescr_Type):
        return PyGetSetDescr_Type.tp_descr_get(found, <PyObject*>owner, NULL)
    return getattr(owner, name)


# Through attributes, which is eight times as fast as either of CuPy's protocols.

cdef inline uint64_t cupy_address(array) except? -1:
    return get_member(&cupy_ptr_memo, get_member(&cupy_data_memo, array, "data"), "ptr")


cdef inline int cupy_element(array) except -1:
    return dtype_element(get_member(&cupy_dtype_memo, array, "dtype"))


cdef Pointer read_cupy(array, bint typed):
    cdef Pointer pointer = Pointer.__new__(Pointer)
    if typed:
        pointer.element = cupy_element(array)
        if pointer.element == 0:
            raise TypeError(f"Triton has no element type for {array.dtype}")
    pointer.address = cupy_address(array)
    pointer.owner, pointer.producer_stream, pointer.on_device = array, cupy_stream, True
    return pointer


def open_dlpack(capsule):
    """(address, (type code, bits, lanes), shape, strides or None, flags). The capsule goes on owning the memory."""
    cdef DLTensor* tensor
    cdef DLManagedTensorVersioned* versioned
    cdef uint64_t flags = 0
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise TypeError(f"DLPack {versioned.major}.{versioned.minor} is not supported")
        tensor, flags = &versioned.tensor, versioned.flags
    else:
        tensor = <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    shape = tuple([tensor.shape[i] for i in range(tensor.ndim)])
    strides = tuple([tensor.strides[i] for i in range(tensor.ndim)]) if tensor.strides != NULL else None
    return tensor.data + tensor.byte_offset, (tensor.code, tensor.bits, tensor.lanes), shape, strides, flags


cdef object as_cuda_stream(stream):
    """A `torch.Stream`, which may be of any kind of device, as a `torch.cuda.Stream`."""
    if stream.device.type != "cuda":
        raise TypeError(f"expected a CUDA stream, got one of {stream.device}")
    return sys.modules["torch"].cuda.Stream(stream_id=stream.stream_id, device_index=stream.device_index,
                                            device_type=stream.device_type)


cdef void* read_stream(stream) except? NULL:
    if type(stream) is int:
        handle = stream
    elif (handle := getattr(stream, "cuda_stream", None)) is not None:  # torch
        pass
    elif (handle := getattr(stream, "ptr", None)) is not None:  # CuPy
        pass
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream)
    elif isinstance(stream, getattr(sys.modules.get("torch"), "Stream", ())):
        handle = as_cuda_stream(stream).cuda_stream
    else:
        raise TypeError(f"expected a torch, CuPy or cuda-python stream, or an int, got {type(stream).__name__}")
    return <void*><size_t>read_unsigned(handle)
