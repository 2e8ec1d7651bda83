# A graphed function's warm half: sort the call by its arguments, then replay it, record it or make it plainly.

cdef enum:
    MAX_SITES = 1024
    KEYED_DEPTH = 3  # of nested arguments
    KEYED_ITEMS = 64  # of each
    TIMED_REPLAYS = 8  # of each site
    PLAIN_CALLS_PER_CREDIT = 32  # a replay earns one


cdef extern from "<dlfcn.h>":
    """
    static __thread const uint64_t* thread_dispatch_keys;
    """
    const uint64_t* thread_dispatch_keys  # where torch keeps those that this thread includes and excludes
    void* dlsym(void* library, const char* name)


cdef object NO_REPLAY = object()
cdef str LOCK_IS_BUSY = "a lock that it takes is held"
cdef tuple mode_getters = ()
cdef object count_function_modes
cdef void* torch_library
cdef bytes dispatch_keys_symbol
cdef double saved_by_replays = 0


def configure_replayers(tuple getters not None, count_modes, size_t library, bytes keys_symbol not None):
    """Each getter gives an object that lives for good, such as a bool or a dtype.

    The library has a thread-local variable of that name, which tells apart all modes that the getters do not.
    """
    global mode_getters, count_function_modes, torch_library, dispatch_keys_symbol
    mode_getters, count_function_modes = getters, count_modes
    torch_library, dispatch_keys_symbol = <void*>library, keys_symbol
    start_watching_guards()


def seconds_saved_by_replays():
    return saved_by_replays


cpdef bint has_hooks() except -1:
    refresh_process()
    return has_launch_hooks() or process_state().has_stages_hook


@cython.final
cdef class Site(Entry):
    """The calls whose arguments look alike, under the same modes of torch's. Its recordings tell them apart."""

    cdef public list recordings
    cdef public object reason  # why a call that no recording fits is made plainly; None while warming up
    cdef public long long wait  # how many such calls to make before trying to record again
    cdef public int failures  # recordings since the last replay
    cdef public int pauses  # how often it has been given up
    cdef readonly long long replays
    cdef readonly double plain_seconds, replay_seconds  # the least host time seen; 0 if none has been

    def __cinit__(self):
        self.recordings = []


cdef class Replayer(Callable):
    """The base of `FunctionGraph`. A site begins with `warm_ups` plain calls. `strangers` new ones may come in a row.

    `fallback` is called in place of the function when there is a reason not to replay.

    `host` is a weak reference to the module in whose dict it is put, if any. A copy of that module has it too, and is
    given to `forward_of_copy`, which says what to call instead.
    """

    cdef public object fallback, host, forward_of_copy
    cdef public double credit  # in replays; see `FunctionGraph`
    cdef readonly Counters counters
    cdef bint strict
    cdef Table table
    cdef Py_ssize_t warm_ups, most_strangers, strangers
    cdef list last_outlines  # of a stranger's arguments
    cdef object why_strange

    def __init__(self, function, Counters counters not None, bint strict, Py_ssize_t warm_ups, Py_ssize_t strangers):
        self.subject = self.fallback = function
        self.counters, self.strict, self.warm_ups, self.most_strangers = counters, strict, warm_ups, strangers
        self._forget()

    def _forget(self):
        self.table, self.strangers, self.last_outlines = Table(), 0, []

    def _sites(self):
        return self.table.entries()

    def _call_plainly(self, Site site not None, tuple args not None, dict kwargs not None):
        values, names = args + tuple(kwargs.values()), tuple(kwargs)
        cdef Call call = call_of(values, names)
        return call_plainly(self, site, &call, site.reason)

    # A subclass supplies these.

    def _record(self, site, args, kwargs):
        """Make the call, which none of the site's recordings fits, and return its result."""
        raise NotImplementedError

    def _build(self, site, recording, inputs, addresses, stream):
        """A new Executable of the recording, or the reason why there is none."""
        raise NotImplementedError

    def _describe_strangers(self, changing):
        """The reason for plain calls. `changing` has the position or the keyword of each argument that differs."""
        raise NotImplementedError

    def _refuse(self, reason):
        """Raise, as `strict` asks."""
        raise NotImplementedError

    def _suspend_modes(self):
        """torch has function modes. A word that stands for them, and a callback that ends their suspension."""
        raise NotImplementedError

    cdef object call(self, Call* call):
        cdef Site site = None
        cdef Frame* frame
        if unlikely(self.table is None):
            raise TypeError("the graph has no function")
        if self.host is not None:
            caller = variable_of_caller("self")  # torch does not pass the module along
            if caller is not self.host() and getattr(caller, "_compiled_call_impl", None) is self:
                return forward(self.forward_of_copy(caller), NULL, call)
        if unlikely(is_intercepted()):  # part of another graph's recording
            return forward(self.subject, NULL, call)
        modes, resume_modes = self._suspend_modes() if unlikely(count_function_modes() != 0) else (0, None)
        frame = acquire_frame()
        try:
            put_word(&frame.key, modes)
            site = site_of(self, call, frame)
            if site.recordings:
                result = try_replays(self, site, call, frame)
                if likely(result is not NO_REPLAY):
                    return result
        except NotNow as obstacle:
            reason = obstacle.args[0]
        else:
            reason = None
        finally:
            release_frame(frame)
            if resume_modes is not None:
                resume_modes()
        if reason is None and site.wait <= 0:
            return self._record(site, positional_of(call), keywords_of(call))
        site.wait -= reason is None
        return call_plainly(self, site, call, reason or site.reason)


