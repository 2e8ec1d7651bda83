# The dict of arguments that heuristics and grid callables are given.
#
# Filling it is most of their cost. Nearly all of them only subscript it with constants, as in `meta["BLOCK"]`, and so
# cannot edit it, keep it or see its other keys. Those are given a dict of just the keys that they name.

cdef enum:
    MAX_CALLBACKS = 16  # remembered for each plan
    MAX_GRIDS = 1024  # remembered by a FixedGrid

cdef object keys_read_by


cdef configure_callbacks(settings):
    global keys_read_by
    keys_read_by = settings.keys_read_by


cdef inline PyObject* code_of(PyObject* callback) noexcept:
    """None for any callable other than a Python function."""
    return PyFunction_GET_CODE(callback) if PyFunction_Check(callback) else Py_None


@cython.final
cdef class CallbackDict:
    """How to make the dict for callbacks with the given code objects, from values with the given names."""

    cdef tuple codes
    cdef bint only_read  # none of the callbacks can edit or keep the dict
    cdef tuple keys, indices  # of the entries, and of each one's value among the named ones
    cdef set named  # every key that the callbacks name, if `only_read`
    cdef dict blank  # copying it is quicker than growing a dict key by key

    def __init__(self, tuple codes not None, tuple names not None):
        read = [keys_read_by(code) if code is not None else None for code in codes]
        self.codes, self.only_read = codes, None not in read
        self.named = set().union(*read) if self.only_read else None
        self.keys = tuple([name for name in names if not self.only_read or name in self.named])
        self.indices, self.blank = tuple([names.index(key) for key in self.keys]), dict.fromkeys(self.keys)

    cdef inline dict fill(self, PyObject** values):
        cdef Py_ssize_t i, count = Py_SIZE(<PyObject*>self.keys)
        cdef dict result = PyDict_Copy(self.blank) if count > 5 else {}  # a new dict has room for five
        for i in range(count):
            PyDict_SetItem(result, tuple_items(<PyObject*>self.keys)[i],
                           values[small_int(tuple_items(<PyObject*>self.indices)[i])])
        return result


@cython.final
cdef class FixedGrid(Callable):
    """The grid callable of a bound launch. It remembers its results by the values of the `varying` arguments.

    `hashable(value)` stands for any but an int. `work_out(function, arguments)` gives the grid and the edited items.
    """

    cdef tuple varying
    cdef dict known
    cdef object hashable, work_out

    def __init__(self, function, tuple varying not None, hashable, work_out):
        self.subject, self.varying, self.hashable, self.work_out, self.known = function, varying, hashable, work_out, {}

    cdef object call(self, Call* call):
        if unlikely(call.positional != 1):
            raise TypeError("a grid callable takes one argument")
        cdef dict arguments = <dict?><object>call.values[0]
        key = None
        for name in self.varying:
            value = arguments.get(name)
            value = value if type(value) is int else self.hashable(value)
            key = value if name is self.varying[0] else (key, value)  # most have one part, and need no tuple
        cdef tuple found = self.known.get(key)
        if unlikely(found is None):
            found = self.work_out(self.subject, arguments)
            if len(self.known) < MAX_GRIDS:
                self.known[key] = found
        if <dict>found[1]:  # edits reach the kernel, as in Triton
            arguments.update(found[1])
        return found[0]


cdef inline CallbackDict dict_for_grid(list known, PyObject* grid, tuple labels, Py_ssize_t count):
    """A grid lambda is a new object on every call, with the same code."""
    cdef PyObject* code = code_of(grid)
    cdef Py_ssize_t i
    if unlikely(code == Py_None) and type(<object>grid) is FixedGrid:
        code = code_of(<PyObject*>(<FixedGrid>grid).subject)
    for i in range(Py_SIZE(<PyObject*>known)):
        if likely(tuple_items(<PyObject*>(<CallbackDict>items(<PyObject*>known)[i]).codes)[0] == code):
            return <CallbackDict>items(<PyObject*>known)[i]
    return new_dict_for_grid(known, <object>code, labels[:count])


cdef CallbackDict new_dict_for_grid(list known, code, tuple names):
    made = CallbackDict((code,), names)
    known[:] = [made, *known[:MAX_CALLBACKS - 1]]
    return made


cdef bint is_unedited(dict given, tuple keys, PyObject** values, Py_ssize_t count) noexcept:
    """Whether the dict has exactly the first `count` of these keys and values, in order."""
    cdef Py_ssize_t position = 0, i = 0
    cdef PyObject* key
    cdef PyObject* value
    while PyDict_Next(<PyObject*>given, &position, &key, &value):
        if i == count or key != tuple_items(<PyObject*>keys)[i] or value != values[i]:
            return False
        i += 1
    return i == count


cdef dict callback_sources(parameters, Call* call):
    """What Triton shows a callback, as sources: the positional arguments by name, then the keywords.

    The grid, if the call has it apart, is the index after the call's last value.
    """
    cdef dict sources = dict(zip(parameters, range(call.positional)))
    if call.grid != NULL:
        sources.update(grid=call.positional + call.keywords, warmup=(False,))
    sources.update(zip(names_of(call), range(call.positional, call.positional + call.keywords)))
    return sources


cdef dict callback_arguments(tuple parameters, Call* call):
    """The dict itself."""
    cdef dict shown = {}
    put_items(shown, tuple_items(<PyObject*>parameters), call.values, min(len(parameters), call.positional))
    if call.grid != NULL:
        shown["grid"], shown["warmup"] = <object>callers_grid(call.grid), False
    put_items(shown, call.names, call.values + call.positional, call.keywords)
    return shown
