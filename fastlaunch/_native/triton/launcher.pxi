# Launch a `CompiledKernel`: through its `run`, as Inductor does, or through `compiled[grid]`.

cdef enum:
    LEADING = 9  # the arguments of `run` before the kernel's own

cdef object run_property
cdef Memo run_property_memo


cdef configure_launcher(settings):
    global run_property
    run_property = settings.compiled_run


@cython.final
cdef class Counters:
    """What `stats()` reports for one kernel."""

    cdef public long long fast, misses, kernels
    cdef readonly dict left, causes

    def __cinit__(self):
        self.left, self.causes = {}, {}

    cpdef leave(self, reason):
        self.left[reason] = self.left.get(reason, 0) + 1


cdef class Launcher(Callable):
    """The warm half of a kernel's launcher."""

    cdef public Counters counters
    cdef public str name
    cdef public object stock_launcher  # what `stock` gives, once it has been made
    cdef readonly object detour  # if not None, is called with the launcher and the arguments of each launch
    cdef object function, packed_metadata  # what `spec` was made for
    cdef LaunchSpec spec
    cdef Memo function_memo, packed_memo

    # A subclass supplies these two.

    def make_spec(self, function, packed_metadata):
        """The LaunchSpec of a loaded function. Called before its first launch."""
        raise NotImplementedError

    def stock(self):
        """The launcher to use while another driver is active, or None to go on as before."""
        raise NotImplementedError

    def reconsider(self, detour):
        """Something that `make_spec` reads has changed."""
        self.spec, self.detour = None, detour
        end_epoch()

    cdef LaunchSpec spec_for(self, PyObject* function, PyObject* packed_metadata):
        if function == <PyObject*>self.function and packed_metadata == <PyObject*>self.packed_metadata:
            if self.spec is not None:
                return self.spec
        key = (<object>function, <object>packed_metadata)
        cdef LaunchSpec spec = self.spec
        if spec is None or key != (self.function, self.packed_metadata):
            spec = <LaunchSpec?>self.make_spec(*key)
        self.spec, self.function, self.packed_metadata = spec, key[0], key[1]
        return spec

    cdef LaunchSpec spec_of(self, PyObject* compiled):
        return self.spec_for(attribute(&self.function_memo, compiled, "function"),
                             attribute(&self.packed_memo, compiled, "packed_metadata"))

    cdef object call(self, Call* call):
        """`run(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *args)`"""
        cdef Request request
        cdef PyObject** given = call.values
        if self.detour is not None:
            return forward(self.detour, <PyObject*>self, call)
        refresh_process()
        if not process_state().has_driver and (stock := self.stock_launcher or self.stock()) is not None:
            return forward(stock, NULL, call)
        if call.positional < LEADING or call.keywords:
            raise TypeError(f"{self.name}: run() takes {LEADING} positional arguments before the kernel's own")
        cdef void* stream = <void*><size_t>read_unsigned(<object>given[3])
        cdef LaunchSpec spec = self.spec_for(given[4], given[5])
        ensure_context(spec.device)
        init_request(&request, acquire_frame(), stream)
        try:
            read_dimensions(given, request.grid, self.name)
            request.metadata = given[6]
            request.enter_hook, request.exit_hook = unless_idle(given[7]), unless_idle(given[8])
            launch(spec, &request, given + LEADING, call.positional - LEADING)
        finally:
            release_frame(request.frame)
        self.counters.fast += 1


cdef inline int set_grid_and_hooks(LaunchSpec spec, Request* request, PyObject* compiled, PyObject* grid,
                                   PyObject** values, Py_ssize_t count) except -1:
    read_grid(grid, request.grid, <PyObject*>spec.layout.name)
    request.owner = compiled
    return set_hooks(request, <object>compiled, <object>grid, values, count) if has_launch_hooks() else 0


cdef int set_hooks(Request* request, compiled, grid, PyObject** values, Py_ssize_t count) except -1:
    hold_hooks(request)
    args = (grid, <size_t>request.stream) + as_tuple(values, count)
    request.metadata = hold_object(request.frame, compiled.launch_metadata(*args))
    request.reading.kinds = NULL
    return 0


cdef inline bint is_direct(PyObject* compiled, launcher) noexcept:
    """Whether `compiled.run(...)` would do nothing but call our `launch`. `launcher` is `compiled._run`."""
    return (isinstance(launcher, Launcher) and (<Launcher>launcher).detour is None
            and class_attribute(&run_property_memo, Py_TYPE(compiled), "run") == <PyObject*>run_property)


cdef bint launch_compiled(compiled, grid, Call* call) except -1:
    """`compiled[grid](...)`. False if that is left to Triton."""
    cdef Request request
    cdef int device
    cdef void* stream
    cdef bint has_stream = call.keywords == 1 and <object>call.names[0] == "stream"
    launcher = compiled._run
    refresh_process()
    if not process_state().has_driver or call.keywords != has_stream or not is_direct(<PyObject*>compiled, launcher):
        return False
    if has_stream and call.values[call.positional] != Py_None:
        stream = <void*><size_t>read_unsigned(<object>call.values[call.positional])
    else:
        read_device_and_stream(&device, &stream)
    cdef LaunchSpec spec = (<Launcher>launcher).spec_of(<PyObject*>compiled)
    ensure_context(spec.device)
    init_request(&request, acquire_frame(), stream)
    try:
        set_grid_and_hooks(spec, &request, <PyObject*>compiled, <PyObject*>grid, call.values, call.positional)
        if len(grid) < 3:
            raise IndexError(f"{spec.layout.name}: grid: a CompiledKernel needs three dimensions")
        launch(spec, &request, call.values, call.positional)
    finally:
        release_frame(request.frame)
    (<Launcher>launcher).counters.fast += 1
    return True
