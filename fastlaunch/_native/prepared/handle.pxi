# The warm half of a prepared kernel: put the fixed arguments back, read foreign arrays, and pick the stream.

cdef enum:
    MAX_SPECS = 1024  # of one loaded binary


# What to make of a value that is neither a tensor nor a Python number.
cpdef enum Passing:
    AS_ARRAY
    AS_UNTYPED_ARRAY
    BY_VALUE


@cython.final
cdef class HandlePlan(Plan):
    """Its values are the inner call's, then `stream` and `workspace`."""

    cdef tuple inner_names
    cdef bint unchecked  # the kernel is bare, and these calls have had only plain arguments so far
    cdef tuple labels  # the parameter of each of the call's values
    cdef bytes passing  # a Passing for each of the inner call's values

    def __init__(self, list positional not None, dict keywords not None, stream, workspace, tuple labels not None,
                 bytes passing not None):
        """`passing` may stop early."""
        Plan.__init__(self, [*positional, *keywords.values(), stream, workspace])
        self.inner_names, self.labels = tuple(keywords), labels
        self.passing = passing + bytes(self.count)


cdef class Handle:
    """The base of `Kernel`."""

    cdef readonly str name
    cdef readonly bint closed
    cdef public object _latest  # the CompiledKernel that was prepared or last launched
    cdef object layers  # a Triton kernel's wrappers around a Dispatcher; None for a loaded binary
    cdef dict specs  # a loaded binary's (LaunchSpec, module), by device, or by device, block and shared memory
    cdef Counters counters
    cdef list plans
    cdef bint is_bare  # `layers` is the Dispatcher itself
    cdef object last_grid, last_launch  # see `is_same_grid`

    def __init__(self, str name not None, layers, Counters counters not None):
        self.name, self.layers, self.counters = name, layers, counters
        self.plans, self.specs, self.is_bare = [], {}, isinstance(layers, Layer)

    def __getitem__(self, grid):
        if likely(is_same_grid(<PyObject*>self.last_grid, <PyObject*>grid)):
            return self.last_launch
        return new_handle_launch(self, grid)

    def _release(self):
        self.closed = True
        self.layers = self._latest = self.last_grid = self.last_launch = None
        self.plans, self.specs = [], {}

    # A subclass supplies these.

    def _plan(self, positional, keywords):
        """The HandlePlan for calls with that many positional arguments and these keyword names."""
        raise NotImplementedError

    def _takes(self, keyword):
        """Whether the keyword `stream` or `workspace` is the handle's, and not a parameter of the kernel."""
        raise NotImplementedError

    def _workspace(self, array):
        """The `workspace` callback of a LaunchOverrides."""
        raise NotImplementedError

    def _load(self, device, block, shared_memory):
        """Only for a loaded binary: its (LaunchSpec, module) on the device. None stands for the kernel's default."""
        raise NotImplementedError

    def _untyped(self, value):
        """Only for a loaded binary: a Pointer without an element type if the value is an array, else the value."""
        raise NotImplementedError

    def _grid_arguments(self, values):
        """Only for a loaded binary: the dict for a grid callable."""
        raise NotImplementedError


cdef inline object invoke(Handle self, PyObject* grid, Call* call, PyObject* on_capture):
    check_open(self)
    cdef PyObject* found = find_plan(<PyObject*>self.plans, call, Py_None)
    cdef HandlePlan plan = <HandlePlan>found if likely(found != NULL) else plan_handle(self, call)
    cdef PyObject** bound = <PyObject**>alloca(plan.count * sizeof(PyObject*))
    cdef Py_ssize_t count = plan.count - 2, keywords = Py_SIZE(<PyObject*>plan.inner_names)
    # Looking for foreign arrays is a pass over the arguments, which a bare kernel's dispatcher makes anyway.
    cdef Call inner = Call(bound, count - keywords, tuple_items(<PyObject*>plan.inner_names), keywords, grid, 0, False,
                           plan.unchecked)
    bind(plan, call, bound)
    if likely(inner.unchecked and bound[count] == bound[count + 1] == on_capture == Py_None):
        compiled = run_layers(self, &inner, NULL)
    else:
        compiled = invoke_with_overrides(self, plan, &inner, on_capture)
    if unlikely(compiled is CHECK_FIRST):
        inner.grid, inner.unchecked, plan.unchecked = grid, False, False
        compiled = invoke_with_overrides(self, plan, &inner, on_capture)
    if unlikely(compiled is not self._latest) and compiled is not None and not self.closed:
        self._latest = compiled


