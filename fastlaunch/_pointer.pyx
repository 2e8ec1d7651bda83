# What any library's array becomes.

cdef object FOLLOW = object()  # as `keep`: the address is the owner's `data_ptr()`
cdef dict dtypes = {}  # by element; Triton tells dtypes apart by their hash, so they must never be freed


@cython.final
@cython.freelist(64)
cdef class Pointer:
    """An address with an element type, which Triton takes as a tensor. Made by `fastlaunch.pointer`."""

    cdef uint64_t address
    cdef readonly object owner
    cdef readonly object home  # the owner's stream: None, a handle, or a callable that gives the current one
    cdef object keep
    cdef uint8_t element  # 0 if untyped
    cdef bint on_device
    cdef bint hidden_stream  # the owner's own stream cannot be made to wait, so the host must

    @staticmethod
    def of(address, dtype, owner=None, home=None, keep=None, bint hidden_stream=False):
        """With `address` None, the pointer follows `owner.data_ptr()`."""
        cdef Pointer pointer = Pointer.__new__(Pointer)
        if dtype is not None:
            pointer.element = dtype_element(dtype)
            if pointer.element == 0:
                raise TypeError(f"Triton has no element type for {dtype}")
        pointer.address = read_unsigned(address) if address is not None else 0
        pointer.keep = keep if address is not None else FOLLOW
        pointer.owner, pointer.home, pointer.hidden_stream = owner, home, hidden_stream
        return pointer

    def data_ptr(self):
        cdef uint64_t address
        read_address(<PyObject*>self, &address)
        return address

    @property
    def dtype(self):
        if self.element not in dtypes:
            dtypes[self.element] = view_of(self).dtype
        return dtypes[self.element]

    @property
    def element_name(self):
        return element_names[self.element]

    def __getattr__(self, name):
        # The shape and what else Triton and users' callbacks ask of a tensor are worked out on demand.
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(view_of(self), name)

    def __repr__(self):
        return f"pointer({self.data_ptr():#x}, {self.element_name!r})"
