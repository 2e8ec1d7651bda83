# The parameters of a loaded binary. No compiler stands behind it to make another variant, so each value is checked.

cdef int refuse_indivisible(what, uint64_t mask, advice) except -1:
    raise ValueError(f"{what} is not divisible by {mask + 1}{advice}")


@cython.final
cdef class PointerParam(Param):
    """Takes arrays of the `element` type, or of any if that is None, at addresses divisible by `multiple`.

    `advice` ends the error for an address that is not. `as_address(value)` is asked about what is no array.
    """

    cdef int element
    cdef uint64_t mask
    cdef bint takes_none
    cdef object advice, as_address

    def __init__(self, element, uint64_t multiple, str advice not None, as_address, bint takes_none=True):
        self.element = dtype_element(element) if element is not None else 0
        if element is not None and self.element == 0:
            raise ValueError(f"unknown element type {element!r}")
        self.mask, self.advice, self.as_address, self.takes_none = multiple - 1, advice, as_address, takes_none
        self.sizes, self.takes = [8], DEVICE_TENSOR if self.element == 0 and multiple == 1 else CHECKED

    cdef int pack(self, Packing* packing, PyObject* value) except -1:
        cdef uint32_t kind = type_info(value).kind
        cdef int element
        given = <object>value
        if unlikely(kind != Kind.TENSOR and kind != Kind.POINTER and type(given) is not int
                    and not hasattr(given, "data_ptr")):
            if given is None and not self.takes_none:
                raise TypeError("the binary was compiled for an array, not for None")
            given = self.as_address(given)
        pack_pointer(packing, <PyObject*>given)
        if self.element and given is not None and not isinstance(given, int):
            element = read_element(<PyObject*>given)
            if unlikely(element != self.element) and not (element == 0 and kind == Kind.POINTER):
                found = element_name(element) or getattr(given, "dtype", "no dtype")
                raise TypeError(f"expected an array of {element_name(self.element)}, got one of {found}")
        if unlikely(packing.cells[packing.count - 1] & self.mask):
            refuse_indivisible(f"the address {packing.cells[packing.count - 1]:#x}", self.mask, self.advice)
        return 0


cdef enum Libraries:
    TORCH_ARRAYS = 1
    CUPY_ARRAYS = 2
    OTHER_ARRAYS = 4  # or anything that needs a closer look


cdef inline int read_parameters(ParamLayout layout, PyObject** values, Py_ssize_t count, Reading reading) except -1:
    """Fill in the reading, with the arrays that their parameters accept as they are. Returns Libraries."""
    cdef Py_ssize_t i
    cdef int element = 0, libraries = 0
    cdef Slot* slot
    cdef PyObject* param
    for i in range(count):
        slot = layout.slots + i
        if slot.kind != SLOT_PARAM:
            return OTHER_ARRAYS
        param = items(<PyObject*>layout.parts)[slot.detail]
        reading.kinds[i] = read_plain(values[i], &reading.bits[i], &element)
        if type(<object>param) is not PointerParam:
            libraries |= OTHER_ARRAYS * (type(<object>param) is DescriptorParam)
            continue
        if reading.kinds[i] == DEVICE_TENSOR:
            libraries |= TORCH_ARRAYS
        elif type_info(values[i]).kind == Kind.CUPY:
            libraries |= CUPY_ARRAYS
            reading.bits[i] = cupy_address(<object>values[i])
            element = cupy_element(<object>values[i]) if (<PointerParam>param).element else 0
        else:
            return OTHER_ARRAYS
        if reading.bits[i] & (<PointerParam>param).mask or (<PointerParam>param).element not in (0, element):
            return OTHER_ARRAYS
        reading.kinds[i] = slot.takes
    return libraries


