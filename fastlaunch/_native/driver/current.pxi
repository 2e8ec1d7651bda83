# The calling thread's device and stream: torch's once it is imported, else the CUDA context's and stream 0.
#
# As in Triton, torch's device picks the kernel and the stream, and a context that the thread has is left in place. The
# two can differ: on leaving a device guard for a device that has no context yet, torch only notes the device.

ctypedef int (*StreamGetter)(int, void**) noexcept
ctypedef int (*DeviceGetter)(signed char*) noexcept

cdef StreamGetter native_stream = NULL
cdef DeviceGetter native_device = NULL
cdef object python_device = None, python_stream = None, stream_scope = None
cdef bint framework_is_known = False, context_tells_device = False
cdef object modules = sys.modules


def follow_framework(device, stream, switch_stream, size_t stream_address, size_t device_address=0,
                     bint has_one_device=False):
    """Take the device and the stream from a framework.

    The addresses, 0 if there is none, are C functions that give the same answers as `stream` and `device`. When one
    reports a failure the Python function is asked, and raises the framework's own error.
    """
    global python_device, python_stream, stream_scope, native_stream, native_device
    global framework_is_known, context_tells_device
    python_device, python_stream, stream_scope = device, stream, switch_stream
    native_stream, native_device = <StreamGetter>stream_address, <DeviceGetter>device_address
    context_tells_device = device is None or has_one_device
    framework_is_known = True


cdef int look_for_torch() except -1:
    if not framework_is_known and "torch" in <dict>modules:
        getters = torch_private.current_getters()
        if getters is not None:
            follow_framework(*getters)
    return 0


cdef inline int current_device() except -1:
    """The thread has a context afterwards. That is five times as quick to ask as torch."""
    cdef int device
    cdef signed char narrow
    if unlikely(cuda_api().cuCtxGetDevice(&device) != 0):
        return device_of_new_thread()
    if likely(context_tells_device):
        return device
    return narrow if likely(native_device != NULL and native_device(&narrow) == 0) else ask_for_device(device)


cdef int ask_for_device(int without_framework) except -1:
    look_for_torch()
    return python_device() if python_device is not None else without_framework


cdef int device_of_new_thread() except -1:
    cdef int device = ask_for_device(0)  # torch refuses a forked child here
    ensure_context(device)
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
