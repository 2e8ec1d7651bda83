"""`Heuristics.run` and the warm case of `Autotuner.run`, stacked in any order. Tuning itself stays Triton's."""

import threading

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject_Hash
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy

from fastlaunch._bind cimport MAX_ARGUMENTS, Shape, find_shape, same_items
from fastlaunch._call cimport as_tuple, forward
from fastlaunch._cpython cimport (Memo, Py_EnterRecursiveCall, Py_False, Py_LeaveRecursiveCall, Py_None, Py_REFCNT,
                                  Py_SIZE, Py_True, Py_TYPE, PyDict_GetItem, PyDict_Next, PyDict_SetItem, PyFloat_Type,
                                  PyLong_Type, PyThreadState_Get, PyTuple_Type, PyUnicode_Type, _PyType_Lookup, alloca,
                                  dict_version, incref, instance_dict, item, items)
from fastlaunch._dispatch cimport Dispatcher, dispatcher_of
from fastlaunch._frame cimport Frame, all_frames, give_back, hold, take_frame
from fastlaunch._read cimport Kind, tensor_dtype, tensor_element, torch_dtype_names, type_info

cdef extern from "Python.h":
    dict _PyDict_NewPresized(Py_ssize_t size)

cdef object jit_run, autotuner_run, heuristics_run  # Triton's function objects, by which a layer is recognised
cdef object stock_jit_run, stock_autotuner_run, stock_heuristics_run  # and copies that run their Python bodies
cdef object config_type, all_kwargs, tune
cdef tuple CONFIG_FIELDS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override")


def configure(functions, bodies, config_class, config_all_kwargs, tune_cold):
    global jit_run, autotuner_run, heuristics_run, stock_jit_run, stock_autotuner_run, stock_heuristics_run
    global config_type, all_kwargs, tune
    jit_run, autotuner_run, heuristics_run = functions
    stock_jit_run, stock_autotuner_run, stock_heuristics_run = bodies
    config_type, all_kwargs, tune = config_class, config_all_kwargs, tune_cold


cdef object run(kernel, Call* call):
    """`kernel.run(...)`, which stays in Cython unless someone has replaced or overridden that method."""
    cdef PyObject* method = _PyType_Lookup(Py_TYPE(<PyObject*>kernel), "run")
    cdef PyObject* attributes
    cdef Dispatcher dispatcher
    if method == <PyObject*>jit_run:
        attributes = instance_dict(<PyObject*>kernel)
        if attributes != NULL:
            dispatcher = dispatcher_of(kernel, attributes)
            if item(&dispatcher.memos.run, attributes, "run") == NULL:
                return dispatcher.dispatch(call, attributes)
    elif method == <PyObject*>autotuner_run or method == <PyObject*>heuristics_run:
        attributes = instance_dict(<PyObject*>kernel)
        if attributes != NULL and PyDict_GetItem(attributes, "run") == NULL:
            return run_autotuner(kernel, call) if method == <PyObject*>autotuner_run else run_heuristics(kernel, call)
    elif isinstance(kernel, Dispatcher):  # the innermost layer of a prepared kernel
        dispatcher = <Dispatcher>kernel
        return dispatcher.dispatch(call, instance_dict(<PyObject*>dispatcher.kernel))
    return forward(kernel.run, NULL, call)


cdef object run_jit(kernel, Call* call):
    cdef PyObject* attributes = instance_dict(<PyObject*>kernel)
    if attributes == NULL:
        return forward(stock_jit_run, <PyObject*>kernel, call)
    return dispatcher_of(kernel, attributes).dispatch(call, attributes)


cdef inline object run_inner(wrapper, Call* call):
    Py_EnterRecursiveCall(" in a kernel's wrappers")
    try:
        return run(wrapper.fn, call)
    finally:
        Py_LeaveRecursiveCall()


cdef inline size_t space_for(Call* call, Py_ssize_t more) noexcept:
    return (call.positional + 2 * (call.keywords + more)) * sizeof(PyObject*)


cdef inline void widen(Call* wider, Call* call, Py_ssize_t more, void* space) noexcept:
    """Copy a call, with room for `more` keywords."""
    cdef Py_ssize_t count = call.positional + call.keywords
    wider[0] = call[0]
    wider.values = <PyObject**>space
    wider.names = wider.values + count + more
    memcpy(wider.values, call.values, count * sizeof(PyObject*))
    if call.keywords:
        memcpy(wider.names, call.names, call.keywords * sizeof(PyObject*))


cdef inline int set_keyword(Frame* frame, Call* call, name, value, Py_ssize_t start) except -1:
    """Replace the keyword if it is among those from `start` on; else add it."""
    cdef Py_ssize_t i = start
    while i < call.keywords and not same_name(<object>call.names[i], name):
        i += 1
    if i == call.keywords:
        call.names[i] = hold(frame, name)
        call.keywords += 1
    call.values[call.positional + i] = hold(frame, value)
    return 0


cdef inline bint same_name(first, second) except -1:
    return first is second or (PyObject_Hash(first) == PyObject_Hash(second) and first == second)


