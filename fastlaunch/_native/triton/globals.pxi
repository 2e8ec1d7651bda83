# Check that the globals a kernel reads are as they were when it was compiled.

cdef object MISSING = object()


@cython.final
cdef class GlobalVariable:
    cdef object record  # Triton's (value, namespace)
    cdef object name, expected
    cdef dict namespace
    cdef uint64_t version  # of the namespace, when `verified` was last found in it
    cdef object verified  # an object that was equal to `expected`, and cannot have changed
    cdef object verified_value  # or the `value` of such a tl.constexpr

    cdef inline int check(self) except -1:
        # Not watched: a script's globals change all the time, and each change would end the epoch.
        cdef uint64_t version = dict_version(<PyObject*>self.namespace)
        cdef PyObject* found = <PyObject*>self.verified
        if version != self.version or version == 0:
            found = PyDict_GetItem(<PyObject*>self.namespace, self.name)
            self.version = version if found == <PyObject*>self.verified else 0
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
            self.verified, self.verified_value, self.version = current, value if wrapped else MISSING, 0
        return 0


@cython.final
cdef class Globals:
    cdef uint64_t version  # of the `used_global_vals` that `variables` was made from
    cdef list variables

    def __cinit__(self):
        self.variables = []

    cdef int check(self, PyObject* used) except -1:
        """`used` is the kernel's `used_global_vals`."""
        cdef uint64_t version = dict_version(used)
        if version != self.version or version == 0:
            if not describes(self.variables, used):
                self.variables = [new_variable(key[0], record) for key, record in list((<dict>used).items())]
            self.version = version
        for variable in self.variables:
            (<GlobalVariable>variable).check()
        return 0


cdef bint describes(list variables, PyObject* used) noexcept:
    cdef Py_ssize_t position = 0, index = 0
    cdef PyObject* record
    while PyDict_Next(used, &position, NULL, &record):
        if index == len(variables) or <PyObject*>(<GlobalVariable>variables[index]).record != record:
            return False
        index += 1
    return index == Py_SIZE(<PyObject*>variables)


cdef GlobalVariable new_variable(name, record):
    cdef GlobalVariable variable = GlobalVariable.__new__(GlobalVariable)
    variable.name, variable.record, variable.verified = name, record, MISSING
    variable.expected, variable.namespace = record
    return variable
