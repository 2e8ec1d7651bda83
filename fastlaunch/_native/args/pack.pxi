# Pack arguments into kernel parameters, byte for byte as Triton does.

cdef enum SlotKind:
    SLOT_SKIP, SLOT_POINTER, SLOT_SIGNED, SLOT_UNSIGNED, SLOT_BOOL, SLOT_FP16, SLOT_BF16, SLOT_FP32, SLOT_FP64
    SLOT_TUPLE, SLOT_DESCRIPTOR, SLOT_RAW_MAP, SLOT_PARAM


# How to pack one argument or tuple element.
cdef struct Slot:
    uint8_t kind
    uint8_t takes  # the Plain kind whose bits are the parameter as they are, CHECKED or NEVER
    uint8_t size  # in bytes
    int detail  # the length of a tuple, or an index into the layout's `parts`


# The parameters of one launch while they are packed. Lives on the stack.
cdef struct Packing:
    void** params  # what the driver takes: a pointer to each parameter
    uint64_t* cells  # one per parameter; only little-endian machines run CUDA
    char* maps  # where the next tensor map or struct goes
    Py_ssize_t count
    Slot* slot  # the next one
    Frame* frame  # its `to_order` gets the Pointers that have a producer stream
    PyObject* arrays  # NULL, or a list that is given (parameter index, array, address, is a tensor map)


cdef enum:
    CHECKED = 254  # what no value is read as, unless the reader has checked it against its slot
    NEVER = 255

# By Triton's name: the kind of slot, what it takes as it is, and its size.
cdef dict SCALARS = {
    "i1": (SLOT_BOOL, PLAIN_BOOL, 1), "u1": (SLOT_BOOL, PLAIN_BOOL, 1),
    "i8": (SLOT_SIGNED, NEVER, 1), "i16": (SLOT_SIGNED, NEVER, 2),
    "i32": (SLOT_SIGNED, PLAIN_INT, 4), "i64": (SLOT_SIGNED, PLAIN_INT, 8),
    "u8": (SLOT_UNSIGNED, NEVER, 1), "u16": (SLOT_UNSIGNED, NEVER, 2),
    "u32": (SLOT_UNSIGNED, NEVER, 4), "u64": (SLOT_UNSIGNED, NEVER, 8),
    "fp16": (SLOT_FP16, NEVER, 2), "bf16": (SLOT_BF16, NEVER, 2), "fp64": (SLOT_FP64, NEVER, 8),
    "fp32": (SLOT_FP32, PLAIN_FLOAT, 4), "f32": (SLOT_FP32, PLAIN_FLOAT, 4),
    "nvTmaDesc": (SLOT_RAW_MAP, NEVER, TENSOR_MAP_BYTES),
}


cdef class Param:
    """An argument that is checked and packed in a way of its own, as those of a loaded binary are."""

    cdef list sizes  # of the parameters that it becomes
    cdef uint8_t takes  # as in a Slot
    cdef Py_ssize_t maps  # the room that it needs, counted in tensor maps

    cdef int pack(self, Packing* packing, PyObject* value) except -1:
        raise NotImplementedError


@cython.final
cdef class ParamLayout:
    """The parameters of a kernel.

    `signature` maps each argument's name to Triton's name for its type, to a DescriptorLayout or a Param, or to a tuple
    of such. `hidden` pointers follow the arguments. Up to `most` arguments may be given; the surplus is not packed.
    """

    cdef readonly str name
    cdef readonly list sizes  # of the parameters
    cdef Slot* slots
    cdef list labels
    cdef list parts  # the DescriptorLayouts and Params
    cdef Py_ssize_t arguments, required, most  # constexprs at the end may be left out
    cdef Py_ssize_t parameters, maps, space

    def __init__(self, str name not None, dict signature not None, int hidden=0, Py_ssize_t most=0):
        cdef list slots = []
        self.name, self.labels, self.parts, self.sizes = name, [], [], []
        for label, declared in signature.items():
            self.arguments += 1
            if declared != "constexpr":
                self.required = self.arguments
            flatten(self, slots, str(label), declared, 0)
            self.sizes += parameter_sizes(declared)
        self.sizes += [8] * hidden
        self.parameters, self.most = len(self.sizes), max(most, self.arguments)
        self.space = 16 * self.parameters + (MAP_STRIDE * self.maps + TENSOR_MAP_BYTES if self.maps else 0)
        self.slots = <Slot*>allocate(len(slots) * sizeof(Slot))
        for index, slot in enumerate(slots):
            self.slots[index] = Slot(slot[0], slot[1], slot[2], slot[3])

    def __dealloc__(self):
        PyMem_RawFree(self.slots)