cdef object invoke_with_overrides(Handle self, HandlePlan plan, Call* inner, PyObject* on_capture):
    """For a call whose arguments may choose its stream or its scratch, or that is to be captured."""
    cdef PyObject** extras = inner.values + plan.count - 2  # `stream` and `workspace`
    cdef Streams streams = Streams(False, NULL, False)
    cdef Frame* frame = acquire_frame()
    try:
        if self.layers is None and extras[0] == extras[1] == on_capture == Py_None:
            check_open(self)
            if launch_loaded_directly(self, inner, frame):
                return None
        if not inner.unchecked:
            read_arrays(self, plan, frame, inner.values, &streams)
        if (extras[0] != Py_None or extras[1] != Py_None or streams.producer_stream != NULL or on_capture != Py_None
                or streams.has_read_only):
            overrides = new_overrides(self, <object>inner.grid, extras, &streams, <object>on_capture)
            inner.grid = hold_object(frame, overrides)
        return run_layers(self, inner, frame)
    finally:
        release_frame(frame)


cdef inline object run_layers(Handle self, Call* inner, Frame* frame):
    """Only a loaded binary needs the frame, and its calls are never unchecked."""
    layers = self.layers
    if unlikely(layers is None):  # which it also is if the handle has been closed meanwhile
        check_open(self)
        return launch_loaded(self, inner, frame)
    return run_layer(<Layer>layers, inner) if likely(self.is_bare) else run(<PyObject*>layers, inner)


cdef inline int check_open(Handle self) except -1:
    return refuse_closed(self) if unlikely(self.closed) else 0


cdef int refuse_closed(Handle self) except -1:
    raise RuntimeError(f"{self.name}: the kernel has been closed")


cdef HandlePlan plan_handle(Handle self, Call* call):
    cdef HandlePlan plan = find_equal_plan(self.plans, call, None)
    if plan is None:
        plan = self._plan(call.positional, names_of(call))
        plan.unchecked = self.is_bare
        plan.add_to(call, None, self.plans)
    return plan


cdef inline int read_arrays(Handle self, HandlePlan plan, Frame* frame, PyObject** bound, Streams* streams) except -1:
    cdef Py_ssize_t i
    cdef PyObject* value
    for i in range(plan.count - 2):
        value = bound[i]
        if Py_TYPE(value) == &PyLong_Type:
            continue
        if likely(type_info(value).kind == Kind.TENSOR):
            streams.follows_torch = True
        elif not is_scalar(value) and plan.sources[i] >= 0 and (<char*>plan.passing)[i] != BY_VALUE:
            bound[i] = hold_object(frame, convert_named(self, <object>value, streams, plan, i))
    return 0


cdef object convert_named(Handle self, value, Streams* streams, HandlePlan plan, Py_ssize_t index):
    try:
        if unlikely((<char*>plan.passing)[index] == AS_UNTYPED_ARRAY) and type(value) is not Pointer:
            value = read_cupy(value, False) if type_info(<PyObject*>value).kind == Kind.CUPY else self._untyped(value)
        return convert_array(value, streams, 0)
    except Exception as error:
        raise errors.blame(error, self.name, plan.labels[plan.sources[index]])


cdef LaunchOverrides new_overrides(Handle self, grid, PyObject** extras, Streams* streams, on_capture):
    stream, workspace = <object>extras[0], <object>extras[1]
    cdef LaunchOverrides overrides = LaunchOverrides.__new__(LaunchOverrides)
    overrides.grid, overrides.on_capture, overrides.has_read_only = grid, on_capture, streams.has_read_only
    if workspace is not None:
        overrides.workspace = self._workspace(workspace)
    if stream is not None:
        overrides.stream = named_stream(self, stream)
        overrides.has_stream = overrides.stream_is_explicit = True
    elif streams.producer_stream != NULL and not streams.follows_torch and not current_stream_is_capturing():
        overrides.producer_stream = <object>streams.producer_stream
        overrides.stream, overrides.has_stream = resolve_stream(overrides.producer_stream), True
    return overrides


