# The warm case of `Autotuner.run`. Tuning itself stays Triton's.

cdef object config_type, config_all_kwargs, tune


def configure_autotuner(config_class, all_kwargs, tune_cold):
    global config_type, config_all_kwargs, tune
    config_type, config_all_kwargs, tune = config_class, all_kwargs, tune_cold


@cython.final
cdef class Choice:
    """A config, and the keywords that it adds to a call."""

    cdef uint64_t epoch
    cdef object config, pre_hook
    cdef tuple names, values
    cdef Memo kwargs_memo, method_memo
    cdef uint64_t config_version, kwargs_version  # when the keywords were taken


cdef inline int refresh_choice(Choice choice) except -1:
    return survey_choice(choice) if unlikely(choice.epoch != epoch) else 0


cdef int survey_choice(Choice choice) except -1:
    cdef uint64_t surveyed = stamp(), config_version = 0, kwargs_version = 0
    cdef PyObject* config = <PyObject*>choice.config
    cdef PyObject* kwargs = item(&choice.kwargs_memo, instance_dict(config), "kwargs")
    if (type(choice.config) is config_type and kwargs != NULL and Py_TYPE(kwargs) == &PyDict_Type
            and attribute(&choice.method_memo, config, "all_kwargs") == <PyObject*>config_all_kwargs):
        watch(kwargs)
        config_version, kwargs_version = choice.kwargs_memo.version, dict_version(kwargs)
    else:
        surveyed = 0  # its keywords could come from anywhere
    if config_version == 0 or config_version != choice.config_version or kwargs_version != choice.kwargs_version:
        pre_hook, keywords = choice.config.pre_hook, {**choice.config.all_kwargs()}
        choice.pre_hook, choice.names, choice.values = pre_hook, tuple(keywords), tuple(keywords.values())
        choice.config_version, choice.kwargs_version = config_version, kwargs_version
    choice.epoch = surveyed
    return 0


@cython.final
cdef class Tuned(Entry):
    """The way to an entry of the Autotuner's cache."""

    cdef uint64_t epoch
    cdef Choice choice
    cdef tuple triton_key
    cdef Memo memo


@cython.final
cdef class TunerPlan(Plan):
    """Its values are those that make up the tuning key: `keyed` by value, then the rest by dtype."""

    cdef Py_ssize_t keyed
    cdef Table table


@cython.final
cdef class Tuner(Wrapper):
    cdef object configs, keys, cache  # None if not as Triton makes them
    cdef PyObject* best_config  # only compared
    cdef tuple known_keys
    cdef list choices
    cdef Memo configs_memo, keys_memo, cache_memo, best_memo
    cdef readonly object lock
    cdef readonly dict tuned_as

    def __cinit__(self):
        self.choices, self.lock, self.tuned_as = [], threading.RLock(), {}

    cdef int survey(self, PyObject* attributes) except -1:
        self.configs = sequence_or_none(item(&self.configs_memo, attributes, "configs"))
        self.keys = sequence_or_none(item(&self.keys_memo, attributes, "keys"))
        cache = or_none(item(&self.cache_memo, attributes, "cache"))
        self.cache = cache if type(cache) is dict else None
        self.best_config = item(&self.best_memo, attributes, "best_config")
        return Wrapper.survey(self, attributes)

    cdef object call(self, Call* call):
        cdef Frame* frame = take_frame()
        try:
            choice = choose(self, call, frame) if likely(can_wrap(self, call)) else None
            if unlikely(choice is None):
                return forward(tune(self, stock_runs[Tuner]), <PyObject*>self.kernel, call)
            return run_choice(self, <Choice>choice, call, frame)
        finally:
            frame.tuner = NULL
            give_back(frame)


cdef inline Choice choose(Tuner self, Call* call, Frame* frame):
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
    plan = hold(frame, plan) if likely(plan != NULL) else keep(frame, plan_tuner(self, call))
    if unlikely(plan == Py_None):
        return None
    cdef bint has_key = key_tuning(<TunerPlan>plan, call.values, frame)
    cdef PyObject* tuned = look_up(<PyObject*>(<TunerPlan>plan).table, &frame.key) if likely(has_key) else NULL
    if likely(tuned != NULL and (<Tuned>tuned).epoch == epoch):
        return (<Tuned>tuned).choice
    return survey_tuned(self, <TunerPlan>plan, or_none(tuned), call, &frame.key if has_key else NULL)


cdef TunerPlan plan_tuner(Tuner self, Call* call):
    cdef TunerPlan plan = find_equal_plan(self.plans, call, None)
    if plan is None and "grid" not in self.known_parameters and "warmup" not in self.known_parameters:
        shown = shown_sources(self.known_parameters, call)
        named = {name: source for name, source in shown.items() if name in self.known_parameters}
        keyed = [named[name] for name in self.known_keys if name in named]
        plan = TunerPlan(keyed + list(named.values()))
        plan.keyed, plan.table = len(keyed), Table()
        plan.serve(call, None, self.plans)
    return plan


