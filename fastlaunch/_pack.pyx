"""Pack arguments into kernel parameters, byte for byte as Triton does."""

cimport cython
from cpython.float cimport PyFloat_AsDouble
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from fastlaunch import errors

from fastlaunch._cpython cimport (Py_None, Py_SIZE, Py_TYPE, PyFloat_AS_DOUBLE, PyFloat_Pack2, PyFloat_Type,
                                  is_small_int, items, small_int)
from fastlaunch._cuda cimport CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CUDA_ERROR_INVALID_VALUE, check, cu
from fastlaunch._frame cimport hold
from fastlaunch._key cimport check_depth
from fastlaunch._read cimport (Kind, Pointer, dtype_element, element_name, read_address, read_element, read_int,
                               read_unsigned, tensor_address, tensor_on_device, type_info)
from fastlaunch._tensormap cimport Fields, Template, TensorMap, encode

cdef enum:
    SKIP, POINTER, SIGNED, UNSIGNED, BOOLEAN, FP16, BF16, FP32, FP64, TUPLE, DESCRIPTOR, RAW_MAP

SCALARS = {
    "i1": (BOOLEAN, 1), "i8": (SIGNED, 1), "i16": (SIGNED, 2), "i32": (SIGNED, 4), "i64": (SIGNED, 8),
    "u1": (BOOLEAN, 1), "u8": (UNSIGNED, 1), "u16": (UNSIGNED, 2), "u32": (UNSIGNED, 4), "u64": (UNSIGNED, 8),
    "fp16": (FP16, 2), "bf16": (BF16, 2), "fp32": (FP32, 4), "f32": (FP32, 4), "fp64": (FP64, 8),
    "nvTmaDesc": (RAW_MAP, TENSOR_MAP_BYTES),
}


@cython.final
cdef class Layout:
    """The parameters of a kernel.

    `signature` maps each argument's name to Triton's name for its type, to a Template, or to a tuple of such.
    `hidden` pointers follow the arguments. Up to `most` arguments may be given; the surplus is not packed. With
    `typed`, an array must have the element type that its pointer names.
    """

    def __init__(self, str name not None, dict signature not None, int hidden=0, Py_ssize_t most=0, bint typed=False):
        cdef list slots = []
        self.name, self.labels, self.templates, self.sizes = name, [], [], []
        for label, declared in signature.items():
            self.arguments += 1
            if declared != "constexpr":
                self.required = self.arguments
            flatten(self, slots, str(label), declared, typed, 0)
        self.sizes += [8] * hidden
        self.parameters, self.most = len(self.sizes), max(most, self.arguments)
        self.slots = <Slot*>PyMem_Malloc(len(slots) * sizeof(Slot))
        if self.slots == NULL:
            raise MemoryError
        for index, slot in enumerate(slots):
            self.slots[index] = Slot(slot[0], slot[1], slot[2], slot[3])

    def __dealloc__(self):
        PyMem_Free(self.slots)

    cdef int pack(self, Packing* packing, PyObject** values, Py_ssize_t count) except -1:
        if not self.required <= count <= self.most:
            raise TypeError(f"{self.name}: takes {self.arguments} arguments, but {count} were given")
        try:
            return pack_values(self, packing, values, self.required)
        except Exception as error:
            raise errors.blame(error, self.name, self.labels[packing.slot - 1 - self.slots])


cdef int flatten(Layout layout, list slots, str label, declared, bint typed, int depth) except -1:
    cdef Template template
    layout.labels.append(label)
    if isinstance(declared, tuple):
        check_depth(depth)
        slots.append((TUPLE, 0, 0, len(declared)))
        for index, part in enumerate(declared):
            flatten(layout, slots, f"{label}[{index}]", part, typed, depth + 1)
    elif isinstance(declared, Template):
        template = declared
        slots.append((DESCRIPTOR, 0, 0, len(layout.templates)))
        layout.templates.append(template)
        layout.maps += template.mapped
        layout.sizes += [TENSOR_MAP_BYTES] if template.mapped else [8] * (1 + 2 * template.rank)
        layout.sizes += [1] * (0 if template.mapped else 1 + template.has_tf32)
        layout.sizes += [4] * template.rank + [8] * template.rank
    elif declared == "constexpr":
        slots.append((SKIP, 0, 0, 0))
    elif declared in SCALARS:
        slots.append((*SCALARS[declared], 0, 0))
        layout.maps += declared == "nvTmaDesc"
        layout.sizes.append(SCALARS[declared][1])
    elif declared.startswith("*"):
        element = dtype_element(declared[1:].removeprefix("k")) if typed and declared != "*void" else None
        if element == 0:
            raise ValueError(f"{layout.name}: argument '{label}': unknown element type in {declared!r}")
        slots.append((POINTER, 8, element or 0, 0))
        layout.sizes.append(8)
    else:
        raise (ValueError if typed else errors.unknown_scalar)(
            f"{layout.name}: argument '{label}': {declared!r} cannot be passed to a kernel")
    return 0


cdef inline int push(Packing* packing, uint64_t bits) noexcept:
    cdef Py_ssize_t index = packing.count
    packing.cells[index] = bits
    packing.params[index] = &packing.cells[index]
    packing.count = index + 1
    return 0


