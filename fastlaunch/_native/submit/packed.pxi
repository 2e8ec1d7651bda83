# Launches that are packed and handed to an `on_capture` callback instead of being made.

cdef dict interceptors = {}  # the callback, by thread
cdef Py_ssize_t interceptor_count = 0


cdef inline bint any_thread_intercepts() noexcept:
    return interceptor_count != 0


cdef inline bint is_intercepted() noexcept:
    return unlikely(interceptor_count != 0) and <size_t>PyThreadState_Get() in interceptors


cdef inline PyObject* on_capture_of(Request* request) noexcept:
    """NULL if the launch is to be made."""
    if request.overrides != NULL and (<LaunchOverrides>request.overrides).on_capture is not None:
        return <PyObject*>(<LaunchOverrides>request.overrides).on_capture
    return PyDict_GetItem(<PyObject*>interceptors, <size_t>PyThreadState_Get()) if interceptor_count else NULL


def intercept(on_capture):
    """Hand this thread's launches to `on_capture`, as Packed objects, instead of making them. None ends that.

    Returns the callback that was in place.
    """
    global interceptor_count
    previous = interceptors.pop(<size_t>PyThreadState_Get(), None)
    if on_capture is not None:
        interceptors[<size_t>PyThreadState_Get()] = on_capture
    interceptor_count = len(interceptors)
    return previous


@cython.final
cdef class Packed:
    """A launch that has been packed and not made.

    `arrays` lists (parameter index, array, address, is a tensor map) for each array among its arguments.
    """

    cdef LaunchSpec spec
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

    cdef int retarget(self, Py_ssize_t index, uint64_t address, bint is_map) except -1:
        """Point a parameter at another address."""
        if is_map:
            return encode_map(<TensorMap*>self.packing.params[index], address)
        self.packing.cells[index] = address
        return 0


cdef Packed new_packed(LaunchSpec spec, LaunchConfig* config, owner):
    cdef Packed packed = Packed.__new__(Packed)
    packed.spec, packed.owner, packed.arrays = spec, owner, []
    packed.config = config[0]
    packed.space = allocate(spec.layout.space)
    begin_packing(&packed.packing, spec.layout, packed.space)
    packed.packing.arrays = <PyObject*>packed.arrays
    return packed
