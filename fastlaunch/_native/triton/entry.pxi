# The entry points from Triton: native code in the vectorcall slots of its Python functions.
# The functions keep their bytecode, which is what Dynamo reads, and their identity, so wrappers made before
# `install()` reach the native code too.

cdef dict bodies  # by entry name: a copy of the function, which runs its bytecode
cdef object make_partial, load_compiled, dispatcher_class
cdef object launch_model, runner_model  # what Triton's `kernel[grid]` and `compiled[grid]` give, but for the closure
cdef object cdiv, next_power_of_2, cdiv_body, next_power_of_2_body, constexpr_body
cdef Memo cdiv_memo, next_power_of_2_memo
cdef bint is_installed = False

ctypedef object (*EntryPoint)(object, PyObject**, size_t, PyObject*)


cdef configure_entries(settings):
    global bodies, make_partial, dispatcher_class, load_compiled, constexpr_body
    global cdiv, next_power_of_2, cdiv_body, next_power_of_2_body
    global launch_model, runner_model
    bodies, make_partial = settings.bodies, settings.make_partial
    dispatcher_class, load_compiled = settings.dispatcher_class, settings.load_compiled
    if make_partial is not None:  # this Python does not pass the flag on to a subclass
        (<Type*>make_partial).tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL
    constexpr_body = bodies["constexpr_call"]
    launch_model, runner_model = settings.launch_model, settings.runner_model
    PyFunction_SetVectorcall(as_function(launch_model), <vectorcallfunc>enter_launch)
    PyFunction_SetVectorcall(as_function(runner_model), <vectorcallfunc>enter_runner)
    (cdiv, cdiv_body), (next_power_of_2, next_power_of_2_body) = settings.cdiv, settings.next_power_of_2
    layers = {"jit_run": dispatcher_class, "autotuner_run": AutotunerLayer, "heuristics_run": HeuristicsLayer}
    for entry, layer_class in layers.items():
        register_layer(layer_class, settings.functions[entry], bodies[entry])


def redirect(function, str entry not None):
    """Send calls of a Python function to the named entry."""
    global is_installed
    cdef dict entries = {
        "getitem": <size_t>enter_getitem, "descriptor_checks": <size_t>enter_descriptor_checks,
        "jit_run": <size_t>enter_jit_run,
        "autotuner_run": <size_t>enter_autotuner_run, "heuristics_run": <size_t>enter_heuristics_run,
        "compiled_getitem": <size_t>enter_compiled_getitem, "constexpr_call": <size_t>enter_constexpr_call,
    }
    PyFunction_SetVectorcall(as_function(function), <vectorcallfunc><size_t>entries[entry])
    is_installed = True


def restore(function):
    """Let a function run its bytecode again."""
    global is_installed
    is_installed = False
    restore_vectorcall(function)


cdef restore_vectorcall(function):
    PyFunction_SetVectorcall(as_function(function), as_function(constexpr_body).vectorcall)


cdef bint runs_its_bytecode(function) except -1:
    return as_function(function).vectorcall == as_function(constexpr_body).vectorcall


cdef set_launch_entry(vectorcallfunc entry):
    """For each `kernel[grid]` that is made from now on."""
    PyFunction_SetVectorcall(as_function(launch_model), entry)


cdef PyFunctionObject* as_function(function) except NULL:
    if type(function) is not type(constexpr_body):
        raise TypeError(f"{function!r} is not a Python function")
    return <PyFunctionObject*>function


cdef object call_body(entry, PyObject** args, size_t nargsf, PyObject* kwnames):
    return PyObject_Vectorcall(bodies[entry], args, nargsf, kwnames)


cdef object run_bytecode(function, PyObject** args, size_t nargsf, PyObject* kwnames):
    return (<EntryPoint>as_function(constexpr_body).vectorcall)(function, args, nargsf, kwnames)


cdef object enter_getitem(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    if PyVectorcall_NARGS(nargsf) != 2 or kwnames != NULL:
        return call_body("getitem", args, nargsf, kwnames)
    cdef PyObject* layer = recent_layer(args[0])
    if layer == NULL:
        return new_closure(launch_model, PyCell_New(args[0]), args[1])
    if likely(is_same_grid(<PyObject*>(<Layer>layer).last_grid, args[1])
              and is_unused(<PyObject*>(<Layer>layer).last_launch)):
        return (<Layer>layer).last_launch
    return remember_launch(<Layer>layer, <object>args[1])


cdef inline bint is_unused(PyObject* kept) noexcept:
    """Whether nobody could tell it from a new one: it has no other owner, and has been given no attribute."""
    if Py_REFCNT(kept) != 1:
        return False
    return ((<PyFunctionObject*>kept).func_dict if likely(PyFunction_Check(kept)) else instance_dict(kept)) == NULL


cdef object remember_launch(Layer layer, grid):
    if unlikely(layer.cell is None or PyCell_GET(<PyObject*>layer.cell) != <PyObject*>layer.kernel):
        layer.cell = PyCell_New(<PyObject*>layer.kernel)
    result = new_closure(launch_model, layer.cell, <PyObject*>grid)
    if is_int_grid(<PyObject*>grid):
        layer.last_grid, layer.last_launch = grid, result
    return result


cdef inline object new_closure(model, kernel_cell, PyObject* grid):
    """The very function that Triton's `__getitem__` makes, with an entry point in its vectorcall slot."""
    function = copy_function(model, (PyCell_New(grid), kernel_cell))
    return function if likely(make_partial is None) else make_partial(function)


cdef inline PyObject* closed_over(function, Py_ssize_t index) noexcept:
    """0 is the grid, and 1 the kernel. NULL if the cell has been emptied."""
    return PyCell_GET(tuple_items(PyFunction_GET_CLOSURE(<PyObject*>function))[index])


cdef inline bint split_first(Call* call, PyObject** args, size_t nargsf, PyObject* kwnames) noexcept:
    """Describe the call without its first argument, if it has one."""
    init_call(call, args + 1, nargsf, kwnames)
    call.positional -= 1
    return call.positional >= 0


cdef object enter_launch(function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    cdef PyObject* kernel = closed_over(function, 1)
    init_call(&call, args, nargsf, kwnames)
    call.grid = closed_over(function, 0)
    if unlikely(not is_installed or kernel == NULL or call.grid == NULL):
        return run_bytecode(function, args, nargsf, kwnames)
    if unlikely(has_foreign_driver()) and not isinstance(or_none(recent_layer(kernel)), Dispatcher):
        return run_python(<object>kernel, &call)  # a wrapper is left to Triton; a dispatcher counts what it leaves
    return run(kernel, &call)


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
    compiled = <object>args[0]
    if compiled.module is None or not isinstance(compiled._run, Launcher):
        load_compiled(compiled)
    return new_closure(runner_model, PyCell_New(args[0]), args[1])


cdef object enter_runner(function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    init_call(&call, args, nargsf, kwnames)
    if not launch_compiled(or_none(closed_over(function, 1)), or_none(closed_over(function, 0)), &call):
        return run_bytecode(function, args, nargsf, kwnames)


cdef object enter_descriptor_checks(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    """`TensorDescriptor.__post_init__`, for those that `construct_descriptor` does not make."""
    if PyVectorcall_NARGS(nargsf) != 1 or kwnames != NULL or not passes_checks(<object>args[0]):
        return call_body("descriptor_checks", args, nargsf, kwnames)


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
