# Keep a launch in order with the streams of other libraries' arrays.

cdef void* stream_of(home) except? NULL:
    cdef size_t stream = read_unsigned(home if isinstance(home, int) else home())
    return <void*>stream if stream != CU_STREAM_LEGACY else NULL


cdef int fire_in_order(Target target, LaunchConfig* config, void** params, Request* request,
                       Py_ssize_t start) except -1:
    """Launch after the work on the arrays' own streams, and before whatever those are given next.

    The arrays are what the frame holds from `start` on.
    """
    cdef Placed placed = <Placed>request.placed if request.placed != NULL else None
    cdef PyObject** pointers = <PyObject**>request.frame.held.data + start
    cdef Py_ssize_t i, count = 0, total = request.frame.held.size - start
    cdef void** others = <void**>alloca(total * sizeof(void*))
    cdef void* own = config.stream if <size_t>config.stream != CU_STREAM_LEGACY else NULL
    cdef bint must_wait = False, chosen = placed is not None and placed.chosen
    cdef int status
    last = placed.home if placed is not None else None
    for i in range(total):
        home = (<Pointer>pointers[i]).home
        must_wait |= (<Pointer>pointers[i]).hidden_stream
        if home is not last and not (chosen and callable(home)):
            last = home
            others[count] = stream_of(home)
            if others[count] != own and (count == 0 or others[count] != others[count - 1]):
                order(others[count], own)
                count += 1
    fire(target, config, params)
    for i in range(count):
        order(own, others[i])
    if must_wait and not chosen:
        with nogil:
            status = cu.cuStreamSynchronize(own)
        check(status, "cuStreamSynchronize")
    return 0
