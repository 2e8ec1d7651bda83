# Launch a `CompiledKernel`: through its `run`, as Inductor does, or through `compiled[grid]`.

cdef enum:
    LEADING = 9  # the arguments of `run` before the kernel's own

cdef object run_property, stock_compiled_getitem
cdef Memo run_property_memo


def configure_launcher(compiled_run, compiled_getitem):
    global run_property, stock_compiled_getitem
    run_property, stock_compiled_getitem = compiled_run, compiled_getitem


@cython.final
cdef class Counters:
    """What `stats()` reports for one kernel."""

    cdef public long long fast, misses
    cdef readonly dict left, causes

    def __cinit__(self):
        self.left, self.causes = {}, {}

    cdef leave(self, reason):
        self.left[reason] = self.left.get(reason, 0) + 1


cdef class Launcher(Callable):
    """The warm half of a kernel's launcher. A subclass supplies `aim` and `stock`."""

    cdef public Counters counters
    cdef public str name
    cdef public object stock_launcher  # what `stock` gives, once it has been made
    cdef object function, packed_metadata  # what `target` was made for
    cdef Target target
    cdef Memo function_memo, packed_memo

    cdef Target target_for(self, PyObject* function, PyObject* packed_metadata):
        if function == <PyObject*>self.function and packed_metadata == <PyObject*>self.packed_metadata:
            if self.target is not None:
                return self.target
        key = (<object>function, <object>packed_metadata)
        cdef Target target = self.target
        if target is None or key != (self.function, self.packed_metadata):
            target = <Target?>self.aim(*key)
        self.target, self.function, self.packed_metadata = target, key[0], key[1]
        return target

    cdef Target target_of(self, PyObject* compiled):
        return self.target_for(attribute(&self.function_memo, compiled, "function"),
                               attribute(&self.packed_memo, compiled, "packed_metadata"))

    cdef object call(self, Call* call):
        """`run(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *args)`"""
        cdef Request request
        cdef PyObject** given = call.values
        refresh_process()
        if not process.has_driver and (stock := self.stock_launcher or self.stock()) is not None:
            return forward(stock, NULL, call)
        if call.positional < LEADING or call.keywords:
            raise TypeError(f"{self.name}: run() takes {LEADING} positional arguments before the kernel's own")
        read_dimensions(given, request.grid, self.name)
        request.stream = <void*><size_t>read_unsigned(<object>given[3])
        request.placed, request.reading.kinds, request.owner = NULL, NULL, Py_None
        request.metadata, request.enter_hook, request.exit_hook = given[6], unless_idle(given[7]), unless_idle(given[8])
        cdef Target target = self.target_for(given[4], given[5])
        ensure_context(target.device)
        request.frame = take_frame()
        try:
            launch(target, &request, given + LEADING, call.positional - LEADING)
        finally:
            give_back(request.frame)
        self.counters.fast += 1


cdef inline int set_grid_and_hooks(Target target, Request* request, PyObject* compiled, PyObject* grid,
                                   PyObject** values, Py_ssize_t count) except -1:
    read_grid(grid, request.grid, target.layout)
    request.owner = compiled
    request.enter_hook = request.exit_hook = NULL
    return set_hooks(request, <object>compiled, <object>grid, values, count) if has_launch_hooks() else 0


cdef int set_hooks(Request* request, compiled, grid, PyObject** values, Py_ssize_t count) except -1:
    request.enter_hook = hold(request.frame, hooks.enter) if hooks.enter != Py_None else NULL
    request.exit_hook = hold(request.frame, hooks.exit) if hooks.exit != Py_None else NULL
    args = (grid, <size_t>request.stream) + as_tuple(values, count)
    request.metadata = keep(request.frame, compiled.launch_metadata(*args))
    request.reading.kinds = NULL
    return 0


cdef inline bint has_own_run(PyObject* compiled) noexcept:
    """Whether `compiled.run` is still Triton's property, which gives `compiled._run`."""
    return class_attribute(&run_property_memo, Py_TYPE(compiled), "run") == <PyObject*>run_property


@cython.final
cdef class Runner(Callable):
    """What `compiled[grid]` gives."""

    cdef object call(self, Call* call):
        cdef Request request
        cdef int device
        cdef bint has_stream = call.keywords == 1 and <object>call.names[0] == "stream"
        launcher = self.subject._run
        refresh_process()
        if (not process.has_driver or call.keywords != has_stream or not isinstance(launcher, Launcher)
                or not has_own_run(<PyObject*>self.subject)):
            return forward(stock_compiled_getitem(self.subject, self.grid), NULL, call)
        if has_stream and call.values[call.positional] != Py_None:
            request.stream = <void*><size_t>read_unsigned(<object>call.values[call.positional])
        else:
            read_place(&device, &request.stream)
        cdef Target target = (<Launcher>launcher).target_of(<PyObject*>self.subject)
        ensure_context(target.device)
        request.placed, request.reading.kinds, request.frame = NULL, NULL, take_frame()
        try:
            set_grid_and_hooks(target, &request, <PyObject*>self.subject, <PyObject*>self.grid, call.values,
                               call.positional)
            if len(self.grid) < 3:
                raise IndexError(f"{target.layout.name}: grid: a CompiledKernel needs three dimensions")
            launch(target, &request, call.values, call.positional)
        finally:
            give_back(request.frame)
        (<Launcher>launcher).counters.fast += 1
