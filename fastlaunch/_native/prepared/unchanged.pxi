# Check that the arrays of a bound launch are as they were.
#
# The address alone does not tell: an allocator gives a freed address out again, for less memory or another dtype.

cdef struct TensorState:
    uint64_t address
    TensorExtent extent
    int64_t dtype


cdef inline bint try_tensor_state(PyObject* tensor, TensorState* state) noexcept:
    state.dtype = tensor_dtype(tensor)
    return try_tensor_address(tensor, &state.address) and try_tensor_extent(tensor, &state.extent)


@cython.final
cdef class Unchanged:
    """Holds the arrays. `state_of(array)` gives the address, then whatever else must stay equal."""

    cdef str name
    cdef object state_of
    cdef list tensors, others  # with what `state_of` gave: (array, state)
    cdef TensorState* states  # of the tensors, which are compared without running Python

    def __init__(self, str name not None, list arrays not None, state_of):
        self.name, self.state_of, self.tensors, self.others = name, state_of, [], []
        self.states = <TensorState*>allocate(len(arrays) * sizeof(TensorState))
        for array in {id(array): array for array in arrays}.values():
            is_native = (type_info(<PyObject*>array).kind == Kind.TENSOR
                         and try_tensor_state(<PyObject*>array, &self.states[len(self.tensors)]))
            (self.tensors if is_native else self.others).append((array, self.read(array)))

    def __dealloc__(self):
        PyMem_RawFree(self.states)

    cdef inline int check(self) except -1:
        cdef TensorState now
        cdef PyObject* entry
        cdef Py_ssize_t i
        for i in range(Py_SIZE(<PyObject*>self.tensors)):
            entry = items(<PyObject*>self.tensors)[i]
            if unlikely(not try_tensor_state(tuple_items(entry)[0], &now)
                        or memcmp(&now, &self.states[i], sizeof(TensorState)) != 0):
                self.compare(<tuple>entry)
        for i in range(Py_SIZE(<PyObject*>self.others)):
            self.compare(<tuple>items(<PyObject*>self.others)[i])
        return 0

    cdef object read(self, array):
        if type_info(<PyObject*>array).kind == Kind.CUPY:  # its size cannot change
            return read_cupy(array, False).address, array.dtype
        return self.state_of(array)

    cdef int compare(self, tuple entry) except -1:
        before, now = entry[1], self.read(entry[0])
        if now != before:
            change = (f"moved from {before[0]:#x} to {now[0]:#x}" if now[0] != before[0]
                      else f"changed its dtype or extent from {before[1:]} to {now[1:]}")
            raise RuntimeError(f"{self.name}: an array has {change} since it was bound: bind it again")
        return 0
