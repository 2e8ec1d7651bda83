"""`JITFunction.run`: bind, read, look up and launch. Python is called only on a miss."""

cimport cython
from cpython.dict cimport PyDict_Copy
from libc.stdint cimport uint8_t, uint64_t

from fastlaunch import errors

from fastlaunch._bind cimport find_shape
from fastlaunch._call cimport as_tuple, forward, keywords_of
from fastlaunch._cpython cimport (Py_False, Py_SIZE, Py_TYPE, PyDict_GetItem, PyDict_SetItem, PyList_Type, PyTuple_Type,
                                  alloca, attribute, dict_version, instance_dict, item, items)
from fastlaunch._frame cimport give_back, hold, take_frame
from fastlaunch._key cimport key_arguments, key_constant
from fastlaunch._knobs cimport active_driver, call_stages_hook, key_knobs, read_place
from fastlaunch._launch cimport Placed
from fastlaunch._launcher cimport Launcher, has_own_run

cdef object dispatcher_type, stock_run


def configure(dispatcher_class, run):
    global dispatcher_type, stock_run
    dispatcher_type, stock_run = dispatcher_class, run


@cython.final
cdef class KernelPlan(Plan):
    def __init__(self, list sources not None, tuple parameter_names not None, bytes modes not None):
        Plan.__init__(self, sources)
        self.parameter_names, self.blank = parameter_names, dict.fromkeys(parameter_names)
        self.parameters, self.keyed, self.modes = len(parameter_names), len(modes), modes
        self.spellings, self.table = {}, Table()


@cython.final
cdef class Variant(Entry):
    pass


cdef Dispatcher dispatcher_of(kernel, PyObject* attributes):
    """It lives in the kernel's instance dict, and so dies with it. A copy of the kernel gets its own."""
    cdef PyObject* found = PyDict_GetItem(attributes, "_fastlaunch")
    if found != NULL and <PyObject*>Py_TYPE(found) == <PyObject*>dispatcher_type:
        if (<Dispatcher>found).kernel is kernel:
            return <Dispatcher>found
    dispatcher = (<dict>attributes)["_fastlaunch"] = dispatcher_type(kernel)
    return dispatcher


