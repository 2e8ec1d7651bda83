# Working memory for calls, reused so that a warm launch allocates nothing.
#
# Rules for frames and references:
# - A frame belongs to one call, from `acquire_frame` to `release_frame`, which goes in a `finally`.
# - Throughout the core, a `PyObject*` is borrowed. Any Python code can free its object: a callback, a `__del__`, or
#   another thread while the driver runs. To use one after that, `hold` it in the frame first.
# - Holding an object keeps it alive, and means nothing else.
# - The GIL guards the pool. There are as many frames as calls were ever in progress at once.

# A growing array.
cdef struct Words:
    uint64_t* data
    Py_ssize_t size
    Py_ssize_t capacity


cdef struct Frame:
    Words key  # the lookup key that is being built
    Words held  # owned references, dropped by `release_frame`
    Words to_order  # the held Pointers whose producer streams the launch is ordered with
    Words call_buffer  # the arguments of a vectorcall that `forward` makes, or a call that has been reordered
    PyObject* spellings  # see `key_object`; NULL, or borrowed from the plan whose key is being built
    PyObject* tuner  # the Autotuner whose warm launch this call is, or NULL
    void* tuner_thread  # the thread that makes that launch
    Words tuner_args  # its positional arguments, borrowed from its caller
    Frame* next_free
    Frame* next_made


cdef Frame* free_frames = NULL
cdef Frame* all_frames = NULL


cdef void* allocate(size_t size, void* old=NULL) except NULL:
    """Freed with PyMem_RawFree."""
    cdef void* memory = PyMem_RawRealloc(old, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef Frame* new_frame() except NULL:
    global all_frames
    cdef Frame* frame = <Frame*>memset(allocate(sizeof(Frame)), 0, sizeof(Frame))
    frame.next_made = all_frames
    all_frames = frame
    return frame


cdef inline Frame* acquire_frame() except NULL:
    global free_frames
    cdef Frame* frame = free_frames
    if unlikely(frame == NULL):
        return new_frame()
    free_frames = frame.next_free
    return frame


cdef inline void release_frame(Frame* frame) noexcept:
    global free_frames
    # Dropping a reference can run code that launches, so the frame is not free until the last is dropped.
    while frame.held.size:
        frame.held.size -= 1
        decref(<PyObject*>frame.held.data[frame.held.size])
    frame.key.size = frame.to_order.size = 0
    frame.next_free = free_frames
    free_frames = frame


cdef Frame* frame_of_tuner(PyObject* tuner) noexcept:
    """The frame in which this thread is making a warm launch through the Autotuner, or NULL."""
    cdef Frame* frame = all_frames
    while frame != NULL and not (frame.tuner == tuner and frame.tuner_thread == PyThreadState_Get()):
        frame = frame.next_made
    return frame


cdef int grow(Words* words, Py_ssize_t more) except -1:
    cdef Py_ssize_t capacity = 2 * (words.size + more) + 32
    words.data = <uint64_t*>allocate(8 * capacity, words.data)
    words.capacity = capacity
    return 0


cdef inline int put_word(Words* words, uint64_t word) except -1:
    if unlikely(words.size == words.capacity):
        grow(words, 1)
    words.data[words.size] = word
    words.size += 1
    return 0


cdef int put_bytes(Words* words, const void* data, size_t size) except -1:
    """Padded with zeros to a whole word."""
    cdef Py_ssize_t count = (size + 7) // 8
    if count:
        if words.size + count > words.capacity:
            grow(words, count)
        words.data[words.size + count - 1] = 0
        memcpy(words.data + words.size, data, size)
        words.size += count
    return 0


cdef bytes as_bytes(Words* words, Py_ssize_t start=0):
    return (<char*>words.data)[8 * start:8 * words.size] if words.size > start else b""


cdef inline PyObject* hold(Frame* frame, PyObject* value) except NULL:
    """Keep `value` alive until the frame is released."""
    put_word(&frame.held, <size_t>value)
    incref(value)
    return value


cdef inline PyObject** room_to_hold(Frame* frame, Py_ssize_t count) except? NULL:
    """`hold` for many. The caller stores that many new references there, before anything can fail."""
    if frame.held.size + count > frame.held.capacity:
        grow(&frame.held, count)
    frame.held.size += count
    return <PyObject**>frame.held.data + frame.held.size - count


cdef inline PyObject* last_held(Frame* frame) noexcept:
    return <PyObject*>frame.held.data[frame.held.size - 1]


cdef inline PyObject* hold_object(Frame* frame, value) except NULL:
    """`hold`, for the result of an expression."""
    return hold(frame, <PyObject*>value)
