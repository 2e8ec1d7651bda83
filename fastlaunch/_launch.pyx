"""Pack the parameters and call `cuLaunchKernelEx`. Every launch, by any interface, ends here."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT32_MAX

from fastlaunch import errors

from fastlaunch._cpython cimport (Py_SIZE, Py_TYPE, PyDict_GetItem, PyThreadState_Get, PyTuple_Type, alloca,
                                  is_small_int, items, small_int)
from fastlaunch._cuda cimport check, cu, ensure_context, fail, order
from fastlaunch._frame cimport give_back, take_frame
from fastlaunch._pack cimport begin, pack_pointer, space_for
from fastlaunch._read cimport Pointer, read_int, read_unsigned
from fastlaunch._tensormap cimport TensorMap, encode

cdef enum:
    CU_STREAM_LEGACY = 1

cdef dict sinks = {}  # by thread


@cython.final
cdef class Scratch:
    """Global memory that a kernel needs for each launch. `allocators.get()` gives the allocator to ask."""

    def __init__(self, size, alignment, allocators):
        self.size, self.alignment, self.allocators = size, alignment, allocators

    cdef object get(self, blocks, stream, workspace, name):
        if workspace is None:
            return self.allocators.get()(blocks * self.size, self.alignment, stream)
        return workspace(blocks * self.size, self.alignment, name)


@cython.final
cdef class Target:
    """A loaded function with everything about its launches that does not change.

    `attributes` are (id, values) pairs. `scratch` and `profile_scratch` fill the `hidden` pointers, which follow
    the arguments.
    """

    def __init__(self, Layout layout not None, size_t function, int device, block, unsigned int shared, attributes, *,
                 int ctas=1, int hidden=0, Scratch scratch=None, Scratch profile_scratch=None):
        self.layout, self.device, self.ctas, self.hidden = layout, device, ctas, hidden
        self.function = <void*>function
        self.scratch = scratch if scratch is not None and scratch.size > 0 else None
        self.profile_scratch = profile_scratch if profile_scratch is not None and profile_scratch.size > 0 else None
        self.has_scratch = self.scratch is not None or self.profile_scratch is not None
        self.config.block = block
        self.config.shared = shared
        self.config.attributes = self.attributes
        self.config.attribute_count = len(attributes)
        if len(attributes) > MAX_ATTRIBUTES:
            raise ValueError(f"at most {MAX_ATTRIBUTES} launch attributes")
        for index, (identifier, values) in enumerate(attributes):
            self.attributes[index].id = identifier
            for position, value in enumerate(values):
                self.attributes[index].value[position] = value


@cython.final
@cython.freelist(8)
cdef class Placed:
    def __init__(self, grid, workspace):
        self.grid, self.workspace = grid, workspace


cdef int read_grid(grid, int64_t* out, name) except -1:
    """One to three dimensions; as in Triton, a fourth is ignored."""
    cdef Py_ssize_t i, size = Py_SIZE(<PyObject*>grid) if Py_TYPE(<PyObject*>grid) == &PyTuple_Type else 0
    cdef PyObject** dimensions
    out[1] = out[2] = 1
    if 1 <= size <= 3:
        dimensions = items(grid)
        for i in range(size):
            if not is_small_int(dimensions[i]):
                break
            out[i] = small_int(dimensions[i])
        else:
            return 0
    try:
        size = len(grid)
        padded = (grid[0], grid[1] if size > 1 else 1, grid[2] if size > 2 else 1)
    except Exception as error:
        raise errors.bad_grid(error, name, grid)
    return read_dimensions(items(padded), out, name)


cdef int read_dimensions(PyObject** values, int64_t* out, name) except -1:
    cdef int i
    for i in range(3):
        out[i] = small_int(values[i]) if is_small_int(values[i]) else read_dimension(<object>values[i], name)
    return 0


cdef int64_t read_dimension(value, name) except? -1:
    try:
        dimension = read_int(<PyObject*>value)
        if not -INT32_MAX - 1 <= dimension <= INT32_MAX:
            raise OverflowError(f"{dimension} does not fit 32 bits")
        return dimension
    except Exception as error:
        raise errors.blame(error, name, grid=True)


cdef int launch(Target target, Request* request, PyObject** values, Py_ssize_t count) except -1:
    cdef Packing packing
    cdef LaunchConfig config = target.config
    cdef Packed packed = None
    cdef PyObject* sink = sink_for(request)
    cdef int i
    ensure_context(target.device)
    cdef bint empty = place(target, request, &config)
    scratch = allocate(target, request) if target.has_scratch else NO_SCRATCH
    if request.enter_hook != NULL and sink == NULL:
        (<object>request.enter_hook)(<object>request.metadata)

    if sink == NULL:
        begin(&packing, target.layout, alloca(space_for(target.layout)))
        packing.arrays = NULL
    else:
        packed = new_packed(target, &config, <object>request.owner)
        packing = packed.packing
    packing.frame = take_frame()
    try:
        target.layout.pack(&packing, values, count)
        for i in range(target.hidden):
            pack_scratch(target, &packing, items(scratch)[i])
        if sink != NULL:
            return 0 if empty else (<object>sink)(packed) or 0
        if not empty and packing.frame.held.size == 0:
            fire(target, &config, packing.params)
        elif not empty:
            fire_in_order(target, &config, &packing, request)
    finally:
        give_back(packing.frame)

    if request.exit_hook != NULL:
        (<object>request.exit_hook)(<object>request.metadata)
    return 0


cdef int fire(Target target, LaunchConfig* config, void** params) except -1:
    cdef void* function = target.function
    cdef int status
    # The call blocks while the queue is full. All that it reads belongs to this thread, or never changes.
    with nogil:
        status = cu.cuLaunchKernelEx(config, function, params, NULL)
    return launch_failed(status, target, config) if status != 0 else 0


cdef int launch_failed(int status, Target target, LaunchConfig* config) except -1:
    return fail(status, f"launching {target.layout.name} with grid {tuple(config.grid)}, block "
                        f"{tuple(config.block)} and {config.shared} bytes of shared memory")


cdef inline int place(Target target, Request* request, LaunchConfig* config) except -1:
    """Set the grid and the stream. Return 1 if there is nothing to launch."""
    cdef int64_t x = request.grid[0] * target.ctas, y = request.grid[1], z = request.grid[2]
    config.grid[0], config.grid[1], config.grid[2] = x, y, z
    config.stream = request.stream
    return 0 if 0 < x <= INT32_MAX and y > 0 and z > 0 else refuse_unless_empty(target, x, y, z)


cdef int refuse_unless_empty(Target target, x, y, z) except -1:
    if x * y * z <= 0:  # Triton takes one negative dimension for an empty grid
        return 1
    raise RuntimeError(f"{target.layout.name}: grid: {(x, y, z)} blocks is outside 1 to {INT32_MAX} in a dimension")


cdef tuple NO_SCRATCH = (None, None)


cdef tuple allocate(Target target, Request* request):
    blocks = <object>request.grid[0] * request.grid[1] * request.grid[2] * target.ctas
    stream = <size_t>request.stream
    workspace = (<Placed>request.placed).workspace if request.placed != NULL else None
    name = target.layout.name
    return (target.scratch.get(blocks, stream, workspace, name) if target.scratch is not None else None,
            target.profile_scratch.get(blocks, stream, None, name) if target.profile_scratch is not None else None)


cdef inline int pack_scratch(Target target, Packing* packing, PyObject* array) except -1:
    if not target.has_scratch:
        return pack_pointer(packing, array, 0)
    try:
        return pack_pointer(packing, array, 0)
    except Exception as error:
        raise errors.blame(error, target.layout.name, "scratch memory")


cdef void* stream_of(home) except? NULL:
    cdef size_t stream = read_unsigned(home if isinstance(home, int) else home())
    return <void*>stream if stream != CU_STREAM_LEGACY else NULL


cdef int fire_in_order(Target target, LaunchConfig* config, Packing* packing, Request* request) except -1:
    """Launch after the work on the arrays' own streams, and before whatever those are given next."""
    cdef Placed placed = <Placed>request.placed if request.placed != NULL else None
    cdef PyObject** pointers = <PyObject**>packing.frame.held.data
    cdef Py_ssize_t i, count = 0, total = packing.frame.held.size // sizeof(PyObject*)
    cdef void** others = <void**>alloca(total * sizeof(void*))
    cdef void* own = config.stream if <size_t>config.stream != CU_STREAM_LEGACY else NULL
    cdef bint must_wait = False, chosen = placed is not None and placed.chosen
    cdef int status
    last = placed.home if placed is not None else None
    for i in range(total):
        home = (<Pointer>pointers[i]).home
        must_wait |= (<Pointer>pointers[i]).hidden_stream
        if home is not last and not (chosen and callable(home)):
            last = home
            others[count] = stream_of(home)
            if others[count] != own and (count == 0 or others[count] != others[count - 1]):
                order(others[count], own)
                count += 1
    fire(target, config, packing.params)
    for i in range(count):
        order(own, others[i])
    if must_wait and not chosen:
        with nogil:
            status = cu.cuStreamSynchronize(own)
        check(status, "cuStreamSynchronize")
    return 0