cdef class Dispatcher:
    """The warm half of one kernel's dispatch. A subclass supplies the cold half.

    A `prepared` one launches whatever driver is active. With a `refusal`, every launch is left to Triton.
    """

    def __init__(self, kernel, Counters counters not None, bint prepared=False, refusal=None):
        self.kernel, self.counters, self.prepared, self.refusal = kernel, counters, prepared, refusal
        self.plans, self.globals = [], Globals()

    def __reduce__(self):
        return type(None), ()  # a pickled or deep-copied kernel starts cold

    def run(self, *args, **kwargs):
        values, names = args + tuple(kwargs.values()), tuple(kwargs)
        cdef Call call = Call(items(values), len(args), items(names), len(names), NULL, False)
        return self.dispatch(&call, instance_dict(<PyObject*>self.kernel))

    cdef object dispatch(self, Call* call, PyObject* attributes):
        """`attributes` is the kernel's instance dict."""
        cdef Request request
        cdef int device
        cdef PyObject* driver = active_driver()
        if (driver == NULL and not self.prepared) or self.refusal is not None:
            reason = self.refusal or self.start_driver()
            if reason is not None:
                return leave(self, call, reason)
            driver = active_driver()
        read_place(driver, &device, &request.stream)

        cdef PyObject* hooks = attribute(&self.memos.hooks, <PyObject*>self.kernel, attributes, "pre_run_hooks")
        if Py_TYPE(hooks) != &PyList_Type or Py_SIZE(hooks) != 0:
            self.call_pre_run_hooks(as_tuple(call.values, call.positional), keywords_of(call))

        cdef KernelPlan plan = plan_for(self, call, caches_of(self, attributes, device))
        cdef Frame* frame = take_frame()
        try:
            return self.launch(plan, call, frame, attributes, device, &request)
        finally:
            give_back(frame)

    cdef object launch(self, KernelPlan plan, Call* call, Frame* frame, PyObject* attributes, int device,
                       Request* request):
        cdef PyObject** bound = <PyObject**>alloca(plan.count * sizeof(PyObject*))
        plan.bind(frame, call, bound)
        grid = <object>(call.grid if call.grid != NULL else bound[plan.keyed])
        pipeline = call_stages_hook()
        if call.grid == NULL and bound[plan.keyed + 1] != Py_False and <object>bound[plan.keyed + 1]:
            return warm_up(self, call, attributes, device, pipeline)
        if make_key(self, plan, frame, bound, attributes, pipeline):
            self.explain(device, as_tuple(call.values, call.positional), keywords_of(call))
            return leave(self, call, "an argument is of an unknown kind")

        cdef PyObject* found = plan.table.find(&frame.key)
        cdef Variant variant = <Variant>found if found != NULL else None
        compiled = look_up(self, plan, variant, attributes, device) if found != NULL else None
        cdef bint hit = compiled is not None
        if not hit:
            variant, compiled = miss(self, plan, call, frame, bound, attributes, device, pipeline)
            if compiled is None:
                return None
        check_globals(self, attributes)

        request.placed = NULL
        if type(grid) is Placed:
            request.placed = hold(frame, grid)
            if (<Placed>grid).has_stream:
                request.stream = (<Placed>grid).stream
            grid = (<Placed>grid).grid
        cdef Py_ssize_t count = plan.parameters
        if Py_TYPE(<PyObject*>grid) != &PyTuple_Type and callable(grid):
            grid = call_grid(plan, frame, grid, &bound, &count)

        if not variant.is_ours:
            self.counters.leave("the kernel has another launcher")
            self.launch_foreign(compiled, grid, <size_t>request.stream, as_tuple(bound, count))
            return compiled
        (<Launcher>variant.launcher).run(compiled, instance_dict(<PyObject*>compiled), grid, request, bound, count)
        self.counters.fast += hit
        return compiled


cdef object leave(Dispatcher self, Call* call, reason):
    self.counters.leave(reason)
    compiled = forward(stock_run, <PyObject*>self.kernel, call)
    if active_driver() != NULL and isinstance(getattr(compiled, "_run", None), Launcher):
        self.counters.fast -= call.grid != NULL or not keywords_of(call)["warmup"]  # the launcher counted it too
    return compiled


cdef inline tuple caches_of(Dispatcher self, PyObject* attributes, long device):
    """Triton's `device_caches[device]`: the kernels, the key memo, the target, the backend and the binder."""
    cdef PyObject* by_device = attribute(&self.memos.caches, <PyObject*>self.kernel, attributes, "device_caches")
    cdef PyObject* caches = NULL
    if device != self.last_device:
        self.last_device, self.memos.device.version = device, 0
    if isinstance(<object>by_device, dict):
        caches = item(&self.memos.device, by_device, device)
    if caches != NULL and Py_TYPE(caches) == &PyTuple_Type and Py_SIZE(caches) == 5:
        return <tuple>caches
    return self.caches(device)


cdef inline KernelPlan plan_for(Dispatcher self, Call* call, tuple caches):
    # Triton makes a new binder whenever it forgets a device, and the plans for the old one go with it.
    cdef PyObject* found = find_shape(self.plans, call, items(caches)[4])
    return <KernelPlan>found if found != NULL else new_plan(self, call, caches[4])


cdef KernelPlan new_plan(Dispatcher self, Call* call, binder):
    cdef KernelPlan plan = self.plan(binder, call.positional, as_tuple(call.names, call.keywords), call.grid != NULL)
    binders = [caches[4] for caches in list(self.kernel.device_caches.values())]
    self.plans = [other for other in self.plans if (<KernelPlan>other).basis in binders]
    plan.take(call, binder, self.plans)
    return plan