cpdef list parameter_sizes(declared):
    """The bytes of each parameter that an argument of this type becomes."""
    if isinstance(declared, tuple):
        return [size for part in declared for size in parameter_sizes(part)]
    if isinstance(declared, Param):
        return list((<Param>declared).sizes)
    if not isinstance(declared, DescriptorLayout):
        return [SCALARS[declared][2]] if declared in SCALARS else [8] * declared.startswith("*")
    cdef DescriptorLayout descriptor = declared
    plain = [8] * (1 + 2 * descriptor.rank) + [1] * (1 + descriptor.has_tf32)
    return ([TENSOR_MAP_BYTES] if descriptor.mapped else plain) + [4] * descriptor.rank + [8] * descriptor.rank


cdef int flatten(ParamLayout layout, list slots, str label, declared, int depth) except -1:
    cdef DescriptorLayout descriptor_layout
    layout.labels.append(label)
    if isinstance(declared, tuple):
        check_depth(depth)
        slots.append((SLOT_TUPLE, NEVER, 0, len(declared)))
        for index, part in enumerate(declared):
            flatten(layout, slots, f"{label}[{index}]", part, depth + 1)
    elif isinstance(declared, DescriptorLayout):
        descriptor_layout = declared
        slots.append((SLOT_DESCRIPTOR, NEVER, 0, len(layout.parts)))
        layout.parts.append(descriptor_layout)
        layout.maps += descriptor_layout.mapped
    elif isinstance(declared, Param):
        slots.append((SLOT_PARAM, (<Param>declared).takes, 0, len(layout.parts)))
        layout.parts.append(declared)
        layout.maps += (<Param>declared).maps
    elif declared == "constexpr":
        slots.append((SLOT_SKIP, NEVER, 0, 0))
    elif declared in SCALARS:
        slots.append((*SCALARS[declared], 0))
        layout.maps += declared == "nvTmaDesc"
    elif declared.startswith("*"):
        slots.append((SLOT_POINTER, DEVICE_TENSOR, 8, 0))
    else:
        raise errors.unknown_scalar(f"{layout.name}: argument '{label}': {declared!r} cannot be passed to a kernel")
    return 0


cdef inline int push(Packing* packing, uint64_t bits) noexcept:
    cdef Py_ssize_t index = packing.count
    packing.cells[index] = bits
    packing.params[index] = &packing.cells[index]
    packing.count = index + 1
    return 0


cdef inline void begin_packing(Packing* packing, ParamLayout layout, void* space) noexcept:
    """`space` has `layout.space` bytes."""
    packing.params = <void**>space
    packing.cells = <uint64_t*>space + layout.parameters
    packing.maps = <char*>((<size_t>(packing.cells + layout.parameters) + TENSOR_MAP_BYTES - 1) & -TENSOR_MAP_BYTES)
    packing.count = 0
    packing.slot = layout.slots
    packing.arrays = NULL


