# Encode TMA tensor maps. Each parameter keeps its last one: a larger cache would cost more than encoding does.

cdef enum:
    MAP_STRIDE = 384  # sizeof(TensorMap), rounded up to keep the next one aligned


# The arguments of the driver's encoder, innermost dimension first.
cdef struct Geometry:
    int rank, element_type, element_size, swizzle, fill
    bint im2col, fix_small
    uint64_t extents[MAX_RANK]
    uint64_t strides[MAX_RANK]  # in bytes, from the second dimension on
    uint32_t box[MAX_RANK]
    uint32_t steps[MAX_RANK]
    int lower[MAX_RANK]
    int upper[MAX_RANK]


# An encoded map, with all that is needed to encode it for another address.
cdef struct TensorMap:
    uint64_t words[16]
    Geometry geometry


# What a launch reads from a descriptor, outermost dimension first.
cdef struct DescriptorFields:
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]
    bint nan_padding, tf32


assert sizeof(TensorMap) <= MAP_STRIDE


@cython.final
cdef class DescriptorLayout:
    """The part of a descriptor argument that is fixed when its kernel is compiled.

    Without a `box` the kernel takes a plain pointer and no map, as before Hopper.
    """

    cdef Geometry fixed
    cdef TensorMap last_map
    cdef DescriptorFields last_fields  # that it was made from
    cdef uint64_t last_address  # 0 if there is none
    cdef readonly int rank
    cdef bint mapped, has_tf32, fp4_padded, pass_padded_shape

    def __init__(self, int rank, *, box=None, int element_type=0, int element_size=0, int swizzle=0, bint im2col=False,
                 bint fp4_padded=False, bint pass_padded_shape=False, bint has_tf32=False, bint fix_small=False):
        if not 1 <= rank <= MAX_RANK:
            raise ValueError(f"a tensor descriptor has rank 1 to {MAX_RANK}, not {rank}")
        self.rank = self.fixed.rank = rank
        self.mapped, self.has_tf32 = box is not None, has_tf32
        self.fp4_padded, self.pass_padded_shape = fp4_padded, pass_padded_shape
        self.fixed.element_type, self.fixed.element_size, self.fixed.swizzle = element_type, element_size, swizzle
        self.fixed.im2col, self.fixed.fix_small = im2col, fix_small
        for i in range(MAX_RANK):
            self.fixed.steps[i] = 1
        if self.mapped:
            read_reversed(box, "block shape", 2 if im2col else rank, <int*>self.fixed.box)

    cdef inline object read(self, descriptor, DescriptorFields* fields):
        """Returns the base."""
        cdef Descriptor* found = fields_of(descriptor)
        if likely(found.base != NULL and found.padding == <PyObject*>"zero" and found.shape and found.strides
                  and (found.tf32 == Py_False or not self.has_tf32)
                  and read_extents(found.shape, fields.shape) == self.rank
                  and read_extents(found.strides, fields.strides) == self.rank):
            fields.tf32 = fields.nan_padding = False
            return <object>found.base
        return self.read_any(descriptor, found[0], fields)

    cdef object read_any(self, descriptor, Descriptor found, DescriptorFields* fields):
        if unlikely(not (found.base and found.shape and found.strides and found.padding)):
            memset(&found, 0, sizeof(found))  # asking for one could free the others
        base, shape = field(descriptor, found.base, "base"), field(descriptor, found.shape, "shape")
        strides, padding = field(descriptor, found.strides, "strides"), field(descriptor, found.padding, "padding")
        fields.tf32 = self.has_tf32 and field(descriptor, found.tf32, "round_f32_to_tf32")
        fields.nan_padding = padding is not "zero" and padding == "nan"
        read_ints(shape, "shape", self.rank, fields.shape)
        read_ints(strides, "strides", self.rank, fields.strides)
        return base

    cdef inline int make_map(self, TensorMap* tensor_map, descriptor, DescriptorFields* fields,
                             uint64_t address) except -1:
        if address == self.last_address != 0 and are_same_fields(fields, &self.last_fields, self.rank):
            # GCC would copy the whole with `rep movs`, which is slow to start.
            memcpy(tensor_map.words, self.last_map.words, sizeof(tensor_map.words))
            memcpy(&tensor_map.geometry, &self.last_map.geometry, sizeof(Geometry))
            return 0
        self.fill(tensor_map, descriptor, fields)
        encode_map(tensor_map, address)
        if not (self.fixed.im2col or self.fp4_padded):  # the one reads more of the descriptor, the other edits `fields`
            self.last_map, self.last_fields, self.last_address = tensor_map[0], fields[0], address
        return 0

    cdef int fill(self, TensorMap* tensor_map, descriptor, DescriptorFields* fields) except -1:
        """Set the map's geometry, and leave in `fields` the shape that the kernel is told."""
        cdef Geometry* geometry = &tensor_map.geometry
        cdef int i, last = self.rank - 1
        if fields.strides[last] != 1:
            raise AssertionError(f"the last stride must be 1, not {fields.strides[last]}")
        geometry[0] = self.fixed
        geometry.fill = fields.nan_padding
        if fields.tf32:
            geometry.element_type = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
        for i in range(self.rank):
            geometry.extents[i] = fields.shape[last - i]
        for i in range(last):
            geometry.strides[i] = <uint64_t>fields.strides[last - 1 - i] * geometry.element_size
        if self.fp4_padded:
            geometry.extents[0] *= 2
            if self.pass_padded_shape:
                fields.shape[last] = geometry.extents[0]
        if geometry.im2col:
            read_reversed(descriptor.pixel_box_lower_corner, "lower corner", self.rank - 2, geometry.lower)
            read_reversed(descriptor.pixel_box_upper_corner, "upper corner", self.rank - 2, geometry.upper)
            if descriptor.element_strides is not None:
                read_reversed(descriptor.element_strides, "element strides", self.rank, <int*>geometry.steps)
        return 0

    def encode(self, descriptor):
        """The bytes of the map, for a descriptor whose base is an address."""
        cdef char space[MAP_STRIDE + TENSOR_MAP_BYTES]
        cdef TensorMap* tensor_map = <TensorMap*>((<size_t>space + TENSOR_MAP_BYTES - 1) & -TENSOR_MAP_BYTES)
        cdef DescriptorFields fields
        cdef uint64_t address = self.read(descriptor, &fields)
        self.make_map(tensor_map, descriptor, &fields, address)
        return (<char*>tensor_map)[:TENSOR_MAP_BYTES]


