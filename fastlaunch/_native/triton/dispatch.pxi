# `JITFunction.run`: bind, read, look up and launch. Python is called only on a miss.

cdef object CHECK_FIRST = object()  # see `Call.unchecked`


@cython.final
cdef class KernelPlan(Plan):
    """Its values are the parameters, then the options, then `grid` and `warmup` if they came as keywords."""

    cdef Py_ssize_t parameters, keyed
    cdef bytes modes
    cdef const uint8_t* mode_bytes
    cdef Table table
    cdef tuple labels
    cdef dict spellings
    cdef list grid_dicts  # a CallbackDict for each grid callable that has been seen

    def __init__(self, list sources not None, tuple labels not None, Py_ssize_t parameters, bytes modes not None):
        """`labels` are the names of the parameters and the options, then the kernel's.

        `modes` may stop early, but not before the last parameter that is packed.
        """
        Plan.__init__(self, sources)
        self.labels, self.parameters, self.keyed, self.modes = labels, parameters, len(modes), modes
        self.mode_bytes = <const uint8_t*><char*>modes
        self.spellings, self.table, self.grid_dicts = {}, Table(), []


@cython.final
cdef class Variant(Entry):
    """Where a kernel is in Triton's cache. It does not own the kernel, which is freed when Triton drops it."""

    cdef uint64_t epoch  # when the next three were last revalidated
    cdef PyObject* compiled
    cdef PyObject* used_globals  # NULL if there are none
    cdef LaunchSpec spec  # None if the launcher is not ours
    cdef object triton_key, launcher
    cdef Memo kernel_memo, run_memo


cdef struct KernelMemos:
    Memo hooks, debug, caches, device, used


cdef class Dispatcher(Layer):
    """The warm half of one kernel's dispatch. A subclass supplies the cold half.

    A `prepared` one launches whatever driver is active. With a `refusal`, every launch is left to Triton.
    """

    cdef Py_ssize_t* pre_run_calls
    cdef uint64_t settings  # stands for the kernel's `debug`
    cdef uint64_t binder_epoch
    cdef PyObject* binder  # for `device`; only compared
    cdef int device
    cdef bint prepared
    cdef readonly object refusal
    cdef readonly Counters counters
    cdef object pre_run_hooks, debug
    cdef Globals globals
    cdef KernelMemos memos

    def __init__(self, kernel, Counters counters not None, bint prepared=False, refusal=None):
        Layer.__init__(self, kernel)
        self.counters, self.prepared, self.refusal = counters, prepared, refusal
        self.globals, self.debug = Globals(), object()

    def run(self, *args, **kwargs):
        values, names = args + tuple(kwargs.values()), tuple(kwargs)
        cdef Call call = call_of(values, names)
        refresh_layer(self)
        return self.call(&call)

    # A subclass supplies these. `args` and `keywords` are those of the call.

    def start_driver(self):
        """Have Triton pick its active driver."""
        raise NotImplementedError

    def caches(self, device):
        """Triton's `device_caches[device]`, made if need be."""
        raise NotImplementedError

    def call_pre_run_hooks(self, args, keywords):
        raise NotImplementedError

    def plan(self, binder, positional, keywords, has_grid):
        """The KernelPlan for calls with that many positional arguments and these keyword names."""
        raise NotImplementedError

    def explain(self, device, args, keywords):
        """Raise the error that Triton has for these arguments, if it has one, with the parameter's name."""
        raise NotImplementedError

    def compile(self, device, args, keywords, pipeline, warmup):
        """Triton's key, and the kernel from its cache or its compiler. That is None if a hook cancelled it."""
        raise NotImplementedError

    def load(self, compiled):
        """Load the CompiledKernel, and return its launcher."""
        raise NotImplementedError

    def launch_foreign(self, compiled, grid, stream, values):
        """Launch through a launcher that is not ours, as Triton would."""
        raise NotImplementedError

    cdef int revalidate(self, PyObject* attributes) except -1:
        debug = <object>attribute(&self.memos.debug, <PyObject*>self.kernel, "debug")
        if debug is not self.debug:
            self.settings, self.debug = <uint64_t>token_for(debug) << 32, debug
        pre_run_hooks = <object>attribute(&self.memos.hooks, <PyObject*>self.kernel, "pre_run_hooks")
        self.pre_run_calls, self.pre_run_hooks = length_of(<PyObject*>pre_run_hooks), pre_run_hooks
        return 0

    cdef object call(self, Call* call):
        cdef Request request
        cdef int device
        cdef void* stream
        cdef PyObject* plan
        refresh_process()
        if unlikely(not (process_state().has_driver or self.prepared) or self.refusal is not None):
            if (reason := why_leave(self)) is not None:
                return leave(self, call, reason)
        read_device_and_stream(&device, &stream)
        if unlikely(self.pre_run_calls[0] != 0):
            if call.unchecked:
                return CHECK_FIRST
            call_pre_run_hooks(self, call)
        init_request(&request, acquire_frame(), stream)
        try:
            plan = plan_for(self, call, device, request.frame)
            if unlikely(plan == NULL):
                call = revalidate_plan(self, call, device, request.frame)
                plan = last_held(request.frame)
            return dispatch(self, plan, call, device, &request)
        finally:
            release_frame(request.frame)


