"""The warm path. Every launch, by any interface, ends in `launch` below.

The files under `_native` are included in order, and none uses a later one. They are compiled as one module because the
driver's call empties the processor's caches: what a launch costs is mostly how much code it touches, and calls
between modules cannot be inlined.
"""

import sys
import threading
from collections import OrderedDict

from fastlaunch import errors, torch_private

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.dict cimport PyDict_Copy
from cpython.float cimport PyFloat_AsDouble
from cpython.long cimport PyLong_AsLongLong, PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLong
from cpython.mem cimport PyMem_RawFree, PyMem_RawRealloc
from cpython.number cimport PyNumber_Index
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.tuple cimport PyTuple_New
from cpython.type cimport PyType_IsSubtype
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport getenv
from libc.string cimport memcmp, memcpy, memset, strcmp

from fastlaunch._native.cpython cimport *  # no-cython-lint

include "_native/base/numbers.pxi"
include "_native/base/frame.pxi"
include "_native/base/call.pxi"
include "_native/base/watch.pxi"
include "_native/base/lookup.pxi"
include "_native/base/bind.pxi"

include "_native/driver/cuda.pxi"
include "_native/driver/hip.pxi"
include "_native/driver/current.pxi"

include "_native/args/types.pxi"
include "_native/args/tensor.pxi"
include "_native/args/pointer.pxi"
include "_native/args/read.pxi"
include "_native/args/descriptor.pxi"
include "_native/args/key.pxi"
include "_native/args/arrays.pxi"
include "_native/args/grid.pxi"
include "_native/args/tensormap.pxi"
include "_native/args/pack.pxi"

include "_native/submit/spec.pxi"
include "_native/submit/scratch.pxi"
include "_native/submit/capturing.pxi"
include "_native/submit/ordering.pxi"
include "_native/submit/packed.pxi"


cdef int launch(LaunchSpec spec, Request* request, PyObject** values, Py_ssize_t count) except -1:
    """The thread has a context."""
    cdef Packing packing
    cdef LaunchConfig config = spec.config
    cdef PyObject* layout = <PyObject*>spec.layout
    cdef PyObject** scratch = NULL
    cdef PyObject* packed = NULL
    cdef int i
    cdef bint empty = set_grid_and_stream(spec, request, &config)
    begin_packing(&packing, <ParamLayout>layout, alloca((<ParamLayout>layout).space))
    if unlikely(spec.has_prelude or request.enter_hook != NULL or request.overrides != NULL or any_thread_intercepts()):
        before_packing(spec, request, &config, &packing, &scratch, &packed, values, count)

    packing.frame = request.frame
    if unlikely(not (<ParamLayout>layout).required <= count <= (<ParamLayout>layout).most):
        refuse_count(<ParamLayout>layout, count)
    if likely(request.reading.kinds != NULL):
        pack(<ParamLayout>layout, &packing, values, (<ParamLayout>layout).required, request.reading)
    else:
        read_and_pack(<ParamLayout>layout, &packing, values, (<ParamLayout>layout).required)
    for i in range(spec.hidden):
        if unlikely(scratch != NULL):
            pack_scratch(<ParamLayout>layout, &packing, scratch[i])
        else:
            push(&packing, 0)

    if unlikely(packed != NULL) and on_capture_of(request) != NULL:
        return 0 if empty else hand_over(on_capture_of(request), packed)
    if likely(not empty and request.frame.to_order.size == 0):
        call_driver(spec, &config, packing.params)
    elif not empty:
        call_driver_in_order(spec, &config, packing.params, request)
    if unlikely(packed != NULL) and not empty:
        hand_over(current_observer(), packed)
    if unlikely(request.exit_hook != NULL):
        call_hook(request.exit_hook, request)
    return 0


cdef inline int call_driver(LaunchSpec spec, LaunchConfig* config, void** params) except -1:
    cdef void* function = spec.function
    cdef int status
    # The call blocks while the queue is full. All that it reads belongs to this thread, or never changes.
    with nogil:
        status = cuda_api().cuLaunchKernelEx(config, function, params, NULL)
    return launch_failed(status, spec, config, params) if unlikely(status != 0) else 0


cdef int call_driver_in_order(LaunchSpec spec, LaunchConfig* config, void** params, Request* request) except -1:
    if is_amd():  # as with Triton's launcher, the caller orders the streams
        return call_driver(spec, config, params)
    cdef void** others = <void**>alloca(request.frame.to_order.size * sizeof(void*))
    cdef Py_ssize_t count = wait_for_producers(request, others, spec.layout.name)
    call_driver(spec, config, params)
    return make_producers_wait(request, others, count)


cdef int hand_over(PyObject* callback, PyObject* packed) except -1:
    if callback != NULL:
        (<object>callback)(<object>packed)
    return 0


cdef int launch_failed(int status, LaunchSpec spec, LaunchConfig* config, void** params) except -1:
    if ensure_context(spec.device):  # a bound launch asks for neither the context nor the device beforehand
        return call_driver(spec, config, params)
    if current_device() != spec.device:
        return fail(status, f"launching {spec.layout.name}, which was bound on device {spec.device}, while device "
                            f"{current_device()} is current: bind it on each device")
    return fail(status, f"launching {spec.layout.name} with grid {tuple(config.grid)}, block "
                        f"{tuple(config.block)} and {config.shared} bytes of shared memory")


