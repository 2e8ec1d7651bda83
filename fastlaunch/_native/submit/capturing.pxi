# Notice stream captures that others have begun.

cdef enum:
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906


cdef inline bint is_capturing(void* stream) except -1:
    """The legacy stream cannot capture, so the driver is not asked about it."""
    return <size_t>stream > CU_STREAM_LEGACY and ask_if_capturing(stream)


cdef bint ask_if_capturing(void* stream) except -1:
    """The legacy stream counts as capturing while any blocking stream is."""
    cdef int state = 0, status = cuda_api().cuStreamIsCapturing(stream, &state)
    if unlikely(status == CUDA_ERROR_INVALID_CONTEXT):  # a bound launch may be a thread's first call
        current_device()
        status = cuda_api().cuStreamIsCapturing(stream, &state)
    if unlikely(status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT):
        return True
    check(status, "cuStreamIsCapturing")
    return state != 0


cdef inline bint current_stream_is_capturing() except -1:
    cdef void* stream
    current_stream(current_device(), &stream)
    return is_capturing(stream)


def may_be_capturing():
    """Whether there is any sign of a capture: on torch's or CuPy's current stream, or on any blocking stream."""
    if current_stream_is_capturing() or ask_if_capturing(NULL):
        return True
    return hasattr(sys.modules.get("cupy.cuda"), "get_current_stream") and is_capturing(<void*>current_cupy_stream())


cdef inline int notice_capture(LaunchSpec spec, void* stream) except -1:
    """Before a launch on the stream."""
    if <size_t>stream > CU_STREAM_LEGACY and spec.on_stream_capture is not None and ask_if_capturing(stream):
        report_capture(spec)
    return 0


cdef int report_capture(LaunchSpec spec) except -1:
    callback = spec.on_stream_capture
    if callback is not None:  # another thread may have been first
        callback()
    spec.on_stream_capture, spec.has_prelude = None, spec.has_scratch
    return 0
