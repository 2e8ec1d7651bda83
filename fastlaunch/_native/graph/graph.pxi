# A graphed function's warm half: key the arguments, then replay, record or call the function as it is.

cdef enum:
    TENSOR_TAG = 255  # beyond the tags of constants
    CONTAINER_TAG = 254
    MAX_TENSORS = 1 << 16
    MAX_KEYS = 1024  # seen, recorded or refused
    REPLAYS_PER_RECORDING = 16  # what a recording costs, in credit
    PLAIN_CALLS_PER_REPLAY = 64  # so that credit comes back, slowly, even without replays

CHANGING = "its arguments or outside tensors keep changing"


@cython.final
cdef class Known(Entry):
    """A key that has been seen. It may have a recording, or a reason why it has none."""

    cdef Recording recording
    cdef object refusal
    cdef uint64_t used


cdef struct Span:
    uint64_t start, end
    Py_ssize_t index


cdef class Replayer(Callable):
    """A subclass supplies `_record` and `_refuse`."""

    cdef object grad_enabled, autocast_enabled
    cdef tuple values  # types that are keyed by value
    cdef bint strict
    cdef public bint blocked
    cdef Counters counters
    cdef Table table
    cdef Py_ssize_t most, strangers  # recordings to keep; new keys in a row
    cdef long long credit
    cdef uint64_t clock

    def __init__(self, function, Counters counters not None, bint strict, Py_ssize_t most, grad_enabled,
                 autocast_enabled, tuple values not None):
        self.subject, self.counters, self.strict, self.most = function, counters, strict, most
        self.grad_enabled, self.autocast_enabled, self.values = grad_enabled, autocast_enabled, values
        self.release()

    def release(self):
        """Drop every recording."""
        self.table, self.strangers, self.credit = Table(), 0, full_credit(self)

    @property
    def recordings(self):
        """How many are kept."""
        return len(recorded(self))

    cdef object call(self, Call* call):
        if self.table is None:
            raise TypeError("the graph has no function")
        if is_intercepted():  # part of another graph's recording
            return forward(self.subject, NULL, call)
        if (cuda_api().cuGraphLaunch == NULL or self.blocked) and (reason := self._start()) is not None:
            return call_plainly(self, call, reason)
        if has_launch_hooks():
            return call_plainly(self, call, "launch hooks are set")
        cdef int capturing = 0, device = current_device()
        cdef void* stream
        current_stream(device, &stream)
        if cuda_api().cuStreamIsCapturing(stream, &capturing) != 0 or capturing:
            return call_plainly(self, call, "the stream is already capturing")

        cdef bint grad = self.grad_enabled()
        cdef Frame* frame = acquire_frame()
        try:
            put_word(&frame.key, device << 2 | grad << 1 | <bint>self.autocast_enabled())
            reason = key_graph_call(self, frame, call, grad)
            if reason is None:
                found = recording_for(self, frame, call, grad)
                if type(found) is Recording:
                    return (<Recording>found).replay(frame, stream)
                reason = found
        finally:
            release_frame(frame)
        return call_plainly(self, call, reason)


cdef inline long long full_credit(Replayer self) noexcept:
    return 2 * self.most * REPLAYS_PER_RECORDING * PLAIN_CALLS_PER_REPLAY


cdef object call_plainly(Replayer self, Call* call, reason):
    """With no reason, this is a warm-up."""
    if reason is None:
        self.counters.misses += 1
    elif self.strict:
        self._refuse(reason)
    else:
        self.counters.leave(reason)
    return forward(self.subject, NULL, call)


cdef object recording_for(Replayer self, Frame* frame, Call* call, bint grad):
    """A Recording; or the reason why there is none; or None if the function is to warm up first."""
    cdef PyObject* found = look_up(<PyObject*>self.table, &frame.key)
    self.clock += 1
    self.credit = min(self.credit + 1, full_credit(self))
    if found == NULL:
        if self.table.size >= MAX_KEYS + self.most:
            self.table.refill(recorded(self))
        self.table.put(&frame.key, Known.__new__(Known))
        self.strangers += 1
        return CHANGING if self.strangers > self.most else None
    cdef Known known = <Known>found
    cdef Recording recording = known.recording
    self.strangers, known.used = 0, self.clock
    if recording is not None and recording.is_valid(frame, grad):
        self.credit += PLAIN_CALLS_PER_REPLAY
        self.counters.fast += 1
        return recording
    if known.refusal is not None:
        return known.refusal
    known.recording = None
    if self.credit < REPLAYS_PER_RECORDING * PLAIN_CALLS_PER_REPLAY:
        return CHANGING
    self.credit -= REPLAYS_PER_RECORDING * PLAIN_CALLS_PER_REPLAY
    tensors = as_tuple(<PyObject**>frame.held.data, frame.held.size)
    outcome = self._record(positional_of(call), keywords_of(call), tensors)
    if type(outcome) is not Recording:
        known.refusal = outcome
        return outcome
    self.counters.misses += 1
    known.recording = outcome
    cdef list kept = recorded(self)
    if len(kept) > self.most:
        (<Known>kept[min([((<Known>kept[i]).used, i) for i in range(len(kept))])[1]]).recording = None
    return outcome