cdef inline int make_key(Dispatcher self, KernelPlan plan, Frame* frame, PyObject** bound, PyObject* attributes,
                         pipeline) except -1:
    """Return 1 if there can be none."""
    frame.spellings = <PyObject*>plan.spellings
    debug = <object>attribute(&self.memos.debug, <PyObject*>self.kernel, attributes, "debug")
    key_constant(frame, <PyObject*>debug, 0)
    key_constant(frame, <PyObject*>pipeline, 0)
    key_knobs(frame)
    try:
        return key_arguments(frame, bound, <const uint8_t*><char*>plan.modes, plan.keyed)
    except Exception as error:
        raise errors.blame(error, self.kernel.__name__, culprit(plan, frame, bound))


cdef object culprit(KernelPlan plan, Frame* frame, PyObject** bound):
    cdef Py_ssize_t i
    for i in range(plan.parameters):
        try:
            key_arguments(frame, bound + i, <const uint8_t*><char*>plan.modes + i, 1)
        except Exception:
            return plan.parameter_names[i]


cdef inline object look_up(Dispatcher self, KernelPlan plan, Variant variant, PyObject* attributes, int device):
    """The variant's kernel if Triton still has it, loaded as it was; else None."""
    cdef tuple caches = caches_of(self, attributes, device)
    if caches[4] is not plan.basis or not isinstance(caches[0], dict):
        return None
    cdef PyObject* compiled = item(&variant.kernel_memo, items(caches)[0], variant.triton_key)
    if compiled == NULL or (variant.is_ours and not has_own_run(compiled)):
        return None
    if attribute(&variant.run_memo, compiled, instance_dict(compiled), "_run") != <PyObject*>variant.launcher:
        return None
    return <object>compiled


cdef tuple miss(Dispatcher self, KernelPlan plan, Call* call, Frame* frame, PyObject** bound, PyObject* attributes,
                int device, pipeline):
    cdef bytes key = (<char*>frame.key.data)[:frame.key.size]
    cdef Variant variant = Variant.__new__(Variant)
    self.counters.misses += 1
    variant.triton_key, compiled = self.compile(
        device, as_tuple(call.values, call.positional), keywords_of(call), pipeline, False)
    if compiled is None:
        return None, None
    variant.launcher = self.load(compiled)
    variant.is_ours = isinstance(variant.launcher, Launcher) and has_own_run(<PyObject*>compiled)
    # Compiling runs hooks and other threads. If they changed what the key is made of, it names another kernel.
    frame.key.size = 0
    if not make_key(self, plan, frame, bound, attributes, pipeline) and key == (<char*>frame.key.data)[:frame.key.size]:
        kernels = caches_of(self, attributes, device)[0]
        if plan.table.size >= 2 * len(kernels):
            plan.table.refill([kept for kept in plan.table.entries() if (<Variant>kept).triton_key in kernels])
        plan.table.put(&frame.key, variant)
    return variant, compiled


cdef object warm_up(Dispatcher self, Call* call, PyObject* attributes, int device, pipeline):
    _, compiled = self.compile(device, as_tuple(call.values, call.positional), keywords_of(call), pipeline, True)
    if compiled is not None:
        check_globals(self, attributes)
    return compiled


cdef inline int check_globals(Dispatcher self, PyObject* attributes) except -1:
    used = <dict?><object>attribute(&self.memos.used, <PyObject*>self.kernel, attributes, "used_global_vals")
    return self.globals.check(<PyObject*>used) if used else 0


cdef object call_grid(KernelPlan plan, Frame* frame, function, PyObject*** bound, Py_ssize_t* count):
    """The callable's edits to the dict reach the kernel, as in Triton."""
    cdef dict arguments = PyDict_Copy(plan.blank)
    cdef PyObject** names = items(plan.parameter_names)
    cdef Py_ssize_t i
    for i in range(plan.parameters):
        PyDict_SetItem(arguments, names[i], bound[0][i])
    cdef uint64_t version = dict_version(<PyObject*>arguments)
    grid = function(arguments)
    if version != dict_version(<PyObject*>arguments) or version == 0:
        edited = tuple(arguments.values())
        bound[0], count[0] = items(<object>hold(frame, edited)), len(edited)
    return grid
