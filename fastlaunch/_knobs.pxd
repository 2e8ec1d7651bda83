from fastlaunch._cpython cimport PyObject
from fastlaunch._frame cimport Frame


cdef PyObject* active_driver() noexcept
cdef bint driver_is_foreign() noexcept
cdef int read_place(PyObject* driver, int* device, void** stream) except -1
cdef object call_stages_hook()
cdef int key_knobs(Frame* frame) except -1
cdef tuple launch_hooks()
cdef bint is_idle(hook) noexcept