cdef inline bint key_tuning(TunerPlan plan, PyObject** values, Frame* frame) except -1:
    """A key that is equal only where Triton's is. False if a value is not one that cannot change."""
    cdef Py_ssize_t i
    cdef PyObject* value
    cdef uint64_t dtypes = 1  # a byte for each tensor, after a leading 1
    for i in range(plan.keyed):
        value = values[plan.sources[i]]
        if not (is_scalar(value) or is_frozen(<object>value)):
            return False
        key_constant(frame, value, 0)
    for i in range(plan.keyed, plan.count):
        value = values[plan.sources[i]]
        if Py_TYPE(value) == &PyLong_Type:
            continue
        if likely(type_info(value).kind == Kind.TENSOR):
            dtypes = dtypes << 8 | (TAG_ARRAY + tensor_dtype(value))
            if dtypes >> 56:
                put_word(&frame.key, dtypes)
                dtypes = 1
        elif not is_scalar(value) and (name := dtype_name(<object>value)) is not None:
            put_word(&frame.key, dtypes)
            dtypes = 1
            key_text(frame, name)
    put_word(&frame.key, dtypes)
    return True


cdef str dtype_name(value):
    """What Triton puts in its key for an argument, or None."""
    if type_info(<PyObject*>value).kind == Kind.TENSOR and (name := torch_dtype_names[tensor_dtype(<PyObject*>value)]):
        return name
    found = getattr(value, "dtype", MISSING)
    return str(found) if found is not MISSING else None


cdef Choice survey_tuned(Tuner self, TunerPlan plan, Tuned tuned, Call* call, Words* key):
    """Ask the Autotuner's cache. With a `key`, remember the way."""
    cdef uint64_t surveyed = stamp()
    cdef Py_ssize_t i
    cdef bint is_new = tuned is None
    if is_new:
        values = [<object>call.values[plan.sources[i]] for i in range(plan.count)]
        dtypes = [name for value in values[plan.keyed:] if (name := dtype_name(value)) is not None]
        tuned = Tuned.__new__(Tuned)
        tuned.triton_key = (*values[:plan.keyed], *dtypes)
    refresh_layer(self)
    cache = self.cache
    if cache is None:
        return None
    config = or_none(item(&tuned.memo, <PyObject*>cache, tuned.triton_key)) if key else cache.get(tuned.triton_key)
    if config is None:
        return None
    if tuned.choice is None or tuned.choice.config is not config:
        tuned.choice = choice_for(self, config)
    tuned.epoch = surveyed
    if is_new and key != NULL:
        if plan.table.size > 2 * len(cache):
            plan.table.refill([])
        plan.table.put(key, tuned)
    return tuned.choice


cdef Choice choice_for(Tuner self, config):
    for known in self.choices:
        if (<Choice>known).config is config:
            return <Choice>known
    cdef Choice choice = Choice.__new__(Choice)
    choice.config = config
    self.choices = [choice, *self.choices[:255]]
    return choice


cdef inline object run_choice(Tuner self, Choice choice, Call* call, Frame* frame):
    if self.best_config != <PyObject*>choice.config or unlikely(self.epoch != epoch and dict_watcher >= 0):
        set_best_config(self, choice.config)
    frame.key.size = 0
    put_bytes(&frame.key, call.values, call.positional * sizeof(PyObject*))
    frame.tuner, frame.thread = <PyObject*>self.kernel, PyThreadState_Get()
    refresh_choice(choice)
    if unlikely(choice.pre_hook is not None):
        choice.pre_hook({**shown_arguments(self.known_parameters, call), **dict(zip(choice.names, choice.values))})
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


cdef inline void join(PyObject** out, PyObject** first, Py_ssize_t count, tuple second) noexcept:
    if count:
        memcpy(out, first, count * sizeof(PyObject*))
    memcpy(out + count, tuple_items(<PyObject*>second), Py_SIZE(<PyObject*>second) * sizeof(PyObject*))


cdef int set_best_config(Tuner self, config) except -1:
    """Keys that take turns must not cost every kernel a survey."""
    global unwatched_key
    name = "best_config"
    unwatched_key = <PyObject*>name
    try:
        setattr(self.kernel, name, config)
    finally:
        unwatched_key = NULL
    self.best_config = <PyObject*>config
    return 0


@cython.final
cdef class Nargs:
    """`Autotuner.nargs`. During a warm launch it is built only if a callback reads it, and for that thread only."""

    def __get__(self, tuner, owner):
        cdef Frame* frame = all_frames
        if tuner is None:
            return self
        while frame != NULL:
            if frame.tuner == <PyObject*>tuner and frame.thread == PyThreadState_Get():
                return dict(zip(tuner.arg_names, as_tuple(<PyObject**>frame.key.data, frame.key.size)))
            frame = frame.next
        return vars(tuner).get("nargs")

    def __set__(self, tuner, value):
        vars(tuner)["nargs"] = value
