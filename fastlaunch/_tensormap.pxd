cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    MAX_RANK = 5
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
cdef struct Fields:
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]
    bint nan_padding, tf32


@cython.final
cdef class Template:
    cdef Geometry fixed
    cdef readonly int rank
    cdef readonly bint mapped, has_tf32
    cdef bint fp4_padded, pass_padded_shape
    cdef int read(self, descriptor, Fields* fields) except -1
    cdef int fill(self, TensorMap* tensor_map, descriptor, Fields* fields) except -1


cdef int encode(TensorMap* tensor_map, uint64_t address) except -1
