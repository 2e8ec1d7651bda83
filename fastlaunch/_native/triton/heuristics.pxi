# `Heuristics.run`. The users' functions run on every launch, and see what Triton shows them.

@cython.final
cdef class HeuristicsPlan(Plan):
    """Its values are those of the dict that Triton gives the first heuristic."""

    cdef tuple keys  # of that dict, then those that the heuristics add
    cdef CallbackDict recipe
    cdef tuple slots  # of each heuristic's result among the `keys`; -1 if no heuristic could read it
    cdef tuple inner_names  # the call's keywords, then those that the heuristics add
    cdef tuple places  # of each heuristic's result among those


@cython.final
cdef class HeuristicsLayer(WrapperLayer):
    cdef tuple names, functions  # None if only Triton can make sense of them
    cdef Memo values_memo
    cdef uint64_t version  # of the dict that they were taken from

    cdef int revalidate(self, PyObject* attributes) except -1:
        WrapperLayer.revalidate(self, attributes)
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
        functions = self.functions  # taken with the names, before any Python can run
        cdef HeuristicsPlan plan
        cdef Py_ssize_t given = call.positional + call.keywords
        cdef Call inner
        cdef Frame* frame = acquire_frame()
        try:
            if likely(found != NULL):
                plan = <HeuristicsPlan>found
            else:
                call = plan_heuristics(self, call, self.names, functions, frame)
                plan = <HeuristicsPlan>last_held(frame)
            inner = call[0]
            inner.values = <PyObject**>alloca((given + Py_SIZE(<PyObject*>functions) + 1) * sizeof(PyObject*))
            inner.names = tuple_items(<PyObject*>plan.inner_names)
            memcpy(inner.values, call.values, given * sizeof(PyObject*))
            apply_heuristics(self, plan, functions, &inner, frame)
            return run_inner(self, &inner)
        finally:
            release_frame(frame)


cdef int apply_heuristics(HeuristicsLayer self, HeuristicsPlan plan, tuple functions, Call* inner,
                          Frame* frame) except -1:
    """Add each result to the call, whose values have room for those and the grid."""
    cdef Py_ssize_t i, place, slot, size = plan.count, count = Py_SIZE(<PyObject*>functions)
    cdef PyObject** values = <PyObject**>alloca((plan.count + count) * sizeof(PyObject*))  # of `plan.keys`
    inner.values[inner.positional + inner.keywords] = callers_grid(inner.grid)
    bind(plan, inner, values)
    if unlikely(not has_codes(plan.recipe, functions)):
        choose_recipe(plan, functions)
    cdef CallbackDict recipe = plan.recipe
    cdef tuple slots = plan.slots
    cdef dict shown = recipe.fill(values)
    for i in range(count):
        result = PyObject_CallOneArg(tuple_items(<PyObject*>functions)[i], shown)
        place = small_int(tuple_items(<PyObject*>plan.places)[i])
        inner.values[inner.positional + place] = hold_object(frame, result)
        inner.keywords = max(inner.keywords, place + 1)
        slot = small_int(tuple_items(<PyObject*>slots)[i])
        if slot < 0 or i + 1 == count:
            continue
        # Triton gives each heuristic a new dict. One that was neither kept nor edited is as good as new.
        if recipe.only_read or (Py_REFCNT(<PyObject*>shown) == 1 and is_unedited(shown, plan.keys, values, size)):
            PyDict_SetItem(shown, inner.names[place], <PyObject*>result)
        else:
            shown = callback_arguments(tuple(self.kernel.arg_names), inner)
        values[slot], size = <PyObject*>result, max(size, slot + 1)
    return 0


cdef inline bint has_codes(CallbackDict recipe, tuple functions) noexcept:
    cdef Py_ssize_t i
    if recipe is None:
        return False
    for i in range(Py_SIZE(<PyObject*>functions)):
        if code_of(tuple_items(<PyObject*>functions)[i]) != tuple_items(<PyObject*>recipe.codes)[i]:
            return False
    return True


cdef int choose_recipe(HeuristicsPlan plan, tuple functions) except -1:
    codes = tuple([<object>code_of(<PyObject*>function) for function in functions])
    cdef CallbackDict recipe = CallbackDict(codes, plan.keys[:plan.count])
    slots = [plan.keys.index(name) if not recipe.only_read or name in recipe.named else -1 for name in plan.basis]
    plan.recipe, plan.slots = recipe, tuple(slots)
    return 0


cdef Call* plan_heuristics(HeuristicsLayer self, Call* call, tuple names, tuple functions, Frame* frame) except NULL:
    """Hold the plan in the frame, and return the call as the plan spells it."""
    cdef Call* reordered = call
    cdef HeuristicsPlan plan = find_similar_plan(self.plans, &reordered, names, frame)
    if plan is not None and has_codes(plan.recipe, functions) and plan.recipe.only_read:
        call = reordered  # no heuristic can see the order
    else:
        plan = find_equal_plan(self.plans, call, names)
    if plan is None:
        sources, given = callback_sources(self.known_parameters, call), names_of(call)
        plan = HeuristicsPlan(list(sources.values()))
        plan.keys = tuple({**sources, **dict.fromkeys(names)})
        plan.inner_names = given + tuple([name for name in names if name not in given])
        plan.places = tuple([plan.inner_names.index(name) for name in names])
        plan.add_to(call, names, self.plans)
    hold_object(frame, plan)
    return call
