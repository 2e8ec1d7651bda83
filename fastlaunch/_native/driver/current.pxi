# The calling thread's device and stream: torch's once it is imported, else the CUDA context's and stream 0.

ctypedef int (*StreamGetter)(int, void**) noexcept

cdef StreamGetter native_stream = NULL
cdef object python_device = None, python_stream = None, stream_scope = None
cdef bint framework_is_known = False
cdef object modules = sys.modules


def follow_framework(device, stream, switch_stream, size_t stream_address):
    """Take the device and the stream from a framework.

    The address, 0 if there is none, is a C function that gives the same answers as `stream`. When it reports a
    failure `stream` is asked, and raises the framework's own error.
    """
    global python_device, python_stream, stream_scope, native_stream, framework_is_known
    python_device, python_stream, stream_scope = device, stream, switch_stream
    native_stream = <StreamGetter>stream_address
    framework_is_known = True


cdef int look_for_torch() except -1:
    if not framework_is_known and "torch" in <dict>modules:
        getters = torch_private.current_getters()
        if getters is not None:
            follow_framework(*getters)
    return 0


cdef inline int current_device() except -1:
    """The thread has a context afterwards. torch sets it with its device, and it is five times as quick to ask."""
    cdef int device
    return device if likely(cuda_api().cuCtxGetDevice(&device) == 0) else device_of_new_thread()


cdef int device_of_new_thread() except -1:
    look_for_torch()
    cdef int device = python_device() if python_device is not None else 0  # torch refuses a forked child here
    ensure_context(device)
    check(cuda_api().cuCtxGetDevice(&device), "cuCtxGetDevice")
    return device


cdef inline int current_stream(int device, void** stream) except -1:
    if likely(native_stream != NULL and native_stream(device, stream) == 0):
        return 0
    return ask_for_stream(device, stream)


cdef int ask_for_stream(int device, void** stream) except -1:
    look_for_torch()
    stream[0] = <void*><size_t>python_stream(device) if python_stream is not None else NULL
    return 0


def get_device():
    look_for_torch()
    return python_device() if python_device is not None else current_device()


def get_stream(device=None):
    cdef void* stream
    current_stream(get_device() if device is None else device, &stream)
    return <size_t>stream


def on_stream(stream):
    """A context manager that makes `stream` the framework's current one."""
    look_for_torch()
    if stream_scope is None:
        raise RuntimeError("only a torch with CUDA has a current stream to switch")
    return stream_scope(stream)
