# The few CUDA driver structs and functions on the warm path. Everything cold is in `fastlaunch.gpu`.
#
# The `Driver` table is the core's interface to a vendor. `hip.pxi` fills it for AMD.

cpdef enum Vendor:
    NO_VENDOR
    NVIDIA
    AMD


cdef enum:
    CUDA_ERROR_INVALID_VALUE = 1
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
    CU_EVENT_DISABLE_TIMING = 2
    CU_TENSOR_MAP_INTERLEAVE_NONE = 0
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
    CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11
    CU_STREAM_LEGACY = 1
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
cdef Vendor vendor = Vendor.NO_VENDOR
cdef object make_error, use_device


def connect(address_of, error, activate_device):
    """Fetch the function pointers. Nothing in the core may launch before this."""
    cdef Driver table
    # In the order of the struct.
    names = ("cuLaunchKernelEx cuCtxGetCurrent cuCtxGetDevice cuPointerGetAttribute cuTensorMapEncodeTiled "
             "cuTensorMapEncodeIm2col cuEventCreate cuEventRecord cuEventDestroy cuStreamWaitEvent "
             "cuStreamSynchronize cuStreamIsCapturing cuGraphExecKernelNodeSetParams cuGraphLaunch")
    for index, name in enumerate(names.split()):
        (<size_t*>&table)[index] = address_of(name)
    set_driver(&table, Vendor.NVIDIA, error, activate_device)


cdef set_driver(Driver* table, Vendor owner, error, activate_device):
    """A process has one vendor: what has been loaded for the first would be launched through the second's functions."""
    global cu, vendor, make_error, use_device
    if vendor not in (Vendor.NO_VENDOR, owner):
        raise RuntimeError(f"fastlaunch already uses an {Vendor(vendor).name} GPU in this process")
    cu, vendor, make_error, use_device = table[0], owner, error, activate_device


cpdef Vendor connected_vendor() noexcept:
    return vendor


cdef inline bint is_amd() noexcept:
    return vendor == Vendor.AMD


cdef inline const Driver* cuda_api() noexcept nogil:
    return &cu


cdef int fail(int status, what) except -1:
    raise make_error(status, what)


cdef inline int check(int status, what) except -1:
    return fail(status, what) if unlikely(status != 0) else 0


cdef int ensure_context(int device) except -1:
    """Give a thread that has made no CUDA call yet the primary context of `device`. Return 1 if it had none."""
    cdef void* context = NULL
    if cu.cuCtxGetCurrent(&context) != 0 or context == NULL:  # it fails until CUDA has been initialised
        use_device(device)
    return context == NULL


cdef int order_streams(void* first, void* then) except -1:
    """Make the stream `then` wait for what is queued on the stream `first`."""
    cdef void* event
    cdef int status
    with nogil:
        status = cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING)
        if status == 0:
            status = cu.cuEventRecord(event, first)
            if status == 0:
                status = cu.cuStreamWaitEvent(then, event, 0)
            cu.cuEventDestroy(event)
    return check(status, "ordering two streams")


def cuda_layout():
    """Sizes, offsets and constants as declared here, by the C expression that gives each with cuda.h."""
    cdef LaunchConfig config
    cdef LaunchAttribute entry
    cdef KernelNodeParams node
    return {
        "sizeof(CUlaunchConfig)": sizeof(config),
        "offsetof(CUlaunchConfig, blockDimX)": <char*>config.block - <char*>&config,
        "offsetof(CUlaunchConfig, sharedMemBytes)": <char*>&config.shared - <char*>&config,
        "offsetof(CUlaunchConfig, hStream)": <char*>&config.stream - <char*>&config,
        "offsetof(CUlaunchConfig, attrs)": <char*>&config.attributes - <char*>&config,
        "offsetof(CUlaunchConfig, numAttrs)": <char*>&config.attribute_count - <char*>&config,
        "sizeof(CUlaunchAttribute)": sizeof(entry),
        "offsetof(CUlaunchAttribute, value)": <char*>entry.value - <char*>&entry,
        "sizeof(CUDA_KERNEL_NODE_PARAMS)": sizeof(node),
        "offsetof(CUDA_KERNEL_NODE_PARAMS, gridDimX)": <char*>node.grid - <char*>&node,
        "offsetof(CUDA_KERNEL_NODE_PARAMS, sharedMemBytes)": <char*>&node.shared - <char*>&node,
        "offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams)": <char*>&node.params - <char*>&node,
        "sizeof(CUtensorMap)": TENSOR_MAP_BYTES,
        "CUDA_ERROR_INVALID_VALUE": CUDA_ERROR_INVALID_VALUE,
        "CU_POINTER_ATTRIBUTE_DEVICE_POINTER": CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        "CU_EVENT_DISABLE_TIMING": CU_EVENT_DISABLE_TIMING,
        "CU_TENSOR_MAP_INTERLEAVE_NONE": CU_TENSOR_MAP_INTERLEAVE_NONE,
        "CU_TENSOR_MAP_L2_PROMOTION_L2_128B": CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        "CU_TENSOR_MAP_DATA_TYPE_TFLOAT32": CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
    }
