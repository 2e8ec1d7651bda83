# The dicts that heuristics and grid callables are shown, which always have the same keys.

@cython.final
cdef class Blank:
    """Makes such dicts by copying a blank one, whose table is cloned whole, and writing the values into the copy.

    Where a dict keeps its values is CPython's own business. So they are looked for, and if they are not found in a
    row, they are set one at a time, which takes five times as long.
    """

    cdef tuple names
    cdef dict blank
    cdef Py_ssize_t first, step  # in words from the start of the table, to each key; its value follows it

    def __init__(self, tuple names not None):
        self.names, self.blank = names, dict.fromkeys(names)
        cdef dict copy = PyDict_Copy(self.blank)
        cdef PyObject** table = <PyObject**>(<PyDictObject*>copy).ma_keys
        cdef Py_ssize_t at, size = (copy.__sizeof__() - dict.__basicsize__) // 8
        keys = [id(name) for name in names]
        wanted = set(keys)
        places = [at for at in range(size - 1) if table[at + 1] == Py_None and <size_t>table[at] in wanted]
        if len(places) == len(names) > 1 and [<size_t>table[<Py_ssize_t>place] for place in places] == keys:
            if places == list(range(places[0], places[-1] + 1, places[1] - places[0])):
                self.first, self.step = places[0], places[1] - places[0]

    cdef dict fill(self, PyObject** values):
        cdef dict result = PyDict_Copy(self.blank)
        cdef PyObject** names = tuple_items(<PyObject*>self.names)
        cdef PyObject** entry = <PyObject**>(<PyDictObject*>result).ma_keys + self.first
        cdef Py_ssize_t i = 0, step = self.step, count = Py_SIZE(<PyObject*>self.names)
        while i < count and step and entry[0] == names[i]:
            incref(values[i])
            entry[1] = values[i]
            decref(Py_None)
            entry += step
            i += 1
        if not PyObject_GC_IsTracked(<PyObject*>result):  # a dict of Nones is not, and this may become part of a cycle
            PyObject_GC_Track(<PyObject*>result)
        while i < count:
            PyDict_SetItem(result, names[i], values[i])
            i += 1
        return result


cdef inline bint is_untouched(dict shown, uint64_t version) noexcept:
    """Whether a callback left the dict as it was. Python 3.14 cannot tell."""
    return version != 0 and version == dict_version(<PyObject*>shown)