class NotNow(Exception):
    """A recording may fit, but this call cannot be replayed."""


cdef object call_plainly(Replayer self, Site site, Call* call, reason):
    """With no reason, this is a warm-up."""
    if reason is None:
        self.counters.misses += 1
    elif self.strict and reason is not LOCK_IS_BUSY:
        self._refuse(reason)
    else:
        self.counters.leave(reason)
    self.credit += 1.0 / PLAIN_CALLS_PER_CREDIT
    if reason is not None:
        return forward(self.fallback if reason is not LOCK_IS_BUSY else self.subject, NULL, call)
    cdef double start = seconds()
    result = forward(self.subject, NULL, call)
    site.plain_seconds = least(site.plain_seconds, seconds() - start)
    return result


cdef inline double least(double known, double time) noexcept:
    return time if known == 0 or time < known else known


cdef Site site_of(Replayer self, Call* call, Frame* frame):
    global thread_dispatch_keys
    cdef Py_ssize_t i
    if unlikely(thread_dispatch_keys == NULL):
        thread_dispatch_keys = <const uint64_t*>dlsym(torch_library, dispatch_keys_symbol)
    put_bytes(&frame.key, thread_dispatch_keys, 16)
    for getter in mode_getters:
        mode = getter()
        put_word(&frame.key, <size_t><PyObject*>mode)
    put_word(&frame.key, call.positional << 32 | call.keywords)
    for i in range(call.keywords):
        key_constant(frame, call.names[i], 0)
    for i in range(call.positional + call.keywords):
        key_outline(frame, call.values[i], 0)
    cdef PyObject* found = look_up(<PyObject*>self.table, &frame.key)
    if likely(found != NULL):
        self.strangers = 0
        return <Site>found
    cdef Site site = Site.__new__(Site)
    self.strangers += 1
    site.wait = self.warm_ups
    if self.strangers == self.most_strangers:
        self.last_outlines = outlines_of(call)
    elif self.strangers == self.most_strangers + 1:
        changing = [outline[0] for outline in outlines_of(call) if outline not in self.last_outlines]
        self.why_strange = self._describe_strangers(changing)
    if self.strangers > self.most_strangers:
        site.reason = self.why_strange
    if self.table.size >= MAX_SITES:
        self.table.refill([kept for kept in self.table.entries() if (<Site>kept).recordings])
    self.table.put(&frame.key, site)
    return site


cdef list outlines_of(Call* call):
    """Each argument's position or keyword, and its part of the key."""
    cdef Frame* frame = acquire_frame()
    outlines = []
    try:
        for i, name in enumerate([*range(call.positional), *keywords_of(call)]):
            frame.key.size = 0
            key_outline(frame, call.values[i], 0)
            outlines.append((name, as_bytes(&frame.key)))
        return outlines
    finally:
        release_frame(frame)


