# Launch one CUDA graph, after rewriting the nodes whose pointers changed.

# One parameter that points into a region whose address can change: an input, or a result that each replay allocates.
cdef struct Patch:
    Py_ssize_t launch, parameter, region
    int64_t offset
    bint is_map


@cython.final
cdef class Executable:
    """A recording's graph for one stream, and for one address of each region that is used in place.

    `fixed` maps those regions to their addresses. `launches` are (Packed, node) pairs, and `patches` are (launch,
    parameter, region, offset, is a tensor map). `owned` is kept alive. `replay`, if given, is called to launch.
    """

    cdef readonly size_t stream
    cdef readonly dict fixed
    cdef readonly object owned
    cdef readonly uint64_t used_at
    cdef uint64_t* fixed_pairs
    cdef tuple launches
    cdef void* handle
    cdef void** nodes
    cdef Patch* patches  # in the order of the launches
    cdef Py_ssize_t patch_count
    cdef uint64_t* patched  # the address that each patch has now; 1 if unknown
    cdef cython.pymutex lock
    cdef object replay

    def __init__(self, size_t handle, size_t stream, dict fixed not None, launches, patches, owned, replay=None):
        self.handle, self.stream, self.fixed, self.owned, self.replay = <void*>handle, stream, fixed, owned, replay
        self.launches, self.patch_count = tuple([packed for packed, _ in launches]), len(patches)
        self.fixed_pairs = <uint64_t*>allocate(16 * len(fixed))
        self.nodes = <void**>allocate(len(launches) * sizeof(void*))
        self.patches = <Patch*>allocate(self.patch_count * sizeof(Patch))
        self.patched = <uint64_t*>allocate(8 * self.patch_count)
        for index, pair in enumerate(fixed.items()):
            self.fixed_pairs[2 * index], self.fixed_pairs[2 * index + 1] = pair
        for index, (_, node) in enumerate(launches):
            self.nodes[index] = <void*><size_t>node
        for index, patch in enumerate(sorted(patches)):
            self.patches[index], self.patched[index] = Patch(patch[0], patch[1], patch[2], patch[3], patch[4]), 1

    def __dealloc__(self):
        PyMem_RawFree(self.fixed_pairs)
        PyMem_RawFree(self.nodes)
        PyMem_RawFree(self.patches)
        PyMem_RawFree(self.patched)

    cdef inline bint serves(self, void* stream, uint64_t* addresses) noexcept:
        cdef Py_ssize_t i
        for i in range(PyDict_GET_SIZE(<PyObject*>self.fixed)):
            if addresses[self.fixed_pairs[2 * i]] != self.fixed_pairs[2 * i + 1]:
                return False
        return self.stream == <size_t>stream

    cdef int launch_at(self, uint64_t* addresses) except -1:
        cdef void* stream = <void*>self.stream
        cdef int status = 0
        with self.lock:  # a launch uses the parameters that the graph has at that moment
            self.rewrite(addresses)
            if self.replay is not None:
                self.replay()
            else:
                with nogil:
                    status = cuda_api().cuGraphLaunch(self.handle, stream)
        return check(status, "cuGraphLaunch")

    cdef int rewrite(self, uint64_t* addresses) except -1:
        cdef Py_ssize_t first = 0, end, i
        cdef bint changed
        cdef Patch* patch
        cdef PyObject* packed
        while first < self.patch_count:
            packed, end, changed = tuple_items(<PyObject*>self.launches)[self.patches[first].launch], first, False
            while end < self.patch_count and self.patches[end].launch == self.patches[first].launch:
                patch = self.patches + end
                if addresses[patch.region] != self.patched[end]:
                    self.patched[end], changed = 1, True  # unknown until the driver has taken it
                    (<Packed>packed).retarget(patch.parameter, addresses[patch.region] + patch.offset, patch.is_map)
                end += 1
            if changed:
                set_node(self.handle, self.nodes[self.patches[first].launch], <Packed>packed)
                for i in range(first, end):
                    self.patched[i] = addresses[self.patches[i].region]
            first = end
        return 0


cdef inline int set_node(void* executable, void* node, Packed packed) except -1:
    cdef KernelNodeParams description
    description.function, description.params = packed.function, packed.packing.params
    description.grid, description.block = packed.config.grid, packed.config.block
    description.shared = packed.config.shared
    description.extra = NULL
    description.kernel = description.context = NULL
    return check(cuda_api().cuGraphExecKernelNodeSetParams(executable, node, &description), "updating a graph node")
