# Check torch's flags.

@cython.final
cdef class NativeFlag:
    """A getter that calls a C++ function of one argument, which gives a bool or a small enum."""

    cdef FlagGetter function
    cdef void* argument

    def __init__(self, size_t function, size_t argument):
        self.function, self.argument = <FlagGetter>function, <void*>argument

    def __call__(self):
        return self.get()

    cdef inline int get(self) noexcept:
        return self.function(self.argument)


cdef inline bint flags_hold(tuple flags) except -1:
    """`flags` are (getter, value) pairs."""
    for getter, expected in flags:
        found = (<NativeFlag>getter).get() if type(getter) is NativeFlag else getter()
        if found is not expected and found != expected:
            return False
    return True