cdef inline PyObject* sink_for(Request* request) noexcept:
    if request.placed != NULL and (<Placed>request.placed).sink is not None:
        return <PyObject*>(<Placed>request.placed).sink
    return PyDict_GetItem(<PyObject*>sinks, <size_t>PyThreadState_Get()) if sinks else NULL


cdef bint is_intercepted() noexcept:
    return len(sinks) != 0 and <size_t>PyThreadState_Get() in sinks


def intercept(sink):
    """Hand this thread's launches to `sink`, as Packed objects, instead of making them. None ends that.

    Returns the sink that was in place.
    """
    previous = sinks.pop(<size_t>PyThreadState_Get(), None)
    if sink is not None:
        sinks[<size_t>PyThreadState_Get()] = sink
    return previous


@cython.final
cdef class Packed:
    """A launch that has been packed and not made.

    `arrays` lists (parameter index, array, address, is a tensor map) for each array among its arguments.
    """

    def __dealloc__(self):
        PyMem_Free(self.space)

    @property
    def stream(self):
        return <size_t>self.config.stream

    def launch(self, size_t stream, Py_ssize_t times=1):
        """With many `times`, this is the floor: the driver's own cost of a launch."""
        cdef LaunchConfig config = self.config
        cdef void* function = self.target.function
        cdef int status = 0
        config.stream = <void*>stream
        with nogil:
            while times > 0 and status == 0:
                status = cu.cuLaunchKernelEx(&config, function, self.packing.params, NULL)
                times -= 1
        if status != 0:
            launch_failed(status, self.target, &config)

    cdef int retarget(self, Py_ssize_t index, uint64_t address, bint is_map) except -1:
        """Point a parameter at another address."""
        if is_map:
            return encode(<TensorMap*>self.packing.params[index], address)
        self.packing.cells[index] = address
        return 0


cdef Packed new_packed(Target target, LaunchConfig* config, owner):
    cdef Packed packed = Packed.__new__(Packed)
    packed.target, packed.owner, packed.arrays = target, owner, []
    packed.config = config[0]
    packed.space = PyMem_Malloc(space_for(target.layout))
    if packed.space == NULL:
        raise MemoryError
    begin(&packed.packing, target.layout, packed.space)
    packed.packing.arrays = <PyObject*>packed.arrays
    return packed