cdef inline bint are_same_fields(DescriptorFields* fields, DescriptorFields* others, int rank) noexcept:
    cdef int i
    for i in range(rank):
        if fields.shape[i] != others.shape[i] or fields.strides[i] != others.strides[i]:
            return False
    return fields.nan_padding == others.nan_padding and fields.tf32 == others.tf32


cdef int read_ints(sequence, name, Py_ssize_t count, int64_t* out) except -1:
    cdef Py_ssize_t i
    if unlikely(not isinstance(sequence, (tuple, list))):  # PySequence_Fast would copy a torch.Size
        sequence = PySequence_Fast(sequence, "the fields of a tensor descriptor must be sequences")
    for i in range(count or 1):
        if unlikely(Py_SIZE(<PyObject*>sequence) != count):  # each time: an element's __index__ can change a list
            refuse_rank(sequence, name, count)
        if i < count:
            out[i] = read_int(items(<PyObject*>sequence)[i])
    return 0


cdef int refuse_rank(sequence, name, Py_ssize_t count) except -1:
    raise RuntimeError(f"rank mismatch: {name} {list(sequence)} must have {count} entries")


cdef int read_reversed(sequence, name, int count, int* out) except -1:
    cdef int64_t values[MAX_RANK]
    cdef int i
    read_ints(sequence, name, count, values)
    for i in range(count):
        out[i] = values[count - 1 - i]
        if out[i] != values[count - 1 - i]:
            raise OverflowError(f"{name} {list(sequence)} does not fit 32 bits")
    return 0


cdef int encode_map(TensorMap* tensor_map, uint64_t address) except -1:
    cdef Geometry* g = &tensor_map.geometry
    cdef int status
    if g.im2col:
        status = cuda_api().cuTensorMapEncodeIm2col(
            tensor_map, g.element_type, g.rank, address, g.extents, g.strides, g.lower, g.upper, g.box[0], g.box[1],
            g.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, g.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, g.fill)
    else:
        status = cuda_api().cuTensorMapEncodeTiled(
            tensor_map, g.element_type, g.rank, address, g.extents, g.strides, g.box,
            g.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, g.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, g.fill)
    if status != 0:
        fail(status, explain_map(g, address))
    if g.fix_small and not g.im2col and is_small_tensor(g):
        # Drivers up to 13.1 set a flag that is wrong for tensors under 128 KiB.
        tensor_map.words[1] &= ~(1ULL << 21)
    return 0


cdef inline bint is_small_tensor(Geometry* g) noexcept:
    cdef double span = 1 + (g.extents[0] - 1.0) * g.element_size  # a double cannot overflow
    cdef int i
    for i in range(1, g.rank):
        span += (g.extents[i] - 1.0) * g.strides[i - 1]
    return span < 128 * 1024


cdef str explain_map(Geometry* g, uint64_t address):
    shape = [<int64_t>g.extents[i] for i in range(g.rank)]
    strides = [<int64_t>g.strides[i] for i in range(g.rank - 1)]
    box = [g.box[i] for i in range(2 if g.im2col else g.rank)]
    return (f"Failed to create tensor map descriptor for address {address:#x}, shape {shape[::-1]}, byte strides "
            f"{strides[::-1]} and box {box[::-1]}; the address and the strides must be multiples of 16, "
            "and no extent 0")