cdef inline object dispatch(Dispatcher self, PyObject* plan, Call* call, int device, Request* request):
    """What must outlive a callback, or the launch itself, is held by the request's frame."""
    cdef Frame* frame = request.frame
    cdef Py_ssize_t count = (<KernelPlan>plan).count
    cdef uint64_t* space = <uint64_t*>alloca(17 * count)
    cdef PyObject** bound = call.values
    if (<KernelPlan>plan).in_place != count:
        bound = <PyObject**>space
        bind(<KernelPlan>plan, call, bound)
        if unlikely((<KernelPlan>plan).star >= 0):
            bind_star(<KernelPlan>plan, call, bound, frame)
    request.reading = Reading(space + count, <uint8_t*>(space + 2 * count))

    cdef PyObject* grid = call.grid
    cdef PyObject* pipeline = Py_None
    if unlikely(process_state().has_stages_hook):
        pipeline = hold_object(frame, call_stages_hook())
    if unlikely(grid == NULL):
        grid = bound[count - 2]
        if <object>bound[count - 1]:
            return warm_up(self, call, device, <object>pipeline)
        if unlikely(any_thread_carries()):
            grid = pick_up_overrides(self.kernel, grid)
    cdef int findings = make_key(self, plan, bound, pipeline, request)
    if unlikely(findings != 0):
        if call.unchecked:
            return CHECK_FIRST
        if findings & FOUND_UNKNOWN:
            return leave_unknown(self, call, device)

    cdef PyObject* variant = look_up(<PyObject*>(<KernelPlan>plan).table, &frame.key)
    cdef bint hit = True
    if unlikely(variant == NULL or not is_current((<Variant>variant).epoch)):
        if variant == NULL or not revalidate_variant(self, <KernelPlan>plan, <Variant>variant, device, frame):
            hit, variant = False, miss(self, <KernelPlan>plan, call, bound, device, <object>pipeline, request)
            if variant == Py_None:
                return None
    compiled = <object>(<Variant>variant).compiled
    cdef LaunchSpec spec = (<Variant>variant).spec
    if (<Variant>variant).used_globals != NULL:
        self.globals.check((<Variant>variant).used_globals)

    count = (<KernelPlan>plan).parameters
    if unlikely(Py_TYPE(grid) != &PyTuple_Type):
        grid = resolve_grid(<KernelPlan>plan, request, grid, &bound, &count)
    if unlikely(spec is None):
        return launch_foreign(self, compiled, <object>grid, request, bound, count)
    set_grid_and_hooks(spec, request, <PyObject*>compiled, grid, bound, count)
    launch(spec, request, bound, count)
    self.counters.fast += hit
    return compiled


cdef inline int make_key(Dispatcher self, PyObject* plan, PyObject** bound, PyObject* pipeline,
                         Request* request) except -1:
    """Returns Findings."""
    cdef Frame* frame = request.frame
    frame.spellings = <PyObject*>(<KernelPlan>plan).spellings
    put_word(&frame.key, self.settings | process_state().settings)
    cdef int findings = key_arguments(frame, bound, (<KernelPlan>plan).mode_bytes, (<KernelPlan>plan).keyed,
                                      request.reading.bits, request.reading.kinds, <PyObject*>(<KernelPlan>plan).labels)
    if unlikely(pipeline != Py_None or is_amd()):
        findings |= finish_key(<KernelPlan>plan, bound, pipeline, request)
    return findings


