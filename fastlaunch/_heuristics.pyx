# `Heuristics.run`. The users' functions run on every launch, and see what Triton shows them.

@cython.final
cdef class RulesPlan(Plan):
    """Its values are those of the dict that the first heuristic is shown."""

    cdef Blank blank
    cdef tuple inner_names  # the call's keywords, then those that the heuristics add
    cdef tuple places  # of each heuristic's result among those


@cython.final
cdef class Rules(Wrapper):
    cdef tuple names, functions  # None if only Triton can make sense of them
    cdef Memo values_memo
    cdef uint64_t version  # of the dict that they were taken from

    cdef int survey(self, PyObject* attributes) except -1:
        Wrapper.survey(self, attributes)
        values = or_none(item(&self.values_memo, attributes, "values"))
        if type(values) is not dict or len(values) > MAX_ARGUMENTS:
            self.names, self.version = None, 0
        elif dict_version(<PyObject*>values) != self.version or self.version == 0:
            watch(<PyObject*>values)
            self.version, names, self.functions = dict_version(<PyObject*>values), tuple(values), tuple(values.values())
            if names != self.names:
                self.names = names if "grid" not in names and "warmup" not in names else None
        return 0

    cdef object call(self, Call* call):
        if unlikely(self.names is None or not can_wrap(self, call)):
            return run_stock(self, call)
        cdef PyObject* found = find_plan(<PyObject*>self.plans, call, <PyObject*>self.names)
        functions = self.functions
        cdef RulesPlan plan = <RulesPlan>found if likely(found != NULL) else plan_rules(self, call, self.names)
        cdef Py_ssize_t given = call.positional + call.keywords
        cdef Call inner = call[0]
        inner.values = <PyObject**>alloca((given + Py_SIZE(<PyObject*>functions) + 1 + plan.count) * sizeof(PyObject*))
        inner.names = tuple_items(<PyObject*>plan.inner_names)
        memcpy(inner.values, call.values, given * sizeof(PyObject*))
        cdef Frame* frame = take_frame()
        try:
            apply_rules(self, plan, functions, &inner, frame)
            return run_inner(self, &inner)
        finally:
            give_back(frame)


cdef int apply_rules(Rules self, RulesPlan plan, tuple functions, Call* inner, Frame* frame) except -1:
    """Add each result to the call, whose values have room for those, the grid and the plan's own."""
    cdef Py_ssize_t i, place, given = inner.positional + inner.keywords, count = Py_SIZE(<PyObject*>functions)
    cdef PyObject** bound = inner.values + given + count + 1
    cdef uint64_t version
    inner.values[given] = inner.grid
    bind(plan, inner, bound)
    cdef dict shown = plan.blank.fill(bound)
    for i in range(count):
        version = dict_version(<PyObject*>shown)
        result = PyObject_CallOneArg(tuple_items(<PyObject*>functions)[i], shown)
        place = small_int(tuple_items(<PyObject*>plan.places)[i])
        inner.values[inner.positional + place] = keep(frame, result)
        inner.keywords = max(inner.keywords, place + 1)
        if i + 1 == count:
            break
        # Triton gives each heuristic a new dict. One that was neither kept nor edited is as good as new.
        if likely(is_untouched(shown, version) and Py_REFCNT(<PyObject*>shown) == 1):
            PyDict_SetItem(shown, inner.names[place], <PyObject*>result)
        else:
            shown = shown_arguments(self.kernel.arg_names, inner)
    return 0


cdef RulesPlan plan_rules(Rules self, Call* call, tuple names):
    cdef RulesPlan plan = find_equal_plan(self.plans, call, names)
    if plan is None:
        sources = shown_sources(self.known_parameters, call)
        plan = RulesPlan(list(sources.values()))
        plan.blank, given = Blank(tuple(sources)), names_of(call)
        plan.inner_names = given + tuple([name for name in names if name not in given])
        plan.places = tuple([plan.inner_names.index(name) for name in names])
        plan.serve(call, names, self.plans)
    return plan
