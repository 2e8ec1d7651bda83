# Working memory for calls, reused so that a warm launch allocates nothing.
# The GIL guards the pool. There are as many frames as calls were ever in progress at once.

cdef struct Words:
    uint64_t* data
    Py_ssize_t size
    Py_ssize_t capacity


# Belongs to one call, from `take_frame` to `give_back`.
cdef struct Frame:
    Words key
    Words held  # owned references, dropped by `give_back`
    Frame* next_free
    PyObject* spellings  # see `key_object`
    PyObject* tuner  # the Autotuner in whose call the frame is; `key` then has its positional arguments
    void* thread
    Frame* next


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
    frame.next = all_frames
    all_frames = frame
    return frame


cdef inline Frame* take_frame() except NULL:
    global free_frames
    cdef Frame* frame = free_frames
    if unlikely(frame == NULL):
        return new_frame()
    free_frames = frame.next_free
    return frame


cdef inline void give_back(Frame* frame) noexcept:
    global free_frames
    # Dropping a reference can run code that launches, so the frame is not free until the last is dropped.
    while frame.held.size:
        frame.held.size -= 1
        decref(<PyObject*>frame.held.data[frame.held.size])
    frame.key.size = 0
    frame.next_free = free_frames
    free_frames = frame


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
    """Keep `value` alive until the frame is given back."""
    put_word(&frame.held, <size_t>value)
    incref(value)
    return value


cdef inline PyObject* keep(Frame* frame, value) except NULL:
    """`hold`, for the result of an expression."""
    return hold(frame, <PyObject*>value)
