# Launches that are packed and handed over instead of being made, for `bind`, graphs and benchmarks.

cdef dict sinks = {}  # by thread
cdef Py_ssize_t sink_count = 0


cdef inline PyObject* sink_for(Request* request) noexcept:
    if request.placed != NULL and (<Placed>request.placed).sink is not None:
        return <PyObject*>(<Placed>request.placed).sink
    return PyDict_GetItem(<PyObject*>sinks, <size_t>PyThreadState_Get()) if sink_count else NULL


cdef int hand_over(Request* request, Packed packed) except -1:
    (<object>sink_for(request))(packed)
    return 0


cdef inline bint is_intercepted() noexcept:
    return unlikely(sink_count != 0) and <size_t>PyThreadState_Get() in sinks


def intercept(sink):
    """Hand this thread's launches to `sink`, as Packed objects, instead of making them. None ends that.

    Returns the sink that was in place.
    """
    global sink_count
    previous = sinks.pop(<size_t>PyThreadState_Get(), None)
    if sink is not None:
        sinks[<size_t>PyThreadState_Get()] = sink
    sink_count = len(sinks)
    return previous


@cython.final
cdef class Packed:
    """A launch that has been packed and not made.

    `arrays` lists (parameter index, array, address, is a tensor map) for each array among its arguments.
    """

    cdef Target target
    cdef LaunchConfig config
    cdef Packing packing
    cdef void* space
    cdef public list arrays
    cdef readonly object owner

    def __dealloc__(self):
        PyMem_RawFree(self.space)

    @property
    def stream(self):
        return <size_t>self.config.stream

    def launch(self, size_t stream, Py_ssize_t times=1):
        """With many `times`, this is the floor: the driver's own cost of a launch."""
        cdef LaunchConfig config = self.config
        cdef void* function = self.target.function
        cdef int status = 0
        config.stream = <void*>stream
        with nogil:
            while times > 0 and status == 0:
                status = cu.cuLaunchKernelEx(&config, function, self.packing.params, NULL)
                times -= 1
        if status != 0:
            fail(status, f"launching {self.target.layout.name}")

    cdef int retarget(self, Py_ssize_t index, uint64_t address, bint is_map) except -1:
        """Point a parameter at another address."""
        if is_map:
            return encode_map(<TensorMap*>self.packing.params[index], address)
        self.packing.cells[index] = address
        return 0


cdef Packed new_packed(Target target, LaunchConfig* config, owner):
    cdef Packed packed = Packed.__new__(Packed)
    packed.target, packed.owner, packed.arrays = target, owner, []
    packed.config = config[0]
    packed.space = allocate(target.layout.space)
    begin_packing(&packed.packing, target.layout, packed.space)
    packed.packing.arrays = <PyObject*>packed.arrays
    return packed
