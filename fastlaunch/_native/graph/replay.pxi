# Replay one recording: allocate, rewrite the nodes whose pointers changed, and launch the graph.

# One parameter that points into a region: an argument, or memory that each replay allocates.
cdef struct Patch:
    Py_ssize_t launch, parameter, region
    int64_t offset
    bint is_map


cdef int key_tensor(Frame* frame, PyObject* tensor, bint grad, uint64_t* span) except -1:
    """All that a function can know of a tensor without its contents. `span` gets its first and last address."""
    cdef TensorShape shape
    cdef int64_t i, last = 0
    cdef uint64_t size = element_size(tensor)
    tensor_address(tensor, span)
    if not try_tensor_shape(tensor, &shape):
        raise RuntimeError("a tensor has no plain shape")
    put_word(&frame.key, <uint64_t>tensor_dtype(tensor) | (span[0] % 16) << 8
             | <uint64_t>(shape.device_type & 0xFF) << 16
             | <uint64_t>(shape.device_index & 0xFF) << 24
             | <uint64_t>(grad and (<object>tensor).requires_grad is True) << 32
             | shape.rank << 40)
    for i in range(shape.rank):
        put_word(&frame.key, shape.sizes[i])
        put_word(&frame.key, shape.strides[i])
        if shape.sizes[i] == 0:
            size = 0
        last += (shape.sizes[i] - 1) * shape.strides[i]
    span[1] = span[0] + (last + 1) * size
    return 0


cdef int element_sizes[128]  # by torch's dtype number


cdef inline int element_size(PyObject* tensor) except -1:
    cdef int32_t dtype = tensor_dtype(tensor)
    if element_sizes[dtype] == 0:
        element_sizes[dtype] = (<object>tensor).dtype.itemsize
    return element_sizes[dtype]


cdef bint key_outside(Frame* frame, tuple references, bint grad) except -1:
    """False if one of the tensors has been freed."""
    cdef uint64_t span[2]
    for reference in references:
        tensor = reference()
        if tensor is None:
            return False
        if type_info(<PyObject*>tensor).kind == Kind.TENSOR:
            key_tensor(frame, <PyObject*>tensor, grad, span)
        else:
            read_address(<PyObject*>tensor, span)
            text = repr((tensor.dtype, tensor.shape, tensor.stride(), grad and tensor.requires_grad)).encode()
            put_bytes(&frame.key, <char*>text, len(text))
        put_word(&frame.key, span[0])
    return True


@cython.final
cdef class Recording:
    """The regions are the tensor arguments, then the `allocations`, each made by `allocator(*allocation)`.

    `patches` are (launch, parameter, region, offset, is a tensor map). `outside` are weak references to the other
    tensors that the launches use. `result` is the index of the region to return, or makes the result from them all.
    """

    cdef tuple launches
    cdef object executable
    cdef void* handle
    cdef void** nodes
    cdef Patch* patches  # in the order of the launches
    cdef Py_ssize_t patch_count, regions
    cdef uint64_t* addresses  # of the regions, as the graph has them now
    cdef bint in_doubt  # an update failed part of the way
    cdef cython.pymutex lock
    cdef tuple allocations, outside
    cdef bytes outside_key
    cdef object allocator, result

    def __init__(self, launches, executable, patches, Py_ssize_t arguments, allocator, allocations, outside, bint grad,
                 result):
        self.launches, self.executable, self.handle = tuple(launches), executable, <void*><size_t>executable.handle
        self.allocator, self.allocations, self.result = allocator, tuple(allocations), result
        self.outside = tuple(outside)
        self.patch_count, self.regions, self.in_doubt = len(patches), arguments + len(allocations), True
        self.nodes = <void**>allocate(len(launches) * sizeof(void*))
        self.patches = <Patch*>allocate(self.patch_count * sizeof(Patch))
        self.addresses = <uint64_t*>allocate(self.regions * sizeof(uint64_t))
        for index, node in enumerate(executable.nodes):
            self.nodes[index] = <void*><size_t>node
        for index, patch in enumerate(sorted(patches)):
            self.patches[index] = Patch(patch[0], patch[1], patch[2], patch[3], patch[4])
        cdef Frame* frame = acquire_frame()
        try:
            key_outside(frame, self.outside, grad)
            self.outside_key = as_bytes(&frame.key)
        finally:
            release_frame(frame)

    def __dealloc__(self):
        PyMem_RawFree(self.nodes)
        PyMem_RawFree(self.patches)
        PyMem_RawFree(self.addresses)

    cdef bint is_valid(self, Frame* frame, bint grad) except -1:
        """Whether every outside tensor is alive, and where and as it was."""
        cdef Py_ssize_t start = frame.key.size, size = len(self.outside_key)
        cdef bint same = (key_outside(frame, self.outside, grad) and 8 * (frame.key.size - start) == size
                          and (size == 0 or memcmp(frame.key.data + start, <char*>self.outside_key, size) == 0))
        frame.key.size = start
        return same

    cdef object replay(self, Frame* frame, void* stream):
        """The frame holds the tensor arguments, and nothing else."""
        cdef uint64_t* addresses = <uint64_t*>alloca(self.regions * sizeof(uint64_t))
        cdef Py_ssize_t i
        cdef int status
        # Temporaries come from torch's allocator on the current stream, as in a plain call. So replays on other
        # streams get other memory, and a later one on this stream reuses it only after this one has run.
        for allocation in self.allocations:
            hold_object(frame, self.allocator(*<tuple>allocation))
        cdef PyObject** regions = <PyObject**>frame.held.data
        for i in range(self.regions):
            tensor_address(regions[i], &addresses[i])
        if len(self.launches):
            with self.lock:  # a launch uses the parameters that the graph has at that moment
                self.rewrite(addresses)
                with nogil:
                    status = cuda_api().cuGraphLaunch(self.handle, stream)
            check(status, "cuGraphLaunch")
        if type(self.result) is int:
            return <object>regions[<Py_ssize_t>self.result]
        return self.result(as_tuple(regions, self.regions)) if self.result is not None else None

    cdef int rewrite(self, uint64_t* addresses) except -1:
        cdef Patch* patch = self.patches
        cdef Patch* end = patch + self.patch_count
        cdef bint every = self.in_doubt, changed = False
        cdef PyObject* packed
        self.in_doubt = True
        while patch != end:
            packed = tuple_items(<PyObject*>self.launches)[patch.launch]
            if every or addresses[patch.region] != self.addresses[patch.region]:
                (<Packed>packed).retarget(patch.parameter, addresses[patch.region] + patch.offset, patch.is_map)
                changed = True
            if changed and (patch + 1 == end or patch[1].launch != patch.launch):
                set_node(self.handle, self.nodes[patch.launch], <Packed>packed)
                changed = False
            patch += 1
        memcpy(self.addresses, addresses, self.regions * sizeof(uint64_t))
        self.in_doubt = False
        return 0


cdef inline int set_node(void* executable, void* node, Packed packed) except -1:
    cdef KernelNodeParams description
    description.function, description.params = packed.spec.function, packed.packing.params
    description.grid, description.block = packed.config.grid, packed.config.block
    description.shared = packed.config.shared
    description.extra = NULL
    description.kernel = description.context = NULL
    return check(cuda_api().cuGraphExecKernelNodeSetParams(executable, node, &description), "updating a graph node")