cdef int finish_key(KernelPlan plan, PyObject** bound, PyObject* pipeline, Request* request) except -1:
    if pipeline != Py_None:
        key_constant(request.frame, pipeline, 0)
    if not is_amd():
        return 0
    return key_ranges(request.frame, bound, plan.mode_bytes, plan.keyed, request.reading.kinds, <PyObject*>plan.labels)


cdef object why_leave(Dispatcher self):
    if not process_state().has_driver and not process_state().has_foreign_driver:
        self.start_driver()
        refresh_process()
    return self.refusal if process_state().has_driver else why_foreign()


cdef object leave(Dispatcher self, Call* call, reason):
    self.counters.leave(reason)
    compiled = run_stock(self, call)
    if process_state().has_driver and isinstance(getattr(compiled, "_run", None), Launcher):
        self.counters.fast -= call.grid != NULL or not keywords_of(call)["warmup"]  # the launcher counted it too
    return compiled


cdef object leave_unknown(Dispatcher self, Call* call, int device):
    self.explain(device, positional_of(call), keywords_of(call))
    grid = <object>call.grid if call.grid != NULL else keywords_of(call)["grid"]
    if type(<object>pick_up_overrides(self.kernel, <PyObject*>grid)) is LaunchOverrides:  # Triton would ignore them
        raise TypeError(f"{self.kernel.__name__}: an argument is of a kind that only Triton can launch")
    return leave(self, call, "an argument is of an unknown kind")


cdef int call_pre_run_hooks(Dispatcher self, Call* call) except -1:
    self.call_pre_run_hooks(positional_of(call), keywords_of(call))
    refresh_stages_hook()
    return 0


cdef tuple caches_of(Dispatcher self, int device):
    """Triton's `device_caches[device]`: the kernels, the key memo, the spec, the backend and the binder."""
    cdef PyObject* by_device = attribute(&self.memos.caches, <PyObject*>self.kernel, "device_caches")
    cdef PyObject* caches = NULL
    if device != self.device:
        self.device, self.memos.device.version, self.binder_epoch = device, 0, 0
    if isinstance(<object>by_device, dict):
        caches = item(&self.memos.device, by_device, device)
    if caches != NULL and Py_TYPE(caches) == &PyTuple_Type and Py_SIZE(caches) == 5:
        return <tuple>caches
    end_epoch()  # what Python finds is not watched
    return self.caches(device)


cdef inline PyObject* plan_for(Dispatcher self, Call* call, int device, Frame* frame) except? NULL:
    """The plan, held by the frame, or NULL.

    Triton makes a new binder whenever it forgets a device, and the plans for the old one go with it.
    """
    cdef PyObject* plan = NULL
    if likely(is_current(self.binder_epoch) and self.device == device):
        plan = find_plan(<PyObject*>self.plans, call, self.binder)
    return hold(frame, plan) if likely(plan != NULL) else NULL


cdef Call* revalidate_plan(Dispatcher self, Call* call, int device, Frame* frame) except NULL:
    """Hold the plan in the frame, and return the call as the plan spells it."""
    cdef uint64_t validated_at = stamp()
    binder = caches_of(self, device)[4]
    self.binder, self.device, self.binder_epoch = <PyObject*>binder, device, validated_at
    cdef PyObject* found = find_plan(<PyObject*>self.plans, call, <PyObject*>binder)
    cdef Plan plan = <Plan>found if found != NULL else find_similar_plan(self.plans, &call, binder, frame)
    if plan is None:
        plan = <KernelPlan?>self.plan(binder, call.positional, names_of(call), call.grid != NULL)
        binders = [caches[4] for caches in list(self.kernel.device_caches.values())]
        self.plans = [other for other in self.plans if (<Plan>other).basis in binders]
        plan.add_to(call, binder, self.plans)
    hold_object(frame, plan)
    return call