cdef int key_outline(Frame* frame, PyObject* value, int depth) except -1:
    """Types, sizes and plain values. The guards decide whether a recording fits, so this may leave anything out."""
    cdef TensorShape shape
    cdef Py_ssize_t i, position = 0
    cdef PyObject* part
    put_word(&frame.key, <size_t>Py_TYPE(value))
    if is_small_int(value) or Py_TYPE(value) in (&PyFloat_Type, &PyUnicode_Type) or type(<object>value) is bool:
        key_constant(frame, value, 0)
    elif is_tensor(value):
        if is_dense(value) and try_tensor_shape(value, &shape):
            put_word(&frame.key, tensor_dtype(value) | shape.device_type << 8)
            put_bytes(&frame.key, shape.sizes, 8 * shape.rank)
    elif depth < KEYED_DEPTH and isinstance(<object>value, (tuple, list)):
        put_word(&frame.key, Py_SIZE(value))
        for i in range(min(Py_SIZE(value), KEYED_ITEMS)):
            key_outline(frame, items(value)[i], depth + 1)
    elif depth < KEYED_DEPTH and Py_TYPE(value) == &PyDict_Type and PyDict_GET_SIZE(value) <= KEYED_ITEMS:
        while PyDict_Next(value, &position, NULL, &part):
            key_outline(frame, part, depth + 1)
    return 0


cdef object try_replays(Replayer self, Site site, Call* call, Frame* frame):
    cdef double start = seconds() if site.replays < TIMED_REPLAYS else 0
    cdef int capturing = 0, device = current_device()
    cdef void* stream
    if unlikely(has_hooks()):
        raise NotNow("Triton has launch hooks")
    current_stream(device, &stream)
    if unlikely(cuda_api().cuStreamIsCapturing(stream, &capturing) != 0 or capturing):
        raise NotNow("the stream is already capturing")
    for recording in site.recordings:
        if (<Replay>recording).locks:
            result = try_replay_with_locks(self, site, <Replay>recording, call, frame, device, stream)
        else:
            result = try_replay(self, site, <Replay>recording, call, frame, device, stream)
        if result is not NO_REPLAY:
            if start:
                site.replay_seconds = least(site.replay_seconds, seconds() - start)
            return result
    return NO_REPLAY


cdef object try_replay_with_locks(Replayer self, Site site, Replay recording, Call* call, Frame* frame, int device,
                                  void* stream):
    """To wait for one while holding another could deadlock where the function does not. So the wait is short."""
    cdef Py_ssize_t taken = 0
    try:
        for lock in recording.locks:
            if not lock.acquire(True, 0.002):
                raise NotNow(LOCK_IS_BUSY)
            taken += 1
        return try_replay(self, site, recording, call, frame, device, stream)
    finally:
        while taken:
            taken -= 1
            recording.locks[taken].release()


cdef object try_replay(Replayer self, Site site, Replay recording, Call* call, Frame* frame, int device, void* stream):
    global saved_by_replays
    cdef uint64_t* addresses = <uint64_t*>alloca(8 * (recording.region_count + len(recording.allocations)))
    if not match_replay(recording, call.values, device, frame, addresses):
        return NO_REPLAY
    cdef Executable executable
    for executable in recording.executables:
        if likely(executable.serves(stream, addresses)):
            break
    else:
        executable = build_executable(self, site, recording, frame, addresses, stream)
    recording.used_at = executable.used_at = next_tick()
    result = run_replay(recording, executable, frame, addresses)
    site.replays, site.failures, site.wait, site.reason = site.replays + 1, 0, 0, None
    saved_by_replays += max(site.plain_seconds - site.replay_seconds, 0) if site.replays > TIMED_REPLAYS else 0
    self.credit += 1
    self.counters.fast += 1
    self.counters.kernels += recording.kernels
    return result


cdef Executable build_executable(Replayer self, Site site, Replay recording, Frame* frame, uint64_t* addresses,
                                 void* stream):
    cdef PyObject** end = <PyObject**>frame.held.data + frame.held.size - len(recording.operands)
    inputs = as_tuple(end - recording.input_count, recording.input_count)
    built = self._build(site, recording, inputs, [addresses[i] for i in range(recording.region_count)], <size_t>stream)
    if type(built) is not Executable:
        raise NotNow(built)
    return built
