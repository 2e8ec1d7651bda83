"""The calling thread's device and stream: torch's once it is imported, else the CUDA context's and stream 0."""

import os
import sys

from fastlaunch import torch_abi

from fastlaunch._cpython cimport Memo, PyObject, item
from fastlaunch._cuda cimport check, cu, ensure_context

ctypedef int (*DeviceGetter)(signed char*) noexcept
ctypedef int (*StreamGetter)(int, void**) noexcept

cdef DeviceGetter native_device = NULL
cdef StreamGetter native_stream = NULL
cdef object python_device = None, python_stream = None, stream_scope = None
cdef bint decided = False
cdef Memo torch_memo
cdef object modules = sys.modules


def follow(device, stream, switch_stream, size_t device_address, size_t stream_address):
    """Take the device and the stream from a framework.

    The addresses, 0 if there are none, are C functions that give the same answers as the two getters. When one
    reports a failure its getter is asked, and raises the framework's own error.
    """
    global python_device, python_stream, stream_scope, native_device, native_stream, decided
    python_device, python_stream, stream_scope = device, stream, switch_stream
    native_device = <DeviceGetter>device_address
    native_stream = <StreamGetter>stream_address
    decided = True


def _forget_native_getters():
    # Only torch's Python getter knows to refuse a forked child.
    global native_device, native_stream
    native_device = NULL
    native_stream = NULL


os.register_at_fork(after_in_child=_forget_native_getters)


cdef int look_for_torch() except -1:
    if not decided and item(&torch_memo, <PyObject*>modules, "torch") != NULL:
        getters = torch_abi.current_getters()
        if getters is not None:
            follow(*getters)
    return 0


cdef int current_device() except -1:
    cdef signed char index
    cdef int device
    if native_device != NULL and native_device(&index) == 0:
        return index
    look_for_torch()
    if python_device is not None:
        return python_device()
    if cu.cuCtxGetDevice(&device) != 0:
        ensure_context(0)
        check(cu.cuCtxGetDevice(&device), "cuCtxGetDevice")
    return device


cdef void* current_stream(int device) except? NULL:
    cdef void* stream = NULL
    if native_stream != NULL and native_stream(device, &stream) == 0:
        return stream
    look_for_torch()
    return <void*><size_t>python_stream(device) if python_stream is not None else NULL


def get_device():
    return current_device()


def get_stream(device=None):
    return <size_t>current_stream(current_device() if device is None else device)


def on_stream(stream):
    """A context manager that makes `stream` the framework's current one."""
    look_for_torch()
    if stream_scope is None:
        raise RuntimeError("only a torch with CUDA has a current stream to switch")
    return stream_scope(stream)