cdef void* named_stream(Handle self, stream) except? NULL:
    try:
        return read_stream(stream)
    except Exception as error:
        raise errors.blame(error, self.name, "stream")


cdef inline tuple loaded_on(Handle self, int device, block, shared):
    key = device if block is None and shared is None else (device, block, shared)
    try:
        loaded = self.specs.get(key)
    except TypeError:  # the block is a list, or is nothing that `_load` takes
        key = (device, repr(block), repr(shared))
        loaded = self.specs.get(key)
    if unlikely(loaded is None):
        loaded = self._load(device, block, shared)
        if len(self.specs) >= MAX_SPECS:
            self.specs = {}
        if not self.closed:
            self.specs[key] = loaded
    return loaded


cdef inline bint launch_loaded_directly(Handle self, Call* call, Frame* frame) except -1:
    """For arrays that are all torch's or all CuPy's, which need no Pointers and no ordering. False launches nothing."""
    cdef Request request
    cdef int device = current_device()
    cdef Py_ssize_t count = call.positional - 2
    cdef tuple loaded = loaded_on(self, device, <object>call.values[count], <object>call.values[count + 1])
    cdef PyObject* spec = tuple_items(<PyObject*>loaded)[0]
    cdef uint64_t* space = <uint64_t*>alloca(9 * count)
    if Py_TYPE(call.grid) != &PyTuple_Type or (<LaunchSpec>spec).has_scratch or any_thread_intercepts():
        return False
    init_request(&request, frame, NULL)
    read_grid(call.grid, request.grid, <PyObject*>self.name)
    current_stream(device, &request.stream)
    request.reading = Reading(space, <uint8_t*>(space + count))
    cdef int libraries = read_parameters((<LaunchSpec>spec).layout, call.values, count, request.reading)
    if libraries == CUPY_ARRAYS and not is_capturing(request.stream):
        request.stream = resolve_stream(cupy_stream)
    elif libraries & ~TORCH_ARRAYS:
        return False
    launch(<LaunchSpec>spec, &request, call.values, count)
    self.counters.fast += 1
    return True


cdef object launch_loaded(Handle self, Call* call, Frame* frame):
    """The call's values are the arguments, then `block` and `shared_memory`."""
    cdef Request request
    cdef int device = current_device()
    cdef Py_ssize_t count = call.positional - 2
    # This keeps the module loaded even if another thread closes the handle.
    cdef tuple loaded = loaded_on(self, device, <object>call.values[count], <object>call.values[count + 1])
    init_request(&request, frame, NULL)
    request.owner, grid = <PyObject*>loaded, <object>call.grid
    cdef LaunchOverrides overrides = grid if type(grid) is LaunchOverrides else None
    if overrides is not None:
        request.overrides, grid = <PyObject*>overrides, overrides.grid
    if overrides is not None and overrides.has_stream:
        request.stream = overrides.stream
    else:
        current_stream(device, &request.stream)
    if callable(grid):
        grid = grid(self._grid_arguments(as_tuple(call.values, count)))
    read_grid(<PyObject*>grid, request.grid, <PyObject*>self.name)
    launch(<LaunchSpec>loaded[0], &request, call.values, count)
    self.counters.fast += 1


@cython.final
cdef class HandleLaunch(Callable):
    """What `kernel[grid]` gives."""

    cdef object call(self, Call* call):
        return invoke(<Handle>self.subject, <PyObject*>self.grid, call, Py_None)


cdef HandleLaunch new_handle_launch(Handle handle, grid):
    cdef HandleLaunch result = HandleLaunch.__new__(HandleLaunch)
    result.subject, result.grid = handle, grid
    if is_int_grid(<PyObject*>grid):
        handle.last_grid, handle.last_launch = grid, result
    return result


def guard_compiled(compiled, on_stream_capture, check_writes):
    """`LaunchSpec.guard` for a loaded CompiledKernel whose launcher is ours."""
    (<Launcher?>compiled._run).spec_of(<PyObject*>compiled).guard(on_stream_capture, check_writes)
