# Triton's process-wide state, which users may change between any two launches: the driver, knobs and hooks.

cdef struct Process:
    uint64_t epoch
    char** environment_end  # if a knob is read from the environment: where its next variable would go
    char** environment
    bint has_driver  # the active one is ours, or has been adopted
    bint has_foreign_driver
    bint has_own_getters
    bint has_stages_hook
    uint32_t settings  # stands for the knobs that Triton puts in its key


cdef struct Hooks:
    uint64_t epoch
    Py_ssize_t* enter_calls  # point to zero if calling the hook would do nothing
    Py_ssize_t* exit_calls
    PyObject* enter
    PyObject* exit


cdef struct KnobMemos:
    Memo config, active, get_device, get_stream
    Memo runtime, compilation, debug, mode, casts, stages, environment
    Memo enter, exit, enter_calls, exit_calls


cdef Process process
cdef Hooks hooks
cdef KnobMemos knob_memos
cdef dict jit_globals, knobs
cdef object environment_data
cdef object driver_type = None, hook_chain
cdef object own_driver_type, offered_type = None, start_offered  # see `offer_driver`
cdef bint calls_stages_hook, has_casts_knob
cdef object own_get_device = get_device, own_get_stream = get_stream
cdef dict setting_tokens = {}, driver_reasons = {}
cdef object last_debug = object(), last_mode = None, last_casts = None


cdef configure_knobs(settings):
    global jit_globals, knobs, driver_type, hook_chain, calls_stages_hook, has_casts_knob, environment_data
    global own_driver_type
    jit_globals, knobs, hook_chain = vars(settings.jit_module), vars(settings.knobs), settings.knobs.HookChain
    driver_type = own_driver_type = settings.driver_class
    environment_data = settings.environment
    calls_stages_hook, has_casts_knob = settings.calls_stages_hook, settings.has_casts_knob


cdef inline const Process* process_state() noexcept:
    """As of the last `refresh_process`."""
    return &process


cdef inline PyObject* active_driver() noexcept:
    return attribute(&knob_memos.active, item(&knob_memos.config, <PyObject*>jit_globals, "driver"), "_active")


def offer_driver(kind, start):
    """Have one of Triton's own driver classes count as ours once it is active. None takes the offer back.

    `start()` is then called first, and returns None or why the driver must be left alone.
    """
    global driver_type, offered_type, start_offered
    driver_type, offered_type, start_offered = own_driver_type, kind, start
    driver_reasons.clear()
    end_epoch()


cdef int adopt_driver() except -1:
    """The active driver is of the offered class."""
    global driver_type, offered_type
    kind, reason = offered_type, start_offered()
    if offered_type is kind:  # another thread may have been first, or have taken the offer back
        offered_type = None
        if reason is None:
            driver_type = kind
        else:
            driver_reasons[kind] = reason
        end_epoch()
    return 0


cpdef why_foreign():
    """None if the active driver is ours."""
    kind = type(<object>active_driver())
    if kind is offered_type:
        adopt_driver()
    if kind is driver_type:
        return None
    if kind not in driver_reasons:
        driver_reasons[kind] = f"another driver is active ({kind.__name__})"
    return driver_reasons[kind]


cdef inline PyObject* runtime_knobs() noexcept:
    return item(&knob_memos.runtime, <PyObject*>knobs, "runtime")


cdef inline PyObject* stages_hook() noexcept:
    if not calls_stages_hook:
        return Py_None
    return attribute(&knob_memos.stages, runtime_knobs(), "add_stages_inspection_hook")


cdef inline void refresh_stages_hook() noexcept:
    process.has_stages_hook = stages_hook() != Py_None


cdef inline int refresh_process() except -1:
    if unlikely(not is_current(process.epoch) or (process.environment_end != NULL and environment_has_grown())):
        revalidate_process()
    return 0


cdef inline bint has_foreign_driver() noexcept:
    """Needs no refresh, so that a launch that is left to another driver pays for none."""
    if likely(is_current(process.epoch)):
        return process.has_foreign_driver
    cdef PyObject* driver = active_driver()
    return (driver != Py_None and <PyObject*>Py_TYPE(driver) != <PyObject*>driver_type
            and <PyObject*>Py_TYPE(driver) != <PyObject*>offered_type)


cdef inline bint environment_has_grown() noexcept:
    """`os.environ` is watched. This is for `os.putenv` and for C code."""
    return environ != process.environment or process.environment_end[0] != NULL


cdef uint32_t token_for(settings) except? 0:
    """The same number for values that are the same as constants."""
    cdef Frame* frame = acquire_frame()
    try:
        frame.spellings = NULL
        key_constant(frame, <PyObject*>settings, 0)
        return setting_tokens.setdefault(as_bytes(&frame.key), len(setting_tokens))
    finally:
        release_frame(frame)