cdef inline int pack(ParamLayout layout, Packing* packing, PyObject** values, Py_ssize_t count,
                     Reading reading) except -1:
    cdef Py_ssize_t i, packed = packing.count
    cdef Slot* slot = packing.slot
    cdef uint64_t* cells = packing.cells
    cdef void** params = packing.params
    for i in range(count):
        if likely(reading.kinds[i] == slot.takes):
            cells[packed] = reading.bits[i]
            params[packed] = &cells[packed]
            packed += 1
        elif slot.kind != SLOT_SKIP:
            packing.count, packing.slot = packed, slot
            pack_other(layout, packing, values[i])
            packed, slot = packing.count, packing.slot - 1
        slot += 1
    packing.count, packing.slot = packed, slot
    return 0


cdef int read_and_pack(ParamLayout layout, Packing* packing, PyObject** values, Py_ssize_t count) except -1:
    cdef Reading reading = Reading(<uint64_t*>alloca(8 * count), <uint8_t*>alloca(count))
    cdef Py_ssize_t i
    cdef int element
    for i in range(count):
        reading.kinds[i] = read_plain(values[i], &reading.bits[i], &element) if packing.arrays == NULL else NOT_PLAIN
    return pack(layout, packing, values, count, reading)


cdef int pack_other(ParamLayout layout, Packing* packing, PyObject* value) except -1:
    cdef Slot* slot = packing.slot
    packing.slot = slot + 1
    try:
        if slot.kind == SLOT_POINTER:
            return pack_pointer(packing, value)
        if slot.kind == SLOT_DESCRIPTOR:
            return pack_descriptor(packing, <object>value, <DescriptorLayout>layout.parts[slot.detail])
        if slot.kind >= SLOT_RAW_MAP:
            return pack_rare(layout, packing, value, slot)
        if slot.kind != SLOT_TUPLE:
            return push(packing, scalar_bits(value, slot))
        parts = <object>value if isinstance(<object>value, tuple) else tuple(<object>value)
        if Py_SIZE(<PyObject*>parts) != slot.detail:
            raise TypeError(f"expected a tuple of {slot.detail}, got one of {len(parts)}")
    except Exception as error:
        raise errors.blame(error, layout.name, layout.labels[slot - layout.slots])
    return read_and_pack(layout, packing, tuple_items(<PyObject*>parts), slot.detail)


cdef int pack_rare(ParamLayout layout, Packing* packing, PyObject* value, Slot* slot) except -1:
    """The kinds that a launch of a `@triton.jit` kernel never has."""
    if slot.kind == SLOT_PARAM:
        return (<Param>layout.parts[slot.detail]).pack(packing, value)
    return pack_raw_map(packing, <object>value)


cdef inline int64_t fit(int64_t number, int size) except? -1:
    if size < 8 and (number >> (8 * size - 1)) not in (0, -1):
        raise OverflowError(f"{number} does not fit i{8 * size}")
    return number


cdef inline uint64_t scalar_bits(PyObject* value, Slot* slot) except? -1:
    return integer_bits(value, slot) if slot.kind <= SLOT_BOOL else float_bits(value, slot)


cdef inline uint64_t integer_bits(PyObject* value, Slot* slot) except? -1:
    if slot.kind == SLOT_BOOL:
        return read_int(value)
    if slot.kind == SLOT_SIGNED:
        return fit(read_int(value), slot.size)
    cdef uint64_t bits = read_unsigned(<object>value)
    if slot.size < 8 and bits >> (8 * slot.size):
        raise OverflowError(f"{bits} does not fit u{8 * slot.size}")
    return bits


cdef inline uint64_t float_bits(PyObject* value, Slot* slot) except? -1:
    cdef uint64_t bits = 0
    cdef double wide = PyFloat_AS_DOUBLE(value) if Py_TYPE(value) == &PyFloat_Type else PyFloat_AsDouble(<object>value)
    cdef float narrow = <float>wide
    cdef uint32_t narrow_bits
    if slot.kind == SLOT_FP16:
        PyFloat_Pack2(wide, <char*>&bits, 1)
    elif slot.kind == SLOT_FP64:
        memcpy(&bits, &wide, 8)
    else:
        memcpy(&narrow_bits, &narrow, 4)
        bits = narrow_bits >> 16 if slot.kind == SLOT_BF16 else narrow_bits  # Triton truncates to bf16
    return bits


