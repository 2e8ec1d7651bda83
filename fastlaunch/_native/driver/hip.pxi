# AMD's HIP runtime, behind the core's table of driver functions.
#
# Only the drop-in runs on it, and Triton's own driver does everything cold. So the table needs the launch and the
# pointer query, and every other entry refuses.

cdef enum:
    HIP_ERROR_INVALID_VALUE = 1
    HIP_ERROR_NOT_SUPPORTED = 801
    HIP_POINTER_ATTRIBUTE_DEVICE_POINTER = 3

# The function, the grid, the block, the shared memory, the stream, the parameters and `extra`. The cooperative call has
# no `extra`, and ignores it.
ctypedef int (*HipLaunch)(void*, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, void*, void**,
                          void**) noexcept nogil


cdef struct HipRuntime:
    HipLaunch hipModuleLaunchKernel
    HipLaunch hipModuleLaunchCooperativeKernel
    int (*hipPointerGetAttribute)(void*, int, uint64_t) noexcept nogil
    int (*hipGetLastError)() noexcept nogil


cdef HipRuntime hip


def connect_hip(address_of, error):
    """Like `connect`."""
    cdef Driver table
    cdef size_t index
    names = "hipModuleLaunchKernel hipModuleLaunchCooperativeKernel hipPointerGetAttribute hipGetLastError"
    for index, name in enumerate(names.split()):  # in the order of the struct
        (<size_t*>&hip)[index] = address_of(name)
    for index in range(sizeof(table) // sizeof(size_t)):
        (<size_t*>&table)[index] = <size_t>hip_refuse
    table.cuLaunchKernelEx, table.cuPointerGetAttribute = hip_launch, hip_device_pointer
    table.cuCtxGetCurrent = hip_context
    set_driver(&table, Vendor.AMD, error, None)


cdef int hip_refuse() noexcept nogil:
    return HIP_ERROR_NOT_SUPPORTED


cdef int hip_context(void** context) noexcept nogil:
    """A thread needs none, and so always counts as having one."""
    context[0] = &hip
    return 0


cdef int hip_launch(const LaunchConfig* config, void* function, void** params, void** extra) noexcept nogil:
    """The only attribute that a launch can have makes it cooperative."""
    cdef HipLaunch entry = hip.hipModuleLaunchCooperativeKernel if config.attribute_count else hip.hipModuleLaunchKernel
    return entry(function, config.grid[0], config.grid[1], config.grid[2], config.block[0], config.block[1],
                 config.block[2], config.shared, config.stream, params, extra)


cdef int hip_device_pointer(void* out, int _attribute, uint64_t address) noexcept nogil:
    """As in Triton, only one error refuses the pointer, and it is cleared so that torch does not find it later."""
    if hip.hipPointerGetAttribute(out, HIP_POINTER_ATTRIBUTE_DEVICE_POINTER, address) != HIP_ERROR_INVALID_VALUE:
        return 0
    hip.hipGetLastError()
    return CUDA_ERROR_INVALID_VALUE


def hip_constants():
    """As declared here, by their names in hip_runtime_api.h."""
    return {
        "hipErrorInvalidValue": HIP_ERROR_INVALID_VALUE,
        "hipErrorNotSupported": HIP_ERROR_NOT_SUPPORTED,
        "HIP_POINTER_ATTRIBUTE_DEVICE_POINTER": HIP_POINTER_ATTRIBUTE_DEVICE_POINTER,
    }