@cython.final
cdef class ScalarParam(Param):
    """Takes numbers of Triton's type `name`. An integer must be divisible by `multiple`.

    With `rounds`, a bf16 is rounded to nearest even, as CUDA does, and not truncated, as Triton does.
    `as_number(value)` is asked about what is not a number to Python.
    """

    cdef Slot slot
    cdef uint64_t mask
    cdef bint rounds
    cdef object advice, as_number

    def __init__(self, str name not None, uint64_t multiple, str advice not None, as_number, bint rounds):
        if name not in SCALARS or SCALARS[name][0] == SLOT_RAW_MAP:
            raise ValueError(f"{name!r} cannot be passed to a kernel")
        self.slot.kind, takes, self.slot.size = SCALARS[name]
        self.mask, self.advice, self.as_number, self.rounds = multiple - 1, advice, as_number, rounds
        self.sizes, self.takes = [self.slot.size], takes if multiple == 1 else NEVER

    cdef int pack(self, Packing* packing, PyObject* value) except -1:
        cdef uint64_t bits
        number = <object>value
        try:
            bits = self.bits_of(number)
        except TypeError:
            number = self.as_number(number)
            bits = self.bits_of(number)
        if unlikely(bits & self.mask):
            refuse_indivisible(number, self.mask, self.advice)
        if unlikely(self.slot.kind == SLOT_BOOL and bits > 1):
            raise OverflowError(f"{number} does not fit a bool")
        return push(packing, bits)

    cdef inline uint64_t bits_of(self, number) except? -1:
        if self.slot.kind == SLOT_BF16 and self.rounds:
            return nearest_bf16(PyFloat_AsDouble(number))
        return scalar_bits(<PyObject*>number, &self.slot)


cdef uint64_t nearest_bf16(double wide) noexcept:
    cdef float narrow = <float>wide
    cdef uint32_t bits
    memcpy(&bits, &narrow, 4)
    if wide != wide:
        return 0x7FFF
    if bits & 0xFFFF == 0x8000 and narrow != wide:  # a tie only because of the first rounding
        return (bits >> 16) + ((wide > narrow) == (wide > 0))
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@cython.final
cdef class StructParam(Param):
    """Takes `size` bytes by value.

    Those of an instance of `cls` are taken as they are if it has the `dtype`, or if that is None. `as_bytes(value)`
    is asked about anything else.
    """

    cdef Py_ssize_t size
    cdef object cls, dtype, as_bytes

    def __init__(self, Py_ssize_t size, cls, dtype, as_bytes):
        self.size, self.cls, self.dtype, self.as_bytes = size, cls, dtype, as_bytes
        self.sizes, self.takes, self.maps = [size], NEVER, 0 if size <= 8 else (size + MAP_STRIDE - 1) // MAP_STRIDE

    cdef int pack(self, Packing* packing, PyObject* value) except -1:
        cdef Py_buffer view
        given = <object>value
        if type(given) is not self.cls or (self.dtype is not None and given.dtype is not self.dtype):
            given = self.as_bytes(given)
        PyObject_GetBuffer(given, &view, PyBUF_SIMPLE)
        try:
            if view.len != self.size:
                raise TypeError(f"expected {self.size} bytes, got {view.len}")
            push(packing, 0)
            if self.maps:
                packing.params[packing.count - 1] = packing.maps
                packing.maps += self.maps * MAP_STRIDE
            memcpy(packing.params[packing.count - 1], view.buf, self.size)
        finally:
            PyBuffer_Release(&view)
        return 0


@cython.final
cdef class ConstantParam(Param):
    """Takes the value that Triton compiled in, such as 1 or None, and packs nothing."""

    cdef object expected

    def __init__(self, expected):
        self.expected, self.sizes, self.takes = expected, [], NEVER

    cdef int pack(self, Packing* _packing, PyObject* value) except -1:
        given = <object>value
        if given is not self.expected and (type(given) is not type(self.expected) or given != self.expected):
            shown = repr(given) if is_scalar(value) else type(given).__name__
            raise ValueError(f"the binary was compiled for {self.expected!r}, not for {shown}")
        return 0


@cython.final
cdef class DescriptorParam(Param):
    """Takes the tensor descriptors for which `check(descriptor)` does not raise."""

    cdef DescriptorLayout layout
    cdef object check

    def __init__(self, DescriptorLayout layout not None, check):
        self.layout, self.check = layout, check
        self.sizes, self.takes, self.maps = parameter_sizes(layout), NEVER, layout.mapped

    cdef int pack(self, Packing* packing, PyObject* value) except -1:
        self.check(<object>value)
        return pack_descriptor(packing, <object>value, self.layout)