cdef dict named_arguments(parameters, Call* call):
    """What Triton shows a heuristic or a pre-hook: the positional arguments by name, then the keywords."""
    if not isinstance(parameters, (list, tuple)):
        parameters = list(parameters)
    cdef dict named = _PyDict_NewPresized(call.positional + call.keywords + 8)
    cdef Py_ssize_t i = 0
    while i < min(call.positional, Py_SIZE(<PyObject*>parameters)):
        PyDict_SetItem(named, items(parameters)[i], call.values[i])
        i += 1
    if call.grid != NULL:
        named["grid"] = <object>call.grid
        named["warmup"] = False
    for i in range(call.keywords):
        PyDict_SetItem(named, call.names[i], call.values[call.positional + i])
    return named


cdef inline bint names_the_grid(Call* call, dict keywords) except -1:
    return call.grid != NULL and ("grid" in keywords or "warmup" in keywords)


cdef object run_heuristics(kernel, Call* call):
    heuristics = kernel.values
    if (type(heuristics) is not dict or names_the_grid(call, heuristics)
            or call.positional + call.keywords + len(<dict>heuristics) > MAX_ARGUMENTS):
        return forward(stock_heuristics_run, <PyObject*>kernel, call)
    cdef Call wider
    cdef dict named = None
    cdef Py_ssize_t size, room = len(<dict>heuristics)
    cdef uint64_t version
    widen(&wider, call, room, alloca(space_for(call, room)))
    cdef Frame* frame = take_frame()
    try:
        for name, heuristic in (<dict>heuristics).items():
            room -= 1
            if room < 0:
                raise RuntimeError("dictionary keys changed during iteration")
            if named is None:
                named = named_arguments(kernel.arg_names, &wider)
            size, version = len(named), dict_version(<PyObject*>named)
            value = heuristic(named)
            # Triton gives each heuristic a new dict. One that was neither kept nor edited is as good as new.
            if version != 0 and version == dict_version(<PyObject*>named) and Py_REFCNT(<PyObject*>named) == 1:
                named[name] = value
                set_keyword(frame, &wider, name, value, wider.keywords if len(named) > size else 0)
            else:
                named = None
                set_keyword(frame, &wider, name, value, 0)
        named = None
        return run_inner(kernel, &wider)
    finally:
        give_back(frame)


@cython.final
cdef class TunerPlan(Shape):
    """Which of a call's values make up the tuning key."""

    cdef tuple parameters, keys  # as they were when the plan was made
    cdef tuple keyed, named  # indices; `named` is None if only Triton can make sense of the call


@cython.final
cdef class Tuner:
    """What is kept for one Autotuner, in its instance dict."""

    cdef list plans
    cdef readonly object lock
    cdef readonly dict tuned_as
    cdef Memo configs, keys, parameters, cache, nargs

    def __cinit__(self):
        self.plans, self.lock, self.tuned_as = [], threading.RLock(), {}

    def __reduce__(self):
        return type(None), ()


cdef Tuner state_of(PyObject* attributes):
    cdef PyObject* found = PyDict_GetItem(attributes, "_fastlaunch")
    if found != NULL and type(<object>found) is Tuner:
        return <Tuner>found
    state = (<dict>attributes)["_fastlaunch"] = Tuner()
    return state


cdef inline bint is_sequence(PyObject* value) noexcept:
    return value != NULL and (type(<object>value) is list or type(<object>value) is tuple)


cdef inline bint unchanged(tuple snapshot, PyObject* sequence) noexcept:
    return same_items(snapshot, items(<object>sequence), Py_SIZE(sequence))


cdef TunerPlan plan_for(Tuner state, Call* call, parameters, keys):
    cdef PyObject* found = find_shape(state.plans, call, Py_None)
    cdef TunerPlan plan
    if found != NULL:
        plan = <TunerPlan>found
        if unchanged(plan.keys, <PyObject*>keys) and unchanged(plan.parameters, <PyObject*>parameters):
            return plan
        state.plans = []
    plan = TunerPlan()
    plan.parameters, plan.keys = tuple(parameters), tuple(keys)
    index = dict(zip(parameters, range(call.positional)))
    for at, name in enumerate(as_tuple(call.names, call.keywords), call.positional):
        if name in plan.parameters:
            index[name] = at
    plan.keyed = tuple([index[name] for name in keys if name in index])
    if "grid" not in plan.parameters and "warmup" not in plan.parameters:
        plan.named = tuple(index.values())
    plan.take(call, None, state.plans)
    return plan


cdef inline object dtype_name(PyObject* value):
    """`str(value.dtype)`, or None if it has none."""
    cdef void* cls = Py_TYPE(value)
    if (cls == &PyLong_Type or cls == &PyFloat_Type or value == Py_None or value == Py_True or value == Py_False
            or cls == &PyUnicode_Type or cls == &PyTuple_Type):
        return None
    cdef int32_t dtype
    if type_info(value).kind == Kind.TENSOR:
        dtype = tensor_dtype(value)
        if torch_dtype_names[dtype] is not None or tensor_element(value) and torch_dtype_names[dtype] is not None:
            return torch_dtype_names[dtype]
    found = getattr(<object>value, "dtype", CONFIG_FIELDS)
    return str(found) if found is not CONFIG_FIELDS else None


