"""Working memory for calls, reused so that a warm launch allocates nothing.

The GIL guards the pool. There are as many frames as calls were ever in progress at once.
"""

from cpython.mem cimport PyMem_RawRealloc
from libc.string cimport memset


cdef Frame* new_frame() except NULL:
    global all_frames
    cdef Frame* frame = <Frame*>PyMem_RawRealloc(NULL, sizeof(Frame))
    if frame == NULL:
        raise MemoryError
    memset(frame, 0, sizeof(Frame))
    frame.next = all_frames
    all_frames = frame
    return frame


cdef int grow(Buffer* buffer, Py_ssize_t more) except -1:
    cdef Py_ssize_t capacity = 2 * (buffer.size + more) + 256
    cdef uint8_t* data = <uint8_t*>PyMem_RawRealloc(buffer.data, capacity)
    if data == NULL:
        raise MemoryError
    buffer.data = data
    buffer.capacity = capacity
    return 0
