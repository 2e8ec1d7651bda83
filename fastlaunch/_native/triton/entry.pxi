# The entry points from Triton: native code in the vectorcall slots of its Python functions.
# The functions keep their bytecode, which is what Dynamo reads, and their identity, so wrappers made before
# `install()` reach the native code too.

cdef dict bodies  # by entry name: a copy of the function, which runs its bytecode
cdef object launch_function, make_partial, load_compiled, dispatcher_class
cdef object cdiv, next_power_of_2, cdiv_body, next_power_of_2_body, constexpr_body
cdef Memo cdiv_memo, next_power_of_2_memo


cdef configure_entries(settings):
    global bodies, launch_function, make_partial, dispatcher_class, load_compiled, constexpr_body
    global cdiv, next_power_of_2, cdiv_body, next_power_of_2_body
    bodies, launch_function, make_partial = settings.bodies, settings.functions["launch"], settings.make_partial
    dispatcher_class, load_compiled = settings.dispatcher_class, settings.load_compiled
    constexpr_body = bodies["constexpr_call"]
    (cdiv, cdiv_body), (next_power_of_2, next_power_of_2_body) = settings.cdiv, settings.next_power_of_2
    layers = {"jit_run": dispatcher_class, "autotuner_run": AutotunerLayer, "heuristics_run": HeuristicsLayer}
    for entry, layer_class in layers.items():
        register_layer(layer_class, settings.functions[entry], bodies[entry])


def redirect(function, str entry not None):
    """Send calls of a Python function to the named entry."""
    cdef dict entries = {
        "getitem": <size_t>enter_getitem, "launch": <size_t>enter_launch, "jit_run": <size_t>enter_jit_run,
        "autotuner_run": <size_t>enter_autotuner_run, "heuristics_run": <size_t>enter_heuristics_run,
        "compiled_getitem": <size_t>enter_compiled_getitem, "constexpr_call": <size_t>enter_constexpr_call,
    }
    PyFunction_SetVectorcall(as_function(function), <vectorcallfunc><size_t>entries[entry])


def restore(function):
    """Let a function run its bytecode again."""
    PyFunction_SetVectorcall(as_function(function), as_function(constexpr_body).vectorcall)


cdef PyFunctionObject* as_function(function) except NULL:
    if type(function) is not type(constexpr_body):
        raise TypeError(f"{function!r} is not a Python function")
    return <PyFunctionObject*>function


cdef object call_body(entry, PyObject** args, size_t nargsf, PyObject* kwnames):
    return PyObject_Vectorcall(bodies[entry], args, nargsf, kwnames)


cdef object enter_getitem(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    if PyVectorcall_NARGS(nargsf) != 2 or kwnames != NULL:
        return call_body("getitem", args, nargsf, kwnames)
    cdef PyObject* layer = recent_layer(args[0])
    if layer == NULL:
        return new_launch(<object>args[0], <object>args[1])
    if likely(is_same_grid(<PyObject*>(<Layer>layer).last_grid, args[1])):
        return (<Layer>layer).last_launch
    return remember_launch(<Layer>layer, <object>args[1])


cdef object remember_launch(Layer layer, grid):
    result = new_launch(layer.kernel, grid)
    if is_int_grid(<PyObject*>grid):
        layer.last_grid, layer.last_launch = grid, result
    return result


cdef object new_launch(kernel, grid):
    pair = (kernel, grid)
    return PyMethod_New(launch_function, pair) if likely(make_partial is None) else make_partial(launch_function, pair)


cdef inline bint split_first(Call* call, PyObject** args, size_t nargsf, PyObject* kwnames) noexcept:
    """Describe the call without its first argument, if it has one."""
    init_call(call, args + 1, nargsf, kwnames)
    call.positional -= 1
    return call.positional >= 0


cdef object enter_launch(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if unlikely(not split_first(&call, args, nargsf, kwnames) or Py_TYPE(args[0]) != &PyTuple_Type
                or Py_SIZE(args[0]) != 2):
        return call_body("launch", args, nargsf, kwnames)
    call.grid = tuple_items(args[0])[1]
    if unlikely(has_foreign_driver()):
        return run_python(<object>tuple_items(args[0])[0], &call)
    return run(tuple_items(args[0])[0], &call)


cdef object enter_jit_run(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if not split_first(&call, args, nargsf, kwnames):
        return call_body("jit_run", args, nargsf, kwnames)
    return run_as(dispatcher_class, <object>args[0], &call)


cdef object enter_autotuner_run(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if not split_first(&call, args, nargsf, kwnames) or has_foreign_driver():
        return call_body("autotuner_run", args, nargsf, kwnames)
    return run_as(AutotunerLayer, <object>args[0], &call)


cdef object enter_heuristics_run(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if not split_first(&call, args, nargsf, kwnames) or has_foreign_driver():
        return call_body("heuristics_run", args, nargsf, kwnames)
    return run_as(HeuristicsLayer, <object>args[0], &call)


cdef object enter_compiled_getitem(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    if PyVectorcall_NARGS(nargsf) != 2 or kwnames != NULL or has_foreign_driver():
        return call_body("compiled_getitem", args, nargsf, kwnames)
    cdef CompiledLaunch runner = CompiledLaunch.__new__(CompiledLaunch)
    runner.subject, runner.grid = <object>args[0], <object>args[1]
    if runner.subject.module is None or not isinstance(runner.subject._run, Launcher):
        load_compiled(runner.subject)
    return runner


cdef object enter_constexpr_call(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    """`triton.cdiv` and `triton.next_power_of_2` of plain ints, in host code."""
    cdef Py_ssize_t count = PyVectorcall_NARGS(nargsf)
    cdef int64_t x, y
    if kwnames == NULL and count >= 2 and type(<object>args[1]) is int:
        if (count == 3 and args[0] == <PyObject*>cdiv and is_small_int(args[2])
                and attribute(&cdiv_memo, args[0], "fn") == <PyObject*>cdiv_body):
            y = small_int(args[2])
            if is_small_int(args[1]) and y != 0:
                return (small_int(args[1]) + y - 1) // y
            return cdiv_body(<object>args[1], <object>args[2])
        if (count == 2 and args[0] == <PyObject*>next_power_of_2
                and attribute(&next_power_of_2_memo, args[0], "fn") == <PyObject*>next_power_of_2_body):
            if not is_small_int(args[1]):
                return next_power_of_2_body(<object>args[1])
            x, y = small_int(args[1]), 1
            while y < x:
                y *= 2
            return y if x > 0 else 0
    return PyObject_Vectorcall(constexpr_body, args, nargsf, kwnames)
