"""Check that the globals a kernel reads are as they were when it was compiled."""

cimport cython

from fastlaunch._cpython cimport Memo, Py_SIZE, PyDict_Next, dict_version, item, items
from fastlaunch._read cimport Kind, type_info

cdef object MISSING = object()


@cython.final
cdef class Variable:
    cdef object record  # Triton's (value, namespace)
    cdef object name, expected
    cdef dict namespace
    cdef Memo memo
    cdef object verified  # an object that was equal to `expected`, and cannot have changed
    cdef object verified_value  # or the `value` of such a tl.constexpr

    cdef inline int check(self) except -1:
        cdef PyObject* found = item(&self.memo, <PyObject*>self.namespace, self.name)
        if found == <PyObject*>self.verified:
            if self.verified_value is MISSING or self.verified.value is self.verified_value:
                return 0
        return self.compare(<object>found if found != NULL else object())

    cdef int compare(self, current) except -1:
        if current != self.expected:
            raise RuntimeError(f"Global variable {self.name} has changed since we compiled this kernel, "
                               f"from {self.expected} to {current}")
        wrapped = type_info(<PyObject*>current).kind == Kind.CONSTEXPR
        value = current.value if wrapped else current
        if is_frozen(value):
            self.verified, self.verified_value = current, value if wrapped else MISSING
        return 0


cdef bint is_frozen(value) except -1:
    if type(value) is tuple:
        return all([is_frozen(part) for part in <tuple>value])
    if value is None or type(value) in (int, float, bool, str):
        return True
    return type_info(<PyObject*>value).kind in (Kind.DTYPE, Kind.ENUM)


@cython.final
cdef class Globals:
    def __cinit__(self):
        self.variables = []

    cdef int check(self, PyObject* used) except -1:
        """`used` is the kernel's `used_global_vals`."""
        cdef uint64_t version = dict_version(used)
        if version != self.version or version == 0:
            if not describes(self.variables, used):
                self.variables = [watch(key[0], record) for key, record in list((<dict>used).items())]
            self.version = version
        for variable in self.variables:
            (<Variable>variable).check()
        return 0


cdef bint describes(list variables, PyObject* used) noexcept:
    cdef Py_ssize_t position = 0, index = 0
    cdef PyObject* record
    while PyDict_Next(used, &position, NULL, &record):
        if index == Py_SIZE(<PyObject*>variables) or <PyObject*>(<Variable>items(variables)[index]).record != record:
            return False
        index += 1
    return index == Py_SIZE(<PyObject*>variables)


cdef Variable watch(name, record):
    cdef Variable variable = Variable.__new__(Variable)
    variable.name, variable.record, variable.verified = name, record, MISSING
    variable.expected, variable.namespace = record
    return variable