cdef int pack_values(Layout layout, Packing* packing, PyObject** values, Py_ssize_t count) except -1:
    cdef Py_ssize_t i
    cdef Slot* slot
    cdef PyObject* value
    for i in range(count):
        slot, value = packing.slot, values[i]
        packing.slot = slot + 1
        if slot.kind == POINTER:
            pack_pointer(packing, value, slot.element)
        elif slot.kind == SIGNED:
            push(packing, small_int(value) if is_small_int(value) and slot.size >= 4 else signed_int(value, slot.size))
        elif slot.kind == TUPLE:
            pack_tuple(layout, packing, <object>value, slot.detail)
        elif slot.kind == DESCRIPTOR:
            pack_descriptor(packing, <object>value, <Template>layout.templates[slot.detail])
        elif slot.kind == RAW_MAP:
            pack_raw_map(packing, <object>value)
        elif slot.kind != SKIP:
            push(packing, scalar(value, slot))
    return 0


cdef inline int64_t fit(int64_t number, int size) except? -1:
    if size < 8 and (number >> (8 * size - 1)) not in (0, -1):
        raise OverflowError(f"{number} does not fit i{8 * size}")
    return number


cdef int64_t signed_int(PyObject* value, int size) except? -1:
    return fit(read_int(value), size)


cdef uint64_t scalar(PyObject* value, Slot* slot) except? -1:
    cdef uint64_t bits = 0
    if slot.kind == BOOLEAN:
        return read_int(value)
    if slot.kind == UNSIGNED:
        bits = read_unsigned(<object>value)
        if slot.size < 8 and bits >> (8 * slot.size):
            raise OverflowError(f"{bits} does not fit u{8 * slot.size}")
        return bits
    cdef double wide = PyFloat_AS_DOUBLE(value) if Py_TYPE(value) == &PyFloat_Type else PyFloat_AsDouble(<object>value)
    cdef float narrow = <float>wide
    cdef uint32_t narrow_bits
    if slot.kind == FP16:
        PyFloat_Pack2(wide, <char*>&bits, 1)
    elif slot.kind == FP64:
        memcpy(&bits, &wide, 8)
    else:
        memcpy(&narrow_bits, &narrow, 4)
        bits = narrow_bits >> 16 if slot.kind == BF16 else narrow_bits  # Triton truncates to bf16
    return bits


cdef inline int device_address(Packing* packing, PyObject* array, bint is_map, uint64_t* address) except -1:
    """The address at which the device sees an array, which is about to become the next parameter."""
    cdef uint32_t kind = type_info(array).kind
    cdef bint on_device
    if kind == Kind.TENSOR:
        tensor_address(array, address)
        on_device = tensor_on_device(array)
    else:
        on_device = read_address(array, address)
        if kind == Kind.POINTER and (<Pointer>array).home is not None:
            hold(packing.frame, <object>array)
    if packing.arrays != NULL:
        (<list>packing.arrays).append((packing.count, <object>array, address[0], is_map))
    return ask_driver(address) if not on_device and address[0] != 0 else 0


cdef int ask_driver(uint64_t* address) except -1:
    cdef int status = cu.cuPointerGetAttribute(address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address[0])
    if status == CUDA_ERROR_INVALID_VALUE:
        raise ValueError("the pointer cannot be accessed from Triton (cpu tensor?): use device or pinned memory")
    return check(status, "cuPointerGetAttribute")


cdef int pack_pointer(Packing* packing, PyObject* value, int element) except -1:
    cdef uint64_t address = 0
    if isinstance(<object>value, int):
        address = read_unsigned(<object>value)
    elif value != Py_None:
        device_address(packing, value, False, &address)
        if element:
            check_element(value, element)
    return push(packing, address)


cdef int check_element(PyObject* array, int expected) except -1:
    cdef int element = read_element(array)
    if element != expected and not (element == 0 and isinstance(<object>array, Pointer)):
        found = element_name(element) or getattr(<object>array, "dtype", "no dtype")
        raise TypeError(f"expected an array of {element_name(expected)}, got one of {found}")
    return 0


cdef int pack_tuple(Layout layout, Packing* packing, sequence, Py_ssize_t length) except -1:
    if not isinstance(sequence, tuple):
        sequence = tuple(sequence)
    if Py_SIZE(<PyObject*>sequence) != length:
        raise TypeError(f"expected a tuple of {length}, got one of {len(sequence)}")
    return pack_values(layout, packing, items(sequence), length)


cdef inline void* push_map(Packing* packing) noexcept:
    cdef void* place = packing.maps
    packing.maps += MAP_STRIDE
    packing.params[packing.count] = place
    packing.count += 1
    return place


cdef int pack_descriptor(Packing* packing, descriptor, Template template) except -1:
    cdef Fields fields
    cdef TensorMap* tensor_map
    cdef uint64_t address
    cdef int i
    base = descriptor.base
    template.read(descriptor, &fields)
    if template.mapped:
        device_address(packing, <PyObject*>base, True, &address)
        tensor_map = <TensorMap*>push_map(packing)
        template.fill(tensor_map, descriptor, &fields)
        encode(tensor_map, address)
    else:
        pack_pointer(packing, <PyObject*>base, 0)
        for i in range(template.rank):
            push(packing, fields.shape[i])
        for i in range(template.rank):
            push(packing, fields.strides[i])
        push(packing, fields.nan_padding)
        if template.has_tf32:
            push(packing, fields.tf32)
    for i in range(template.rank):
        push(packing, fit(fields.shape[i], 4))
    for i in range(template.rank):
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