cdef inline int device_address(Packing* packing, PyObject* array, bint is_map, uint64_t* address) except -1:
    """The address at which the device sees an array, which is about to become the next parameter."""
    if packing.arrays == NULL and is_known_tensor_type(Py_TYPE(array)) and read_dense_tensor(array, address) != 0:
        return 0
    cdef uint32_t kind = type_info(array).kind
    cdef bint on_device
    if kind == Kind.TENSOR:
        tensor_address(array, address)
        on_device = tensor_on_device(array)
    else:
        on_device = read_address(array, address)
        if kind == Kind.POINTER and (<Pointer>array).producer_stream is not None:
            put_word(&packing.frame.to_order, <size_t>hold(packing.frame, array))
            if (<Pointer>array).follows_owner:
                check_owner(<Pointer>array)
    if packing.arrays != NULL:
        (<list>packing.arrays).append((packing.count, <object>array, address[0], is_map))
    return ask_driver(address) if not on_device and address[0] != 0 else 0


cdef int check_owner(Pointer pointer) except -1:
    if read_element(<PyObject*>pointer.owner) != pointer.element:
        raise TypeError(f"the pointer is to {pointer.element_name}, and its array has become {pointer.owner.dtype}")
    return 0


cdef int ask_driver(uint64_t* address) except -1:
    cdef int status = cuda_api().cuPointerGetAttribute(address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address[0])
    if status == CUDA_ERROR_INVALID_VALUE:
        raise ValueError("the pointer cannot be accessed from Triton (cpu tensor?): use device or pinned memory")
    return check(status, "cuPointerGetAttribute")


cdef int pack_pointer(Packing* packing, PyObject* value) except -1:
    cdef uint64_t address = 0
    if isinstance(<object>value, int):
        address = read_unsigned(<object>value)
    elif value != Py_None:
        device_address(packing, value, False, &address)
    return push(packing, address)


cdef inline void* push_map(Packing* packing) noexcept:
    cdef void* place = packing.maps
    packing.maps += MAP_STRIDE
    packing.params[packing.count] = place
    packing.count += 1
    return place


cdef inline int pack_descriptor(Packing* packing, descriptor, DescriptorLayout descriptor_layout) except -1:
    cdef DescriptorFields fields
    cdef uint64_t address
    cdef int i
    base = descriptor_layout.read(descriptor, &fields)
    if descriptor_layout.mapped:
        device_address(packing, <PyObject*>base, True, &address)
        descriptor_layout.make_map(<TensorMap*>push_map(packing), descriptor, &fields, address)
    else:
        pack_pointer(packing, <PyObject*>base)
        for i in range(descriptor_layout.rank):
            push(packing, fields.shape[i])
        for i in range(descriptor_layout.rank):
            push(packing, fields.strides[i])
        push(packing, fields.nan_padding)
        if descriptor_layout.has_tf32:
            push(packing, fields.tf32)
    for i in range(descriptor_layout.rank):
        push(packing, fit(fields.shape[i], 4))
    for i in range(descriptor_layout.rank):
        push(packing, fields.strides[i])
    return 0


cdef int pack_raw_map(Packing* packing, encoded) except -1:
    """`encoded` comes from `fill_tma_descriptor`: ours gives bytes, Triton's an object that ends with the map."""
    cdef const char* source
    if type(encoded) is bytes and len(encoded) == TENSOR_MAP_BYTES:
        source = <bytes>encoded
    elif type(encoded).__name__ == "PyCUtensorMap":
        source = <char*><PyObject*>encoded + Py_TYPE(<PyObject*>encoded).tp_basicsize - TENSOR_MAP_BYTES
    else:
        raise TypeError(f"expected an encoded tensor map, got {type(encoded).__name__}")
    memcpy(push_map(packing), source, TENSOR_MAP_BYTES)
    return 0
