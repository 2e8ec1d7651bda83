"""The ways in from Triton: native code in the vectorcall slots of its Python functions.

The functions keep their bytecode, which is what Dynamo reads, and their identity, so wrappers made before
`install()` reach the native code too.
"""

from libc.stdint cimport int64_t

from fastlaunch._call cimport Call, describe, forward
from fastlaunch._cpython cimport (Memo, Py_None, Py_SIZE, Py_TYPE, PyFunction_SetVectorcall, PyFunctionObject, PyObject,
                                  PyObject_Vectorcall, PyTuple_Type, PyVectorcall_NARGS, attribute, instance_dict,
                                  is_small_int, items, small_int, vectorcallfunc)
from fastlaunch._knobs cimport active_driver, driver_is_foreign
from fastlaunch._launcher cimport Launcher, new_runner
from fastlaunch._tuned cimport run, run_autotuner, run_heuristics, run_jit

cdef extern from "Python.h":
    object PyMethod_New(function, first)

cdef dict bodies  # by entry name: a copy of the function, which runs its bytecode
cdef object launch_function, make_partial, adopt
cdef object cdiv, next_power_of_2, cdiv_body, next_power_of_2_body, constexpr_body
cdef Memo cdiv_memo, next_power_of_2_memo


def configure(dict stock_bodies, launch, partial, load_kernel, host_functions):
    """With `partial`, `kernel[grid]` is made by it instead of as a bound method."""
    global bodies, launch_function, make_partial, adopt, constexpr_body
    global cdiv, next_power_of_2, cdiv_body, next_power_of_2_body
    bodies, launch_function, make_partial, adopt = stock_bodies, launch, partial, load_kernel
    constexpr_body = bodies["constexpr_call"]
    (cdiv, cdiv_body), (next_power_of_2, next_power_of_2_body) = host_functions


def redirect(function, str entry not None):
    """Send calls of a Python function to the named entry."""
    cdef dict entries = {
        "getitem": <size_t>getitem, "launch": <size_t>launch, "jit_run": <size_t>jit_run,
        "autotuner_run": <size_t>autotuner_run, "heuristics_run": <size_t>heuristics_run,
        "compiled_getitem": <size_t>compiled_getitem, "constexpr_call": <size_t>constexpr_call,
    }
    PyFunction_SetVectorcall(checked(function), <vectorcallfunc><size_t>entries[entry])


def restore(function):
    """Let a function run its bytecode again."""
    PyFunction_SetVectorcall(checked(function), checked(constexpr_body).vectorcall)


cdef PyFunctionObject* checked(function) except NULL:
    if type(function) is not type(constexpr_body):
        raise TypeError(f"{function!r} is not a Python function")
    return <PyFunctionObject*>function


cdef inline object stock(entry, PyObject** args, size_t nargsf, PyObject* kwnames):
    return PyObject_Vectorcall(bodies[entry], args, nargsf, kwnames)


cdef object getitem(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    if PyVectorcall_NARGS(nargsf) != 2 or kwnames != NULL:
        return stock("getitem", args, nargsf, kwnames)
    pair = (<object>args[0], <object>args[1])
    return PyMethod_New(launch_function, pair) if make_partial is None else make_partial(launch_function, pair)


cdef inline bint split_first(Call* call, PyObject** args, size_t nargsf, PyObject* kwnames) noexcept:
    """Describe the call without its first argument, if it has one."""
    describe(call, args + 1, nargsf, kwnames)
    call.positional -= 1
    return call.positional >= 0


cdef object launch(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if (not split_first(&call, args, nargsf, kwnames) or Py_TYPE(args[0]) != &PyTuple_Type or Py_SIZE(args[0]) != 2):
        return stock("launch", args, nargsf, kwnames)
    cdef PyObject** pair = items(<object>args[0])
    call.grid = pair[1]
    if driver_is_foreign():
        return forward((<object>pair[0]).run, NULL, &call)
    return run(<object>pair[0], &call)


cdef object jit_run(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if not split_first(&call, args, nargsf, kwnames):
        return stock("jit_run", args, nargsf, kwnames)
    return run_jit(<object>args[0], &call)


cdef object autotuner_run(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if not split_first(&call, args, nargsf, kwnames) or driver_is_foreign():
        return stock("autotuner_run", args, nargsf, kwnames)
    return run_autotuner(<object>args[0], &call)


cdef object heuristics_run(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    if not split_first(&call, args, nargsf, kwnames) or driver_is_foreign():
        return stock("heuristics_run", args, nargsf, kwnames)
    return run_heuristics(<object>args[0], &call)


cdef object compiled_getitem(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    if PyVectorcall_NARGS(nargsf) != 2 or kwnames != NULL or driver_is_foreign():
        return stock("compiled_getitem", args, nargsf, kwnames)
    compiled = <object>args[0]
    if compiled.module is None or not isinstance(compiled._run, Launcher):
        adopt(compiled)
    return new_runner(compiled, <object>args[1])


cdef object constexpr_call(_function, PyObject** args, size_t nargsf, PyObject* kwnames):
    """`triton.cdiv` and `triton.next_power_of_2` of plain ints, in host code."""
    cdef Py_ssize_t count = PyVectorcall_NARGS(nargsf)
    cdef int64_t x, y
    if kwnames == NULL and count >= 2 and type(<object>args[1]) is int:
        if count == 3 and args[0] == <PyObject*>cdiv and is_small_int(args[2]) and computes(&cdiv_memo, cdiv, cdiv_body):
            y = small_int(args[2])
            if is_small_int(args[1]) and y != 0:
                return (small_int(args[1]) + y - 1) // y
            return cdiv_body(<object>args[1], <object>args[2])
        if (count == 2 and args[0] == <PyObject*>next_power_of_2
                and computes(&next_power_of_2_memo, next_power_of_2, next_power_of_2_body)):
            if not is_small_int(args[1]):
                return next_power_of_2_body(<object>args[1])
            x, y = small_int(args[1]), 1
            while y < x:
                y *= 2
            return y if x > 0 else 0
    return PyObject_Vectorcall(constexpr_body, args, nargsf, kwnames)


cdef inline bint computes(Memo* memo, function, body) noexcept:
    return attribute(memo, <PyObject*>function, instance_dict(<PyObject*>function), "fn") == <PyObject*>body
