# A prepared kernel's launch, packed once.

@cython.final
cdef class PerLaunch:
    """What Triton looks at on each launch of a kernel, whatever the arguments."""

    cdef list pre_run_hooks
    cdef tuple configs  # the ones that the autotuners chose
    cdef dict used  # the kernel's `used_global_vals`; None if there are none
    cdef Globals globals
    cdef uint64_t settings

    def __init__(self, kernel, tuple configs not None):
        self.pre_run_hooks, self.used, self.configs = kernel.pre_run_hooks, kernel.used_global_vals or None, configs
        refresh_process()
        self.globals, self.settings = Globals(), process_state().settings

    cdef inline bint has_work(self) except -1:
        """Whether Triton would do more than repeat the launch. Raises its error if a global has changed."""
        if self.used is not None:
            self.globals.check(<PyObject*>self.used)
        if Py_SIZE(<PyObject*>self.configs) and self.has_config_hook():
            return True
        refresh_process()
        return (Py_SIZE(<PyObject*>self.pre_run_hooks) != 0 or process_state().has_stages_hook
                or process_state().settings != self.settings or has_launch_hooks())

    cdef bint has_config_hook(self) except -1:
        for config in self.configs:
            if config.pre_hook is not None:
                return True
        return False


@cython.final
cdef class Bound(Callable):
    """What `bind` gives. Until `_repeat` is called, each call is a whole launch."""

    cdef Handle handle
    cdef tuple values, names
    cdef Unchanged arrays  # None if none can change
    cdef Packed packed  # None if there is more to each launch than the driver call
    cdef PerLaunch per_launch  # None for a loaded binary
    cdef object producer_stream  # if not None, gives the stream
    cdef bint has_stream, has_workspace
    cdef object keep  # owns what the values point to
    cdef object __weakref__

    def __init__(self, Handle handle not None, grid, tuple args not None, dict kwargs not None, Unchanged arrays, keep):
        self.handle, self.grid, self.arrays, self.keep = handle, grid, arrays, keep
        self.values, self.names = args + tuple(kwargs.values()), tuple(kwargs)
        self.has_stream = kwargs.get("stream") is not None and handle._takes("stream")
        self.has_workspace = kwargs.get("workspace") is not None and handle._takes("workspace")
        check_open(handle)

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        if self.handle.closed:
            return self
        cdef Call call = call_of(self.values, self.names)
        return self.handle._bind_copies(self.grid, positional_of(&call), keywords_of(&call), self.keep, memo)

    cdef object call(self, Call* call):
        cdef LaunchConfig config
        cdef Packed packed = self.packed  # keeps the binary loaded even if another thread closes the handle
        if unlikely(call.positional or call.keywords or self.handle.closed):
            self.refuse()
        if self.arrays is not None:
            self.arrays.check()
        if unlikely(packed is None or (self.per_launch is not None and self.per_launch.has_work())
                    or is_intercepted()):
            return self.invoke(None)
        config = packed.config
        if not self.has_stream:
            current_stream(packed.spec.device, &config.stream)
            if unlikely(self.producer_stream is not None):
                if is_capturing(config.stream):
                    return self.invoke(None)
                config.stream = resolve_stream(self.producer_stream)
        notice_capture(packed.spec, config.stream)
        call_driver(packed.spec, &config, packed.packing.params)
        self.handle.counters.fast += 1

    cdef int refuse(self) except -1:
        check_open(self.handle)
        raise TypeError(f"{self.handle.name}: a bound launch takes no arguments")

    cdef object invoke(self, on_capture):
        cdef Call call = call_of(self.values, self.names)
        return invoke(self.handle, <PyObject*>self.grid, &call, <PyObject*>on_capture)

    def _rehearse(self):
        """Do all of a launch but the driver's call. Returns it as a Packed, or None if the grid is empty."""
        cdef list caught = []
        fast = self.handle.counters.fast
        self.invoke(caught.append)
        self.handle.counters.fast -= self.handle.counters.fast > fast  # that was no launch
        return caught[0] if caught else None

    def _repeat(self, Packed packed not None, PerLaunch per_launch):
        """Make later calls repeat the packed launch, unless it needs new scratch or has streams to order."""
        if packed.spec.profile_scratch is not None or (packed.spec.has_scratch and not self.has_workspace):
            return
        producer_streams = set()
        for _, array, _, _ in packed.arrays:
            if type(array) is not Pointer:
                producer_streams.add(None)
            elif (<Pointer>array).producer_stream is not None:
                producer_streams.add((<Pointer>array).producer_stream)
        if (not self.handle.closed and all([stream is None or callable(stream) for stream in producer_streams])
                and (self.has_stream or len(producer_streams) <= 1)):
            self.packed, self.per_launch, self.producer_stream = packed, per_launch, next(iter(producer_streams), None)

    def _forget(self):
        """Let go of the binary."""
        self.packed = None
