# The warm case of `Autotuner.run`. Tuning itself stays Triton's.

cdef object config_type, config_all_kwargs, tuning


cdef configure_autotuner(settings):
    global config_type, config_all_kwargs, tuning
    config_type, config_all_kwargs, tuning = settings.config_class, settings.config_all_kwargs, settings.tuning


@cython.final
cdef class ConfigKeywords:
    """A config, and the keywords that it adds to a call."""

    cdef uint64_t epoch
    cdef object config, pre_hook
    cdef tuple names, values
    cdef Memo kwargs_memo, method_memo
    cdef uint64_t config_version, kwargs_version  # when the keywords were taken


cdef inline int refresh_choice(ConfigKeywords choice) except -1:
    cdef bint is_stale = not is_current(choice.epoch) or type(choice.config) is not config_type
    return revalidate_choice(choice) if unlikely(is_stale) else 0


cdef int revalidate_choice(ConfigKeywords choice) except -1:
    cdef uint64_t validated_at = stamp(), config_version = 0, kwargs_version = 0
    cdef PyObject* config = <PyObject*>choice.config
    cdef PyObject* kwargs = item(&choice.kwargs_memo, instance_dict(config), "kwargs")
    if (type(choice.config) is config_type and kwargs != NULL and Py_TYPE(kwargs) == &PyDict_Type
            and attribute(&choice.method_memo, config, "all_kwargs") == <PyObject*>config_all_kwargs):
        watch(kwargs)
        config_version, kwargs_version = choice.kwargs_memo.version, dict_version(kwargs)
    else:
        validated_at = 0  # its keywords could come from anywhere
    if config_version == 0 or config_version != choice.config_version or kwargs_version != choice.kwargs_version:
        pre_hook, keywords = choice.config.pre_hook, {**choice.config.all_kwargs()}
        choice.pre_hook, choice.names, choice.values = pre_hook, tuple(keywords), tuple(keywords.values())
        choice.config_version, choice.kwargs_version = config_version, kwargs_version
    choice.epoch = validated_at
    return 0


@cython.final
cdef class TunedEntry(Entry):
    """Where a config is in the Autotuner's cache."""

    cdef uint64_t epoch
    cdef ConfigKeywords choice
    cdef tuple triton_key
    cdef Memo memo


@cython.final
cdef class AutotunerPlan(Plan):
    """Its values are those that make up the tuning key: `keyed` by value, then the rest by dtype."""

    cdef Py_ssize_t keyed
    cdef Table table


@cython.final
cdef class AutotunerLayer(WrapperLayer):
    cdef object configs, keys, cache  # None if not as Triton makes them
    cdef PyObject* best_config  # only compared
    cdef tuple known_keys
    cdef list choices
    cdef Memo configs_memo, keys_memo, cache_memo, best_memo
    cdef readonly object lock
    cdef readonly dict tuned_as

    def __cinit__(self):
        self.choices, self.lock, self.tuned_as = [], threading.RLock(), {}

    cdef int revalidate(self, PyObject* attributes) except -1:
        self.configs = sequence_or_none(item(&self.configs_memo, attributes, "configs"))
        self.keys = sequence_or_none(item(&self.keys_memo, attributes, "keys"))
        cache = or_none(item(&self.cache_memo, attributes, "cache"))
        self.cache = cache if type(cache) is dict else None
        self.best_config = item(&self.best_memo, attributes, "best_config")
        return WrapperLayer.revalidate(self, attributes)

    cdef object call(self, Call* call):
        cdef Frame* frame = acquire_frame()
        try:
            choice = choose(self, call, frame) if likely(can_wrap(self, call)) else None
            if unlikely(choice is None):
                return forward_run(self.kernel, tuning.cold_run(self, self.stock_run), <PyObject*>self.kernel, call)
            return run_choice(self, <ConfigKeywords>choice, call, frame)
        finally:
            frame.tuner = NULL
            release_frame(frame)


