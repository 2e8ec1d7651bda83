# Check torch's flags.

@cython.final
cdef class NativeFlag:
    """A getter that calls a C++ method without arguments, which gives a small enum."""

    cdef FlagGetter method
    cdef void* owner

    def __init__(self, size_t method, size_t owner):
        self.method, self.owner = <FlagGetter>method, <void*>owner

    def __call__(self):
        return self.method(self.owner)


cdef inline bint flags_hold(tuple flags) except -1:
    """`flags` are (getter, value) pairs."""
    for getter, expected in flags:
        found = (<NativeFlag>getter).method((<NativeFlag>getter).owner) if type(getter) is NativeFlag else getter()
        if found is not expected and found != expected:
            return False
    return True
