"""Triton's process-wide state, which users may change between any two launches: the driver, knobs and hooks."""

from libc.stdlib cimport getenv
from libc.string cimport strlen

from fastlaunch import _current

from fastlaunch._cpython cimport (Memo, Py_None, Py_SIZE, Py_TYPE, PyList_Type, attribute, instance_dict, item)
from fastlaunch._current cimport current_device, current_stream
from fastlaunch._frame cimport put, put_byte
from fastlaunch._key cimport key_constant
from fastlaunch._read cimport read_unsigned

cdef struct Memos:
    Memo config, active, get_device, get_stream
    Memo runtime, compilation, debug, mode, casts, stages
    Memo enter, exit
    Memo calls[2]

cdef Memos memos
cdef dict jit_globals, knobs
cdef object driver_type = None, hook_chain
cdef bint has_stages_hook, has_casts_knob
cdef object own_get_device = _current.get_device, own_get_stream = _current.get_stream


def configure(jit_module, knobs_module, driver_class, bint stages_hook, bint casts_knob):
    global jit_globals, knobs, driver_type, hook_chain, has_stages_hook, has_casts_knob
    jit_globals, knobs, hook_chain = vars(jit_module), vars(knobs_module), knobs_module.HookChain
    driver_type, has_stages_hook, has_casts_knob = driver_class, stages_hook, casts_knob


cdef inline PyObject* read(Memo* memo, PyObject* owner, name) noexcept:
    return attribute(memo, owner, instance_dict(owner), name) if owner != NULL else Py_None


cdef inline PyObject* any_driver() noexcept:
    return read(&memos.active, item(&memos.config, <PyObject*>jit_globals, "driver"), "_active")


cdef PyObject* active_driver() noexcept:
    """Triton's active driver if it is ours, else NULL."""
    cdef PyObject* driver = any_driver()
    return driver if <PyObject*>Py_TYPE(driver) == <PyObject*>driver_type else NULL


cdef bint driver_is_foreign() noexcept:
    cdef PyObject* driver = any_driver()
    return driver != Py_None and <PyObject*>Py_TYPE(driver) != <PyObject*>driver_type


cdef int read_place(PyObject* driver, int* device, void** stream) except -1:
    """Ask the driver's getters for the current device and stream. With NULL, ask ours."""
    if driver != NULL and not has_own_getters(driver):
        owner = <object>driver
        device[0] = owner.get_current_device()
        stream[0] = <void*><size_t>read_unsigned(owner.get_current_stream(device[0]))
    else:
        device[0] = current_device()
        stream[0] = current_stream(device[0])
    return 0


cdef inline bint has_own_getters(PyObject* driver) noexcept:
    cdef PyObject* attributes = instance_dict(driver)
    return (attribute(&memos.get_device, driver, attributes, "get_current_device") == <PyObject*>own_get_device
            and attribute(&memos.get_stream, driver, attributes, "get_current_stream") == <PyObject*>own_get_stream)


cdef inline PyObject* runtime_knobs() noexcept:
    return item(&memos.runtime, <PyObject*>knobs, "runtime")


cdef object call_stages_hook():
    """What the hook adds to Triton's key, or None."""
    if not has_stages_hook:
        return None
    hook = <object>read(&memos.stages, runtime_knobs(), "add_stages_inspection_hook")
    if hook is None:
        return None
    _, pipeline = hook()
    return f"{pipeline}"


cdef int key_knobs(Frame* frame) except -1:
    debug = <object>read(&memos.debug, runtime_knobs(), "debug")
    key_constant(frame, <PyObject*>debug, 0)
    compilation = <object>item(&memos.compilation, <PyObject*>knobs, "compilation")
    cdef PyObject* attributes = instance_dict(<PyObject*>compilation)
    mode = <object>attribute(&memos.mode, <PyObject*>compilation, attributes, "instrumentation_mode")
    key_constant(frame, <PyObject*>mode, 0)
    return key_casts(frame, attributes) if has_casts_knob else 0


cdef int key_casts(Frame* frame, PyObject* attributes) except -1:
    cdef PyObject* assigned = item(&memos.casts, attributes, "fpsan_homomorphic_casts") if attributes else NULL
    put_byte(&frame.key, assigned != NULL)
    if assigned != NULL:
        value = <object>assigned
        return key_constant(frame, <PyObject*>value, 0)
    cdef const char* text = getenv("TRITON_FPSAN_HOMOMORPHIC_CASTS")
    return put(&frame.key, text, strlen(text) + 1) if text != NULL else put_byte(&frame.key, 0)


cdef inline bint is_empty_chain(Memo* memo, PyObject* hook) noexcept:
    if <PyObject*>Py_TYPE(hook) != <PyObject*>hook_chain:
        return hook == Py_None
    cdef PyObject* calls = read(memo, hook, "calls")
    return Py_TYPE(calls) == &PyList_Type and Py_SIZE(calls) == 0


cdef bint is_idle(hook) noexcept:
    """Whether calling the hook would do nothing."""
    return is_empty_chain(&memos.calls[0], <PyObject*>hook)


cdef tuple launch_hooks():
    """The enter and exit hooks, or None if neither would do anything."""
    cdef PyObject* runtime = runtime_knobs()
    cdef PyObject* attributes = instance_dict(runtime)
    cdef PyObject* enter = attribute(&memos.enter, runtime, attributes, "launch_enter_hook")
    cdef PyObject* leave = attribute(&memos.exit, runtime, attributes, "launch_exit_hook")
    if is_empty_chain(&memos.calls[0], enter) and is_empty_chain(&memos.calls[1], leave):
        return None
    return <object>enter, <object>leave