def tuning_lock(tuner):
    """Held while the Autotuner tunes."""
    return (<AutotunerLayer?>layer_of(tuner, AutotunerLayer)).lock


cdef inline ConfigKeywords choose(AutotunerLayer self, Call* call, Frame* frame):
    """What Triton would pick without tuning, or None."""
    cdef PyObject* configs = <PyObject*>self.configs
    if unlikely(configs == Py_None or Py_SIZE(configs) == 0):
        return None
    if Py_SIZE(configs) == 1:
        return choice_for(self, <object>items(configs)[0])
    if unlikely(self.keys is None or self.cache is None):
        return None
    if unlikely(not is_unchanged(self.known_keys, self.keys)):
        self.known_keys, self.plans = tuple(self.keys), []
    cdef PyObject* plan = find_plan(<PyObject*>self.plans, call, Py_None)
    if likely(plan != NULL):
        hold(frame, plan)
    else:
        call = plan_tuner(self, call, frame)
        plan = last_held(frame)
    if unlikely(plan == Py_None):
        return None
    cdef bint has_key = key_tuning(<AutotunerPlan>plan, call.values, frame)
    cdef PyObject* tuned = look_up(<PyObject*>(<AutotunerPlan>plan).table, &frame.key) if likely(has_key) else NULL
    if likely(tuned != NULL and is_current((<TunedEntry>tuned).epoch)):
        return (<TunedEntry>tuned).choice
    return revalidate_tuned(self, <AutotunerPlan>plan, or_none(tuned), call, &frame.key if has_key else NULL)


cdef Call* plan_tuner(AutotunerLayer self, Call* call, Frame* frame) except NULL:
    """Hold the plan in the frame, or None if there can be none. Return the call as the plan spells it."""
    cdef AutotunerPlan plan = find_similar_plan(self.plans, &call, None, frame)
    if plan is None and "grid" not in self.known_parameters and "warmup" not in self.known_parameters:
        sources = callback_sources(self.known_parameters, call)
        by_value, by_dtype = tuning.key_arguments(self.known_parameters, self.known_keys, sources)
        plan = AutotunerPlan(by_value + by_dtype)
        plan.keyed, plan.table = len(by_value), Table()
        plan.add_to(call, None, self.plans)
    hold_object(frame, plan)
    return call


cdef inline bint key_tuning(AutotunerPlan plan, PyObject** values, Frame* frame) except -1:
    """A key that is equal only where Triton's is. False if a value is not one that cannot change."""
    cdef Py_ssize_t i
    cdef PyObject* value
    cdef TypeInfo* info
    cdef bint is_tensor
    cdef int spelling
    cdef uint64_t dtypes = 1  # a byte for each tensor or Pointer, after a leading 1
    for i in range(plan.keyed):
        value = values[plan.sources[i]]
        if not (is_scalar(value) or is_frozen(<object>value)):
            return False
        key_constant(frame, value, 0)
    for i in range(plan.keyed, plan.count):
        value = values[plan.sources[i]]
        if Py_TYPE(value) == &PyLong_Type:
            continue
        info = type_info(value)
        is_tensor = info.reader == Reader.TORCH_READER
        if likely(is_tensor) or (info.kind == Kind.POINTER and (<Pointer>value).element):
            dtypes = dtypes << 8 | (TAG_ARRAY + (tensor_dtype(value) if is_tensor
                                                 else TORCH_DTYPES + (<Pointer>value).element))
            if dtypes >> 56:
                put_word(&frame.key, dtypes)
                dtypes = 1
        elif not is_scalar(value) and (dtype := getattr(<object>value, "dtype", MISSING)) is not MISSING:
            put_word(&frame.key, dtypes)
            dtypes = 1
            if spelling := dtype_spelling(dtype):
                open_typed(frame, spelling)
            else:
                key_text(frame, str(dtype))
    put_word(&frame.key, dtypes)
    return True