cdef int revalidate_process() except -1:
    global last_debug, last_mode, last_casts
    cdef uint64_t validated_at = stamp()
    cdef PyObject* compilation = item(&knob_memos.compilation, <PyObject*>knobs, "compilation")
    debug = <object>attribute(&knob_memos.debug, runtime_knobs(), "debug")
    mode = <object>attribute(&knob_memos.mode, compilation, "instrumentation_mode")
    casts = casts_setting(compilation, &validated_at) if has_casts_knob and compilation != NULL else None
    if debug is not last_debug or mode is not last_mode or casts is not last_casts:
        process.settings = token_for((debug, mode, casts))
        last_debug, last_mode, last_casts = debug, mode, casts

    cdef PyObject* driver = active_driver()
    process.has_driver = <PyObject*>Py_TYPE(driver) == <PyObject*>driver_type
    if unlikely(not process.has_driver) and <PyObject*>Py_TYPE(driver) == <PyObject*>offered_type:
        adopt_driver()
        return revalidate_process()
    process.has_foreign_driver = not process.has_driver and driver != Py_None
    process.has_own_getters = not process.has_driver or (
        attribute(&knob_memos.get_device, driver, "get_current_device") == <PyObject*>own_get_device
        and attribute(&knob_memos.get_stream, driver, "get_current_stream") == <PyObject*>own_get_stream)
    refresh_stages_hook()
    process.epoch = validated_at
    return 0


cdef object casts_setting(PyObject* compilation, uint64_t* validated_at):
    """Unless it has been assigned, Triton reads this knob from the environment on every launch."""
    cdef PyObject* assigned = item(&knob_memos.casts, instance_dict(compilation), "fpsan_homomorphic_casts")
    cdef const char* text = getenv("TRITON_FPSAN_HOMOMORPHIC_CASTS") if assigned == NULL else NULL
    process.environment_end = NULL
    if assigned != NULL:
        return <object>assigned
    if text != NULL or environ == NULL or environment_data is None:
        validated_at[0] = 0  # a change would not be noticed, so read it on every launch
        return (<bytes>text,) if text != NULL else None
    if validated_at[0]:
        watch(<PyObject*>environment_data)
        process.environment = process.environment_end = environ
        while process.environment_end[0] != NULL:
            process.environment_end += 1


cdef inline int read_device_and_stream(int* device, void** stream) except -1:
    """The current device and stream, as the driver's getters give them. The process has just been refreshed."""
    if unlikely(not process.has_own_getters):
        return ask_getters(<object>active_driver(), device, stream)
    device[0] = current_device()
    return current_stream(device[0], stream)


cdef int ask_getters(driver, int* device, void** stream) except -1:
    device[0] = driver.get_current_device()
    stream[0] = <void*><size_t>read_unsigned(driver.get_current_stream(device[0]))
    return ensure_context(device[0])


cdef object call_stages_hook():
    """What the hook adds to Triton's key, or None."""
    hook = <object>stages_hook()
    if hook is None:
        return None
    _, pipeline = hook()
    return f"{pipeline}"


cdef Py_ssize_t* calls_of(Memo* memo, PyObject* hook) noexcept:
    cdef PyObject* calls = attribute(memo, hook, "calls") if <PyObject*>Py_TYPE(hook) == <PyObject*>hook_chain else NULL
    if calls != NULL and calls != Py_None:
        return length_of(calls)
    return length_of(Py_None if hook == Py_None else Py_True)


cdef void revalidate_hooks() noexcept:
    hooks.epoch = stamp()
    hooks.enter = attribute(&knob_memos.enter, runtime_knobs(), "launch_enter_hook")
    hooks.exit = attribute(&knob_memos.exit, runtime_knobs(), "launch_exit_hook")
    hooks.enter_calls = calls_of(&knob_memos.enter_calls, hooks.enter)
    hooks.exit_calls = calls_of(&knob_memos.exit_calls, hooks.exit)


cdef inline bint has_launch_hooks() noexcept:
    """Whether calling either hook would do anything."""
    if unlikely(not is_current(hooks.epoch)):
        revalidate_hooks()
    return unlikely(hooks.enter_calls[0] | hooks.exit_calls[0] != 0)


cdef int hold_hooks(Request* request) except -1:
    """Directly after `has_launch_hooks`."""
    request.enter_hook = hold(request.frame, hooks.enter) if hooks.enter != Py_None else NULL
    request.exit_hook = hold(request.frame, hooks.exit) if hooks.exit != Py_None else NULL
    return 0


cdef inline PyObject* unless_idle(PyObject* hook) noexcept:
    """NULL if calling the hook is known to do nothing."""
    if hook == Py_None or (not has_launch_hooks() and (hook == hooks.enter or hook == hooks.exit)):
        return NULL
    return hook