cdef list recorded(Replayer self):
    return [entry for entry in self.table.entries() if (<Known>entry).recording is not None]


cdef object key_graph_call(Replayer self, Frame* frame, Call* call, bint grad):
    """Leaves the tensors held in the frame, in order. Returns None, or why there can be no key."""
    cdef Py_ssize_t i
    put_word(&frame.key, call.positional << 32 | call.keywords)
    for i in range(call.keywords):
        key_constant(frame, call.names[i], 0)
    for i in range(call.positional + call.keywords):
        reason = key_graph_value(self, frame, <object>call.values[i], 0)
        if reason is not None:
            return reason
    cdef Py_ssize_t count = frame.held.size
    if count > MAX_TENSORS:
        return f"it has more than {MAX_TENSORS} tensor arguments"
    cdef Span* spans = <Span*>alloca(count * sizeof(Span))
    try:
        for i in range(count):
            key_tensor(frame, (<PyObject**>frame.held.data)[i], grad, &spans[i].start)
            spans[i].index = i
    except RuntimeError:
        return "a tensor argument has no plain storage"
    key_overlaps(frame, spans, count)


cdef object key_graph_value(Replayer self, Frame* frame, value, int depth):
    cdef TypeInfo info = type_info(<PyObject*>value)[0]
    if info.kind == Kind.TENSOR:
        hold_object(frame, value)
        put_word(&frame.key, TENSOR_TAG)
        return None
    if (<PyObject*>value == Py_None or type(value) in self.values or info.kind == Kind.ENUM or info.kind == Kind.DTYPE
            or info.kind == Kind.FUNCTION or info.kind == Kind.LAYOUT):
        key_constant(frame, <PyObject*>value, 0)
        return None
    if info.kind == Kind.TUPLE or type(value) is list:
        parts = value
    elif type(value) is dict:
        parts = (*value, *value.values())
    elif Kind.DESCRIPTOR <= info.kind <= Kind.IM2COL_DESCRIPTOR:
        parts = (*vars(value), *vars(value).values())
    elif info.kind == Kind.CONSTEXPR:
        parts = (value.value,)
    else:
        return f"an argument of type {type(value).__name__} is not a plain tensor, an immutable value or a container"
    if depth >= MAX_DEPTH:
        return f"its arguments are nested more than {MAX_DEPTH} deep"
    put_word(&frame.key, <uint8_t>CONTAINER_TAG | <uint64_t>info.token << 8)
    put_word(&frame.key, len(parts))
    for part in parts:
        reason = key_graph_value(self, frame, part, depth + 1)
        if reason is not None:
            return reason


cdef int by_start(const void* first, const void* second) noexcept nogil:
    cdef const Span* a = <const Span*>first
    cdef const Span* b = <const Span*>second
    return (a.start > b.start) - (a.start < b.start) or (a.index > b.index) - (a.index < b.index)


cdef int key_overlaps(Frame* frame, Span* spans, Py_ssize_t count) except -1:
    """For each tensor, the first of the run of overlapping ones that it is in, and how far from that it starts."""
    cdef Span* places = <Span*>alloca(count * sizeof(Span))
    cdef PyObject** tensors = <PyObject**>frame.held.data
    cdef Py_ssize_t i, j, first = 0
    cdef uint64_t end = 0
    qsort(spans, count, sizeof(Span), by_start)
    for i in range(count):
        if spans[i].start >= end and (i == 0 or spans[i].start != spans[first].start):
            first = i
        end = max(end, spans[i].end)
        j = i  # and the first argument that is the very same object
        while j > first and spans[j - 1].start == spans[i].start:
            j -= 1
        while tensors[spans[j].index] != tensors[spans[i].index]:
            j += 1
        places[spans[i].index] = Span(spans[i].start - spans[first].start, spans[j].index, spans[first].index)
    for i in range(count):
        if places[i].index != i:
            put_word(&frame.key, i | places[i].index << 20 | places[i].end << 40)
            put_word(&frame.key, places[i].start)
    return 0
