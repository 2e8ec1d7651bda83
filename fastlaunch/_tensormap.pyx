"""Encode TMA tensor maps. That is cheaper than looking one up, so every launch does it."""

cimport cython

from fastlaunch._cpython cimport Py_SIZE, PyObject, PySequence_Fast, items
from fastlaunch._cuda cimport (CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, CU_TENSOR_MAP_INTERLEAVE_NONE,
                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, TENSOR_MAP_BYTES, cu, fail)
from fastlaunch._read cimport read_int

assert sizeof(TensorMap) <= MAP_STRIDE


@cython.final
cdef class Template:
    """The part of a descriptor argument that is fixed when its kernel is compiled.

    Without a `box` the kernel takes a plain pointer and no map, as before Hopper.
    """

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

    cdef int read(self, descriptor, Fields* fields) except -1:
        read_ints(descriptor.shape, "shape", self.rank, fields.shape)
        read_ints(descriptor.strides, "strides", self.rank, fields.strides)
        padding = descriptor.padding
        fields.nan_padding = padding is not "zero" and padding == "nan"
        fields.tf32 = self.has_tf32 and descriptor.round_f32_to_tf32
        return 0

    cdef int fill(self, TensorMap* tensor_map, descriptor, Fields* fields) except -1:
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

    def encode(self, descriptor, uint64_t address):
        """The bytes of the map."""
        cdef char space[MAP_STRIDE + TENSOR_MAP_BYTES]
        cdef TensorMap* tensor_map = <TensorMap*>((<size_t>space + TENSOR_MAP_BYTES - 1) & -TENSOR_MAP_BYTES)
        cdef Fields fields
        self.read(descriptor, &fields)
        self.fill(tensor_map, descriptor, &fields)
        encode(tensor_map, address)
        return (<char*>tensor_map)[:TENSOR_MAP_BYTES]


cdef int read_ints(sequence, name, Py_ssize_t count, int64_t* out) except -1:
    cdef Py_ssize_t i
    if not isinstance(sequence, (tuple, list)):  # PySequence_Fast would copy a torch.Size
        sequence = PySequence_Fast(sequence, "the fields of a tensor descriptor must be sequences")
    for i in range(count + 1):
        # Checked each time, because an element's __index__ can change a list.
        if Py_SIZE(<PyObject*>sequence) != count:
            raise RuntimeError(f"rank mismatch: {name} {list(sequence)} must have {count} entries")
        if i < count:
            value = <object>items(sequence)[i]
            out[i] = read_int(<PyObject*>value)
    return 0


cdef int read_reversed(sequence, name, int count, int* out) except -1:
    cdef int64_t values[MAX_RANK]
    cdef int i
    read_ints(sequence, name, count, values)
    for i in range(count):
        out[i] = values[count - 1 - i]
        if out[i] != values[count - 1 - i]:
            raise OverflowError(f"{name} {list(sequence)} does not fit 32 bits")
    return 0


cdef int encode(TensorMap* tensor_map, uint64_t address) except -1:
    cdef Geometry* g = &tensor_map.geometry
    cdef int status
    if g.im2col:
        status = cu.cuTensorMapEncodeIm2col(
            tensor_map, g.element_type, g.rank, address, g.extents, g.strides, g.lower, g.upper, g.box[0], g.box[1],
            g.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, g.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, g.fill)
    else:
        status = cu.cuTensorMapEncodeTiled(
            tensor_map, g.element_type, g.rank, address, g.extents, g.strides, g.box,
            g.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, g.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, g.fill)
    if status != 0:
        fail(status, explain(g, address))
    if g.fix_small and not g.im2col and is_small(g):
        # Drivers up to 13.1 set a flag that is wrong for tensors under 128 KiB.
        tensor_map.words[1] &= ~(1ULL << 21)
    return 0


cdef inline bint is_small(Geometry* g) noexcept:
    cdef double span = 1 + (g.extents[0] - 1.0) * g.element_size  # a double cannot overflow
    cdef int i
    for i in range(1, g.rank):
        span += (g.extents[i] - 1.0) * g.strides[i - 1]
    return span < 128 * 1024


cdef str explain(Geometry* g, uint64_t address):
    shape = [<int64_t>g.extents[i] for i in range(g.rank)]
    strides = [<int64_t>g.strides[i] for i in range(g.rank - 1)]
    box = [g.box[i] for i in range(2 if g.im2col else g.rank)]
    return (f"Failed to create tensor map descriptor for address {address:#x}, shape {shape[::-1]}, byte strides "
            f"{strides[::-1]} and box {box[::-1]}; the address and the strides must be multiples of 16, and no extent 0")
