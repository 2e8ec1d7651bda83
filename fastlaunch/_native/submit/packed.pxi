# Launches that are packed on the heap, to be kept. An `on_capture` callback is handed one instead of its being made; an
# observer is handed one after it has been made.

cdef dict interceptors = {}, observers = {}  # the callback, by thread
cdef Py_ssize_t callback_count = 0


cdef inline bint any_thread_intercepts() noexcept:
    """Or observes."""
    return callback_count != 0


cdef inline PyObject* callback_in(dict callbacks) noexcept:
    return PyDict_GetItem(<PyObject*>callbacks, <size_t>PyThreadState_Get()) if unlikely(callback_count) else NULL


cdef inline PyObject* current_observer() noexcept:
    return callback_in(observers)


cdef inline bint is_intercepted() noexcept:
    """Or observed: either way, this thread's launches must go through `launch`."""
    return callback_in(interceptors) != NULL or current_observer() != NULL


cdef inline PyObject* on_capture_of(Request* request) noexcept:
    """NULL if the launch is to be made."""
    if request.overrides != NULL and (<LaunchOverrides>request.overrides).on_capture is not None:
        return <PyObject*>(<LaunchOverrides>request.overrides).on_capture
    return callback_in(interceptors)


cdef object set_callback(dict callbacks, callback):
    global callback_count
    previous = callbacks.pop(<size_t>PyThreadState_Get(), None)
    if callback is not None:
        callbacks[<size_t>PyThreadState_Get()] = callback
    callback_count = len(interceptors) + len(observers)
    return previous


def intercept(on_capture):
    """Hand this thread's launches to `on_capture` instead of making them. None ends that. Returns the one before."""
    return set_callback(interceptors, on_capture)


def observe(observer):
    """Hand this thread's launches to `observer` after making them. None ends that. Returns the one before."""
    return set_callback(observers, observer)


@cython.final
cdef class Packed:
    """A launch that has been packed and not made.

    `arrays` lists (parameter index, array, address, is a tensor map) for each array among its arguments.
    """

    cdef LaunchSpec spec
    cdef void* function  # the spec's, until `substitute`
    cdef LaunchConfig config
    cdef Packing packing  # as it was before anything was packed
    cdef void* space
    cdef LaunchAttribute attributes[MAX_ATTRIBUTES]  # only of a copy
    cdef public list arrays
    cdef readonly object owner

    def __dealloc__(self):
        PyMem_RawFree(self.space)

    @property
    def stream(self):
        return <size_t>self.config.stream

    @property
    def name(self):
        return self.spec.layout.name

    @property
    def parameter_count(self):
        """Without the scratch pointers."""
        return self.spec.layout.parameters - self.spec.hidden

    @property
    def attribute_ids(self):
        return [self.config.attributes[i].id for i in range(self.config.attribute_count)]

    def copy(self, without_attribute=None, blocks=None):
        """One with parameters of its own, and no `arrays`. `blocks` replaces the grid's width."""
        cdef Packed twin = new_packed(self.spec, &self.config, self.owner)
        cdef Py_ssize_t i, offset, count = self.spec.layout.parameters
        memcpy(twin.packing.cells, self.packing.cells, 8 * count)
        memcpy(twin.packing.maps, self.packing.maps, MAP_STRIDE * self.spec.layout.maps)
        for i in range(count):
            offset = <char*>self.packing.params[i] - self.packing.maps
            twin.packing.params[i] = twin.packing.maps + offset if offset >= 0 else <char*>(twin.packing.cells + i)
        twin.config.attributes, twin.config.attribute_count = twin.attributes, 0
        for i in range(self.config.attribute_count):
            if self.config.attributes[i].id != without_attribute:
                twin.attributes[twin.config.attribute_count] = self.config.attributes[i]
                twin.config.attribute_count += 1
        twin.function = self.function
        if blocks is not None:
            twin.config.grid[0] = blocks
        return twin

    def substitute(self, size_t function, uint32_t attribute):
        """Have a copy launch another function with the same parameters, and with that attribute set to 1."""
        if self.config.attributes != self.attributes or self.config.attribute_count == MAX_ATTRIBUTES:
            raise ValueError("the launch has no room for another attribute")
        self.function = <void*>function
        self.attributes[self.config.attribute_count].id = attribute
        self.attributes[self.config.attribute_count].value[0] = 1
        self.config.attribute_count += 1

    cpdef int retarget(self, Py_ssize_t index, uint64_t address, bint is_map) except -1:
        """Point a parameter at another address."""
        if is_map:
            return encode_map(<TensorMap*>self.packing.params[index], address)
        self.packing.cells[index] = address
        return 0


cdef Packed new_packed(LaunchSpec spec, LaunchConfig* config, owner):
    cdef Packed packed = Packed.__new__(Packed)
    packed.spec, packed.function, packed.owner, packed.arrays = spec, spec.function, owner, []
    packed.config = config[0]
    packed.space = allocate(spec.layout.space)
    begin_packing(&packed.packing, spec.layout, packed.space)
    packed.packing.arrays = <PyObject*>packed.arrays
    return packed