cdef bint revalidate_variant(Dispatcher self, KernelPlan plan, Variant variant, int device, Frame* frame) except -1:
    """Whether Triton still has the variant's kernel, loaded as it was."""
    cdef uint64_t validated_at = stamp()
    cdef tuple caches = caches_of(self, device)
    if caches[4] is not plan.basis or not isinstance(caches[0], dict):
        return False
    cdef PyObject* found = item(&variant.kernel_memo, tuple_items(<PyObject*>caches)[0], variant.triton_key)
    if found == NULL or attribute(&variant.run_memo, found, "_run") != <PyObject*>variant.launcher:
        return False
    hold_object(frame, variant)  # Python may run now, and drop either
    attach_kernel(self, variant, <object>hold(frame, found))
    variant.epoch = validated_at
    return True


cdef int attach_kernel(Dispatcher self, Variant variant, compiled) except -1:
    is_ours = is_direct(<PyObject*>compiled, variant.launcher)
    variant.spec = (<Launcher>variant.launcher).spec_of(<PyObject*>compiled) if is_ours else None
    variant.compiled, variant.used_globals = <PyObject*>compiled, used_globals(self)
    return 0


cdef PyObject* used_globals(Dispatcher self) except? NULL:
    used = <dict?><object>attribute(&self.memos.used, <PyObject*>self.kernel, "used_global_vals")
    if not used:
        watch(<PyObject*>used)
    return <PyObject*>used if used else NULL


cdef PyObject* miss(Dispatcher self, KernelPlan plan, Call* call, PyObject** bound, int device, pipeline,
                    Request* request) except NULL:
    """A variant that is good for this launch, or None if a hook cancelled the compilation."""
    cdef Frame* frame = request.frame
    cdef bytes key = as_bytes(&frame.key)
    cdef Variant variant = Variant.__new__(Variant)
    self.counters.misses += 1
    variant.triton_key, compiled = self.compile(device, positional_of(call), keywords_of(call), pipeline, False)
    if compiled is None:
        return Py_None
    variant.launcher = self.load(compiled)
    hold_object(frame, compiled)
    hold_object(frame, variant)

    # Compiling runs hooks and other threads. If they changed what the key is made of, it names another kernel.
    refresh_process()
    refresh_layer(self)
    frame.key.size = 0
    cdef int findings = make_key(self, <PyObject*>plan, bound, <PyObject*>pipeline, request)
    if not findings & FOUND_UNKNOWN and key == as_bytes(&frame.key):
        kernels = caches_of(self, device)[0]
        if plan.table.size >= 2 * len(kernels):
            plan.table.refill([kept for kept in plan.table.entries() if (<Variant>kept).triton_key in kernels])
        plan.table.put(&frame.key, variant)
    attach_kernel(self, variant, compiled)
    variant.epoch, request.reading.kinds = 0, NULL
    return <PyObject*>variant


cdef object warm_up(Dispatcher self, Call* call, int device, pipeline):
    _, compiled = self.compile(device, positional_of(call), keywords_of(call), pipeline, True)
    cdef PyObject* used = used_globals(self)
    if compiled is not None and used != NULL:
        self.globals.check(used)
    return compiled


cdef PyObject* resolve_grid(KernelPlan plan, Request* request, PyObject* grid, PyObject*** bound,
                            Py_ssize_t* count) except NULL:
    """Unwrap a LaunchOverrides, and call a callable. Its edits to the dict reach the kernel, as in Triton."""
    if type(<object>grid) is LaunchOverrides:
        request.overrides = grid
        if (<LaunchOverrides>grid).has_stream:
            request.stream = (<LaunchOverrides>grid).stream
        grid = <PyObject*>(<LaunchOverrides>grid).grid
    if Py_TYPE(grid) == &PyTuple_Type or not callable(<object>grid):
        return grid
    cdef CallbackDict recipe = dict_for_grid(plan.grid_dicts, grid, plan.labels, plan.parameters)
    cdef dict shown = recipe.fill(bound[0])
    grid = hold_object(request.frame, PyObject_CallOneArg(grid, shown))
    if likely(recipe.only_read) or is_unedited(shown, recipe.keys, bound[0], count[0]):
        read_again(bound[0], min(count[0], plan.keyed), request.reading)
    else:
        request.reading.kinds = NULL
        bound[0], count[0] = tuple_items(hold_object(request.frame, tuple(shown.values()))), len(shown)
    return grid


cdef object launch_foreign(Dispatcher self, compiled, grid, Request* request, PyObject** values, Py_ssize_t count):
    self.counters.leave("the kernel has another launcher")
    self.launch_foreign(compiled, grid, <size_t>request.stream, as_tuple(values, count))
    return compiled
