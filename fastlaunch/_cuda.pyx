"""The driver functions that the warm path calls through pointers. Everything cold is in `fastlaunch.gpu`."""

cdef object make_error, use_device


def connect(address_of, error, activate_device):
    """Fetch the function pointers. Nothing in the core may launch before this."""
    global make_error, use_device
    make_error, use_device = error, activate_device
    # In the order of the struct.
    names = ("cuLaunchKernelEx cuCtxGetCurrent cuCtxGetDevice cuPointerGetAttribute cuTensorMapEncodeTiled "
             "cuTensorMapEncodeIm2col cuEventCreate cuEventRecord cuEventDestroy cuStreamWaitEvent "
             "cuStreamSynchronize cuStreamIsCapturing cuGraphExecKernelNodeSetParams cuGraphLaunch")
    for index, name in enumerate(names.split()):
        (<size_t*>&cu)[index] = address_of(name)


cdef int fail(int status, what) except -1:
    raise make_error(status, what)


cdef int activate(int device) except -1:
    use_device(device)
    return 0


cdef int order(void* first, void* then) except -1:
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


def layout():
    """Sizes, offsets and constants as declared here, by the C expression that gives each with cuda.h."""
    cdef LaunchConfig config
    cdef LaunchAttribute attribute
    cdef KernelNodeParams node
    return {
        "sizeof(CUlaunchConfig)": sizeof(config),
        "offsetof(CUlaunchConfig, blockDimX)": <char*>config.block - <char*>&config,
        "offsetof(CUlaunchConfig, sharedMemBytes)": <char*>&config.shared - <char*>&config,
        "offsetof(CUlaunchConfig, hStream)": <char*>&config.stream - <char*>&config,
        "offsetof(CUlaunchConfig, attrs)": <char*>&config.attributes - <char*>&config,
        "offsetof(CUlaunchConfig, numAttrs)": <char*>&config.attribute_count - <char*>&config,
        "sizeof(CUlaunchAttribute)": sizeof(attribute),
        "offsetof(CUlaunchAttribute, value)": <char*>attribute.value - <char*>&attribute,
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
