# The few CUDA driver structs and functions on the warm path. A test checks the layouts against cuda.h.

from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    CUDA_ERROR_INVALID_VALUE = 1
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
    CU_EVENT_DISABLE_TIMING = 2
    CU_TENSOR_MAP_INTERLEAVE_NONE = 0
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
    CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11
    TENSOR_MAP_BYTES = 128  # also its alignment


cdef struct LaunchAttribute:
    uint32_t id
    uint32_t padding
    uint32_t value[16]


cdef struct LaunchConfig:
    uint32_t grid[3]
    uint32_t block[3]
    uint32_t shared
    void* stream
    LaunchAttribute* attributes
    uint32_t attribute_count


cdef struct KernelNodeParams:
    void* function
    uint32_t grid[3]
    uint32_t block[3]
    uint32_t shared
    void** params
    void** extra
    void* kernel
    void* context


cdef struct Driver:
    int (*cuLaunchKernelEx)(const LaunchConfig*, void*, void**, void**) noexcept nogil
    int (*cuCtxGetCurrent)(void**) noexcept nogil
    int (*cuCtxGetDevice)(int*) noexcept nogil
    int (*cuPointerGetAttribute)(void*, int, uint64_t) noexcept nogil
    int (*cuTensorMapEncodeTiled)(void*, int, uint32_t, uint64_t, const uint64_t*, const uint64_t*, const uint32_t*,
                                  const uint32_t*, int, int, int, int) noexcept nogil
    int (*cuTensorMapEncodeIm2col)(void*, int, uint32_t, uint64_t, const uint64_t*, const uint64_t*, const int*,
                                   const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, int) noexcept nogil
    int (*cuEventCreate)(void**, unsigned int) noexcept nogil
    int (*cuEventRecord)(void*, void*) noexcept nogil
    int (*cuEventDestroy)(void*) noexcept nogil
    int (*cuStreamWaitEvent)(void*, void*, unsigned int) noexcept nogil
    int (*cuStreamSynchronize)(void*) noexcept nogil
    int (*cuStreamIsCapturing)(void*, int*) noexcept nogil
    int (*cuGraphExecKernelNodeSetParams)(void*, void*, const KernelNodeParams*) noexcept nogil
    int (*cuGraphLaunch)(void*, void*) noexcept nogil


cdef Driver cu

cdef int fail(int status, what) except -1
cdef int activate(int device) except -1
cdef int order(void* first, void* then) except -1


cdef inline int check(int status, what) except -1:
    return fail(status, what) if status != 0 else 0


cdef inline int ensure_context(int device) except -1:
    """Give a thread that has made no CUDA call yet the primary context of `device`."""
    cdef void* context = NULL
    check(cu.cuCtxGetCurrent(&context), "cuCtxGetCurrent")
    return activate(device) if context == NULL else 0
