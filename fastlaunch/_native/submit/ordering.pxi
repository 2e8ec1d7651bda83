# Keep a launch in order with the producer streams of other libraries' arrays, which are in the frame's `to_order`.

cdef void* resolve_stream(producer_stream) except? NULL:
    if producer_stream is cupy_stream:
        return unalias(<void*>current_cupy_stream())
    cdef size_t stream = read_unsigned(producer_stream if isinstance(producer_stream, int) else producer_stream())
    return unalias(<void*>stream)


cdef inline void* unalias(void* stream) noexcept:
    """The legacy stream has two names."""
    return stream if <size_t>stream != CU_STREAM_LEGACY else NULL


cdef inline bint has_explicit_stream(Request* request) noexcept:
    return request.overrides != NULL and (<LaunchOverrides>request.overrides).stream_is_explicit


cdef bint can_order(void* producer, void* own, name) except -1:
    """No event may cross the edge of a capture. A captured launch does not run now, and so has nothing to wait for."""
    if is_capturing(own):
        return is_capturing(producer)
    if is_capturing(producer):
        raise RuntimeError(f"{name}: an array's stream is being captured, and the stream of the launch is not: "
                           "launch on the capturing stream")
    return True


cdef Py_ssize_t wait_for_producers(Request* request, void** others, name) except -1:
    """Before the launch. `others` has room for a stream per Pointer, and gets those waited for. Returns how many."""
    cdef PyObject** pointers = <PyObject**>request.frame.to_order.data
    cdef Py_ssize_t i, count = 0
    cdef void* own = unalias(request.stream)
    last = (<LaunchOverrides>request.overrides).producer_stream if request.overrides != NULL else None
    for i in range(request.frame.to_order.size):
        producer = (<Pointer>pointers[i]).producer_stream
        if producer is not last and not (has_explicit_stream(request) and callable(producer)):
            last = producer
            others[count] = resolve_stream(producer)
            if (others[count] != own and (count == 0 or others[count] != others[count - 1])
                    and can_order(others[count], own, name)):
                order_streams(others[count], own)
                count += 1
    return count


cdef int make_producers_wait(Request* request, void** others, Py_ssize_t count) except -1:
    """After the launch."""
    cdef PyObject** pointers = <PyObject**>request.frame.to_order.data
    cdef void* own = unalias(request.stream)
    cdef bint host_must_wait = False
    cdef Py_ssize_t i
    cdef int status
    for i in range(count):
        order_streams(own, others[i])
    for i in range(request.frame.to_order.size):
        host_must_wait |= (<Pointer>pointers[i]).host_must_wait
    if host_must_wait and not has_explicit_stream(request) and not is_capturing(own):
        with nogil:
            status = cuda_api().cuStreamSynchronize(own)
        check(status, "cuStreamSynchronize")
    return 0
