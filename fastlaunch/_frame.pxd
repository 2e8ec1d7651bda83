from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

from fastlaunch._cpython cimport PyObject, decref, incref


cdef struct Buffer:
    uint8_t* data
    Py_ssize_t size
    Py_ssize_t capacity


# Working memory that belongs to one call, from `take_frame` to `give_back`.
cdef struct Frame:
    Buffer key
    Buffer held  # owned references, dropped by `give_back`
    PyObject* spellings  # see `key_constant`
    PyObject* tuner  # the Autotuner in whose call the frame is; its positional arguments are held first
    Py_ssize_t positional
    void* thread
    Frame* next_free
    Frame* next


cdef Frame* free_frames
cdef Frame* all_frames

cdef Frame* new_frame() except NULL
cdef int grow(Buffer* buffer, Py_ssize_t more) except -1


cdef inline Frame* take_frame() except NULL:
    global free_frames
    cdef Frame* frame = free_frames
    if frame == NULL:
        return new_frame()
    free_frames = frame.next_free
    return frame


cdef inline void give_back(Frame* frame) noexcept:
    global free_frames
    frame.tuner = NULL
    # Dropping a reference can run code that launches, so the frame is not free until the last is dropped.
    while frame.held.size:
        frame.held.size -= sizeof(PyObject*)
        decref((<PyObject**>(frame.held.data + frame.held.size))[0])
    frame.key.size = 0
    frame.next_free = free_frames
    free_frames = frame


cdef inline int reserve(Buffer* buffer, Py_ssize_t size) except -1:
    return grow(buffer, size) if buffer.size + size > buffer.capacity else 0


cdef inline int put(Buffer* buffer, const void* data, Py_ssize_t size) except -1:
    reserve(buffer, size)
    memcpy(buffer.data + buffer.size, data, size)
    buffer.size += size
    return 0


cdef inline int put_byte(Buffer* buffer, uint8_t byte) except -1:
    return put(buffer, &byte, 1)


cdef inline int put_word(Buffer* buffer, uint64_t word) except -1:
    return put(buffer, &word, 8)


cdef inline PyObject* hold(Frame* frame, value) except NULL:
    """Keep `value` alive until the frame is given back."""
    put_word(&frame.held, <size_t><PyObject*>value)
    incref(<PyObject*>value)
    return <PyObject*>value
