# Put the graphs of a module's parts in place for the length of one call of the module.

cdef extern from "frameobject.h":
    """
    static PyObject* variable_of_caller(PyObject* name) {
        PyFrameObject* frame = PyEval_GetFrame();
    #if PY_VERSION_HEX >= 0x030C0000
        PyObject* value = frame ? PyFrame_GetVar(frame, name) : NULL;
    #else
        PyObject* variables = frame ? PyEval_GetLocals() : NULL;
        PyObject* value = variables ? PyObject_GetItem(variables, name) : NULL;
    #endif
        if (value) return value;
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    """
    object variable_of_caller(str name)


cdef dict function_parts = {}  # the graph, by the Python function that has `enter_part` in its vectorcall slot
cdef set parts_in_progress = set()


def patch_parts(list parts, bint put):
    """`parts` are pairs of a weak reference to a module or a function, and its graph."""
    for reference, part in parts:
        if (owner := reference()) is None:
            continue
        if not PyFunction_Check(<PyObject*>owner):
            set_part(<dict?>or_none(instance_dict(<PyObject*>owner)), part, put)
        elif put and runs_its_bytecode(owner):
            function_parts[owner] = part
            PyFunction_SetVectorcall(as_function(owner), <vectorcallfunc>enter_part)
        elif not put and function_parts.get(owner) is part:
            del function_parts[owner]
            restore_vectorcall(owner)


cdef object enter_part(function, PyObject** args, size_t nargsf, PyObject* kwnames):
    part = function_parts.get(function)
    if part is None or part in parts_in_progress or is_intercepted():
        return run_bytecode(function, args, nargsf, kwnames)
    parts_in_progress.add(part)  # a plain call of the graph comes here again
    try:
        return PyObject_Vectorcall(part, args, nargsf, kwnames)
    finally:
        parts_in_progress.discard(part)