cdef inline int set_grid_and_stream(LaunchSpec spec, Request* request, LaunchConfig* config) except -1:
    """Set the grid and the stream. Return 1 if there is nothing to launch."""
    cdef int64_t x = request.grid[0] * spec.ctas, y = request.grid[1], z = request.grid[2]
    config.grid[0], config.grid[1], config.grid[2] = x, y, z
    config.stream = request.stream
    return 0 if likely(0 < x <= INT32_MAX and y > 0 and z > 0) else refuse_unless_empty(spec, x, y, z)


cdef int refuse_unless_empty(LaunchSpec spec, int64_t x, int64_t y, int64_t z) except -1:
    blocks = <object>x * y * z
    if blocks == 0 or (blocks < 0 and not is_amd()):  # on NVIDIA, Triton takes one negative dimension for an empty grid
        return 1
    raise RuntimeError(f"{spec.layout.name}: grid: {(x, y, z)} blocks is outside 1 to {INT32_MAX} in a dimension")


cdef int refuse_count(ParamLayout layout, Py_ssize_t count) except -1:
    raise TypeError(f"{layout.name}: takes {layout.arguments} arguments, but {count} were given")


cdef int call_hook(PyObject* hook, Request* request) except -1:
    (<object>hook)(<object>request.metadata)
    return 0


cdef inline int guard_launch(LaunchSpec spec, Request* request, PyObject** values, Py_ssize_t count,
                             bint is_captured) except -1:
    """See `LaunchSpec.guard`."""
    if request.overrides != NULL and (<LaunchOverrides>request.overrides).has_read_only:
        request.reading.kinds = NULL
        spec.check_writes(as_tuple(values, count))
    return notice_capture(spec, request.stream) if not is_captured else 0


cdef int before_packing(LaunchSpec spec, Request* request, LaunchConfig* config, Packing* packing, PyObject*** scratch,
                        PyObject** packed, PyObject** values, Py_ssize_t count) except -1:
    """Allocate the scratch and call the enter hook. If the launch is to be handed over, pack it on the heap."""
    cdef bint is_captured = on_capture_of(request) != NULL
    cdef bint is_handed_over = is_captured or current_observer() != NULL
    if unlikely(spec.check_writes is not None):
        guard_launch(spec, request, values, count, is_captured)
    if spec.has_scratch or request.enter_hook != NULL or is_handed_over:
        request.reading.kinds = NULL
    if spec.has_scratch:
        scratch[0] = tuple_items(hold_object(request.frame, allocate_scratch(spec, request)))
    if is_handed_over:
        packed[0] = hold_object(request.frame, new_packed(spec, config, <object>request.owner))
        packing[0] = (<Packed>packed[0]).packing
    if request.enter_hook != NULL and not is_captured:
        call_hook(request.enter_hook, request)
    return 0


def launch_packed(Packed packed not None, size_t stream, Py_ssize_t times=1):
    """With many `times`, this is the floor: the driver's own cost of a launch."""
    cdef LaunchConfig config = packed.config
    cdef void* function = packed.function
    cdef int status = 0
    config.stream = <void*>stream
    with nogil:
        while times > 0 and status == 0:
            status = cuda_api().cuLaunchKernelEx(&config, function, packed.packing.params, NULL)
            times -= 1
    if status != 0:
        launch_failed(status, packed.spec, &config, packed.packing.params)


include "_native/triton/knobs.pxi"
include "_native/triton/ranges.pxi"
include "_native/triton/globals.pxi"
include "_native/triton/launcher.pxi"
include "_native/triton/layer.pxi"
include "_native/triton/callbacks.pxi"
include "_native/triton/dispatch.pxi"
include "_native/triton/heuristics.pxi"
include "_native/triton/autotuner.pxi"
include "_native/triton/construction.pxi"
include "_native/triton/entry.pxi"
include "_native/triton/timing.pxi"

include "_native/prepared/params.pxi"
include "_native/prepared/handle.pxi"
include "_native/prepared/unchanged.pxi"
include "_native/prepared/bound.pxi"

include "_native/graph/events.pxi"
include "_native/graph/parts.pxi"
include "_native/graph/guards.pxi"
include "_native/graph/signature.pxi"
include "_native/graph/flags.pxi"
include "_native/graph/executable.pxi"
include "_native/graph/replay.pxi"
include "_native/graph/replayer.pxi"
include "_native/graph/patching.pxi"


def configure(settings):
    """Give the core all that it needs from Python: a `triton_backend.configure.Settings`. Called once, before use."""
    start_watching()
    configure_types(settings)
    configure_pointer(settings)
    configure_arrays(settings)
    configure_knobs(settings)
    configure_launcher(settings)
    configure_callbacks(settings)
    configure_autotuner(settings)
    configure_construction(settings)
    configure_entries(settings)
