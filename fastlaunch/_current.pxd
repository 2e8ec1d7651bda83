cdef int current_device() except -1
cdef void* current_stream(int device) except? NULL