cdef ConfigKeywords revalidate_tuned(AutotunerLayer self, AutotunerPlan plan, TunedEntry tuned, Call* call, Words* key):
    """Ask the Autotuner's cache. With a `key`, remember where the config is."""
    cdef uint64_t validated_at = stamp()
    cdef Py_ssize_t i
    cdef bint is_new = tuned is None
    if is_new:
        values = [<object>call.values[plan.sources[i]] for i in range(plan.count)]
        tuned = TunedEntry.__new__(TunedEntry)
        tuned.triton_key = tuning.make_key(values[:plan.keyed], values[plan.keyed:])
    refresh_layer(self)
    cache = self.cache
    if cache is None:
        return None
    config = or_none(item(&tuned.memo, <PyObject*>cache, tuned.triton_key)) if key else cache.get(tuned.triton_key)
    if config is None:
        return None
    if tuned.choice is None or tuned.choice.config is not config:
        tuned.choice = choice_for(self, config)
    tuned.epoch = validated_at
    if is_new and key != NULL:
        if plan.table.size > 2 * len(cache):
            plan.table.refill([])
        plan.table.put(key, tuned)
    return tuned.choice


cdef ConfigKeywords choice_for(AutotunerLayer self, config):
    for known in self.choices:
        if (<ConfigKeywords>known).config is config:
            return <ConfigKeywords>known
    cdef ConfigKeywords choice = ConfigKeywords.__new__(ConfigKeywords)
    choice.config = config
    self.choices = [choice, *self.choices[:255]]
    return choice


cdef inline object run_choice(AutotunerLayer self, ConfigKeywords choice, Call* call, Frame* frame):
    # Where stamps can be current, a stale one means that a callback may have assigned `best_config`.
    if self.best_config != <PyObject*>choice.config or unlikely(not is_current(self.epoch) and stamp()):
        set_within_epoch(self.kernel, "best_config", choice.config)  # two keys may take turns on every launch
        self.best_config = <PyObject*>choice.config
    frame.tuner_args.size = 0
    put_bytes(&frame.tuner_args, call.values, call.positional * sizeof(PyObject*))
    frame.tuner, frame.tuner_thread = <PyObject*>self.kernel, PyThreadState_Get()
    refresh_choice(choice)
    if unlikely(choice.pre_hook is not None):
        call_pre_hook(self, choice, call)
        refresh_choice(choice)

    names, values = choice.names, choice.values
    cdef Py_ssize_t given = call.positional + call.keywords, added = Py_SIZE(<PyObject*>names)
    cdef Call inner = call[0]
    inner.values = <PyObject**>alloca((given + call.keywords + 2 * added) * sizeof(PyObject*))
    inner.names = inner.values + given + added
    inner.keywords += added
    inner.merged = True  # the layers below refuse a name that the caller gave too, as Python would
    join(inner.values, call.values, given, values)
    join(inner.names, call.names, call.keywords, names)
    return run_inner(self, &inner)


cdef int call_pre_hook(AutotunerLayer self, ConfigKeywords choice, Call* call) except -1:
    shown, names, values = callback_arguments(self.known_parameters, call), choice.names, choice.values
    put_items(shown, tuple_items(<PyObject*>names), tuple_items(<PyObject*>values), len(names))
    choice.pre_hook(shown)
    return 0


cdef inline void join(PyObject** out, PyObject** first, Py_ssize_t count, tuple second) noexcept:
    if count:
        memcpy(out, first, count * sizeof(PyObject*))
    memcpy(out + count, tuple_items(<PyObject*>second), Py_SIZE(<PyObject*>second) * sizeof(PyObject*))


@cython.final
cdef class Nargs:
    """`Autotuner.nargs`. During a warm launch it is built only if a callback reads it, and for that thread only."""

    def __get__(self, tuner, owner):
        if tuner is None:
            return self
        cdef Frame* frame = frame_of_tuner(<PyObject*>tuner)
        if frame != NULL:
            return dict(zip(tuner.arg_names, as_tuple(<PyObject**>frame.tuner_args.data, frame.tuner_args.size)))
        return vars(tuner).get("nargs")

    def __set__(self, tuner, value):
        vars(tuner)["nargs"] = value