cdef tuple tuning_key(TunerPlan plan, Call* call, Frame* frame):
    cdef Py_ssize_t i, start = frame.held.size, count = len(plan.keyed)
    for index in plan.named:
        name = dtype_name(call.values[<Py_ssize_t>index])
        if name is not None:
            hold(frame, name)
    cdef PyObject** names = <PyObject**>(frame.held.data + start)
    cdef tuple key = PyTuple_New(count + (frame.held.size - start) // sizeof(PyObject*))
    for i in range(len(key)):
        items(key)[i] = call.values[<Py_ssize_t>plan.keyed[i]] if i < count else names[i - count]
        incref(items(key)[i])
    return key


cdef object tuned_config(Tuner state, PyObject* attributes, Call* call, Frame* frame):
    """The config that Triton would pick without tuning, or None."""
    cdef PyObject* configs = item(&state.configs, attributes, "configs")
    if not is_sequence(configs) or Py_SIZE(configs) == 0:
        return None
    if Py_SIZE(configs) == 1:
        return <object>items(<object>configs)[0]
    cdef PyObject* parameters = item(&state.parameters, attributes, "arg_names")
    cdef PyObject* keys = item(&state.keys, attributes, "keys")
    if not is_sequence(parameters) or not is_sequence(keys):
        return None
    cdef TunerPlan plan = plan_for(state, call, <object>hold(frame, <object>parameters), <object>hold(frame, <object>keys))
    if plan.named is None:
        return None
    key = tuning_key(plan, call, frame)
    cdef PyObject* cache = item(&state.cache, attributes, "cache")
    if cache == NULL or type(<object>cache) is not dict:
        return None
    cdef PyObject* config = PyDict_GetItemWithError(<object>hold(frame, <object>cache), key)
    return <object>config if config != NULL else None


cdef object run_autotuner(tuner, Call* call):
    cdef PyObject* attributes = instance_dict(<PyObject*>tuner)
    if attributes == NULL or call.positional + call.keywords > MAX_ARGUMENTS:
        return forward(stock_autotuner_run, <PyObject*>tuner, call)
    cdef Tuner state = state_of(attributes)
    cdef Frame* frame = take_frame()
    cdef Py_ssize_t i
    try:
        for i in range(call.positional):
            hold(frame, <object>call.values[i])
        config = tuned_config(state, attributes, call, frame)
        if config is None:
            return forward(tune(state, stock_autotuner_run), <PyObject*>tuner, call)
        tuner.best_config = config
        frame.tuner, frame.thread, frame.positional = <PyObject*>tuner, PyThreadState_Get(), call.positional
        pre_hook = config.pre_hook
        if pre_hook is not None:
            named = named_arguments(tuner.arg_names, call)
            named.update(config.all_kwargs())
            pre_hook(named)
            named = None
        return run_with_config(tuner, config, call, frame)
    finally:
        give_back(frame)


cdef object run_with_config(tuner, config, Call* call, Frame* frame):
    cdef bint plain = (type(config) is config_type and "all_kwargs" not in <dict>config.__dict__
                       and _PyType_Lookup(Py_TYPE(<PyObject*>config), "all_kwargs") == <PyObject*>all_kwargs)
    chosen = config.kwargs if plain else config.all_kwargs()
    if type(chosen) is not dict:
        chosen = dict(chosen)
    cdef Py_ssize_t position = 0, room = len(<dict>chosen) + len(CONFIG_FIELDS)
    cdef PyObject* name
    cdef PyObject* value
    cdef Call wider
    widen(&wider, call, room, alloca(space_for(call, room)))
    while PyDict_Next(<PyObject*>chosen, &position, &name, &value):
        set_keyword(frame, &wider, <object>name, <object>value, wider.keywords)
    if plain:
        for field in CONFIG_FIELDS:
            setting = getattr(config, field)
            if setting is not None:
                set_keyword(frame, &wider, field, setting, call.keywords if field in <dict>chosen else wider.keywords)
    wider.merged = True  # the layers below refuse a name that the caller gave too, as Python would
    return run_inner(tuner, &wider)


@cython.final
cdef class Nargs:
    """`Autotuner.nargs`. During a warm launch it is built only if a callback reads it, and for that thread only."""

    def __get__(self, tuner, owner):
        cdef Frame* frame = all_frames
        if tuner is None:
            return self
        while frame != NULL:
            if frame.tuner == <PyObject*>tuner and frame.thread == PyThreadState_Get():
                return dict(zip(tuner.arg_names, as_tuple(<PyObject**>frame.held.data, frame.positional)))
            frame = frame.next
        return vars(tuner).get("nargs")

    def __set__(self, tuner, value):
        vars(tuner)["nargs"] = value
