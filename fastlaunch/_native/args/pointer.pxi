# What any library's array becomes.

cdef object view_of
cdef dict dtypes = {}  # by element; Triton tells dtypes apart by their hash, so they must never be freed


cdef configure_pointer(settings):
    global view_of
    view_of = settings.view_of


@cython.final
@cython.freelist(64)
cdef class Pointer:
    """An address with an element type, which Triton takes as a tensor. Made by `fastlaunch.pointer`."""

    cdef uint64_t address
    cdef readonly object owner
    cdef readonly object producer_stream  # None, a handle, or a callable that gives the current one
    cdef object keep  # owns the memory, beside the owner
    cdef uint8_t element  # 0 if untyped
    cdef bint on_device
    cdef bint follows_owner  # the address is the owner's `data_ptr()` at each launch
    cdef bint host_must_wait  # the owner's own stream cannot be made to wait, so the host must
    cdef readonly bint read_only

    @staticmethod
    def of(address, dtype, owner=None, producer_stream=None, keep=None, bint host_must_wait=False,
           bint read_only=False):
        """With `address` None, the pointer follows `owner.data_ptr()`."""
        cdef Pointer pointer = Pointer.__new__(Pointer)
        if dtype is not None:
            pointer.element = dtype_element(dtype)
            if pointer.element == 0:
                raise TypeError(f"Triton has no element type for {dtype}")
        pointer.address = read_unsigned(address) if address is not None else 0
        pointer.keep, pointer.follows_owner, pointer.read_only = keep, address is None, read_only
        pointer.owner, pointer.producer_stream, pointer.host_must_wait = owner, producer_stream, host_must_wait
        return pointer

    def data_ptr(self):
        return self.owner.data_ptr() if self.follows_owner else self.address

    @property
    def dtype(self):
        if self.element not in dtypes:
            dtypes[self.element] = view_of(self).dtype
        return dtypes[self.element]

    @property
    def element_name(self):
        return element_name(self.element)

    def __getattr__(self, name):
        # The shape and what else Triton and users' callbacks ask of a tensor are worked out on demand.
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(view_of(self), name)

    def __repr__(self):
        return f"pointer({self.data_ptr():#x}, {self.element_name!r})"


cdef inline bint has_fixed_address(PyObject* pointer, uint64_t* address) noexcept:
    """Stores the Pointer's address, unless that has to be asked of its owner."""
    address[0] = (<Pointer>pointer).address
    return not (<Pointer>pointer).follows_owner
