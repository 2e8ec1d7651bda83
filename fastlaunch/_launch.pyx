# Call `cuLaunchKernelEx`. Every launch, by any interface, ends here.

cdef enum:
    MAX_ATTRIBUTES = 5

cdef dict sinks = {}  # by thread
cdef Py_ssize_t sink_count = 0


# One launch. The references are borrowed.
cdef struct Request:
    int64_t grid[3]
    void* stream
    Frame* frame
    Reading reading  # `kinds` is NULL if the arguments have not been read, or may have changed since
    PyObject* placed  # or NULL
    PyObject* enter_hook  # NULL, or called with `metadata`
    PyObject* exit_hook
    PyObject* metadata
    PyObject* owner  # keeps the function loaded


@cython.final
cdef class Scratch:
    """Global memory that a kernel needs for each launch. `allocators.get()` gives the allocator to ask."""

    cdef object size, alignment  # per block
    cdef object allocators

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

    cdef LaunchConfig config  # all but the grid and the stream
    cdef void* function
    cdef int64_t ctas  # blocks along x for each program
    cdef Layout layout
    cdef int device, hidden
    cdef bint has_scratch
    cdef Scratch scratch, profile_scratch  # None if not needed
    cdef LaunchAttribute attributes[MAX_ATTRIBUTES]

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
    """A grid, with what a prepared kernel's caller says beside it. Triton's wrappers hand it down unopened."""

    cdef readonly object grid
    cdef void* stream
    cdef bint has_stream
    cdef bint chosen  # the caller named the stream, and so answers for other libraries' current streams
    cdef object home  # the array home that gave the stream
    cdef object workspace  # called with the size, the alignment and the kernel's name; gives the scratch array
    cdef object sink  # if not None, is handed the launch as a Packed instead of its being made

    def __init__(self, grid, workspace):
        self.grid, self.workspace = grid, workspace


cdef inline bint is_int_grid(PyObject* grid) noexcept:
    cdef Py_ssize_t i
    if Py_TYPE(grid) != &PyTuple_Type:
        return False
    for i in range(Py_SIZE(grid)):
        if not is_small_int(tuple_items(grid)[i]):
            return False
    return True


cdef inline bint is_same_grid(PyObject* known, PyObject* grid) noexcept:
    """`kernel[grid]` cannot change, so the last one is used again if its grid was equal, and only ints.

    `known` is that grid, or None.
    """
    cdef Py_ssize_t i
    if known == grid or known == Py_None or not is_int_grid(grid) or Py_SIZE(known) != Py_SIZE(grid):
        return known == grid != Py_None
    for i in range(Py_SIZE(grid)):
        if small_int(tuple_items(grid)[i]) != small_int(tuple_items(known)[i]):
            return False
    return True


cdef inline int read_grid(PyObject* grid, int64_t* out, Target target) except -1:
    """One to three dimensions; as in Triton, a fourth is ignored."""
    cdef Py_ssize_t i
    out[1] = out[2] = 1
    if likely(Py_TYPE(grid) == &PyTuple_Type and 1 <= Py_SIZE(grid) <= 3):
        for i in range(Py_SIZE(grid)):
            if unlikely(not is_small_int(tuple_items(grid)[i])):
                break
            out[i] = small_int(tuple_items(grid)[i])
        else:
            return 0
    return read_any_grid(<object>grid, out, target.layout.name)


cdef int read_any_grid(grid, int64_t* out, name) except -1:
    try:
        size = len(grid)
        padded = (grid[0], grid[1] if size > 1 else 1, grid[2] if size > 2 else 1)
    except Exception as error:
        raise errors.bad_grid(error, name, grid)
    return read_dimensions(tuple_items(<PyObject*>padded), out, name)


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
    """The thread has a context."""
    cdef Packing packing
    cdef LaunchConfig config = target.config
    cdef PyObject* layout = <PyObject*>target.layout
    cdef PyObject** scratch = NULL
    cdef PyObject* packed = NULL
    cdef int i
    cdef bint empty = place_launch(target, request, &config)
    begin_packing(&packing, <Layout>layout, alloca((<Layout>layout).space))
    if unlikely(target.has_scratch or request.enter_hook != NULL or request.placed != NULL or sink_count != 0):
        before_packing(target, request, &config, &packing, &scratch, &packed)

    cdef Py_ssize_t held = request.frame.held.size
    packing.frame = request.frame
    if unlikely(not (<Layout>layout).required <= count <= (<Layout>layout).most):
        refuse_count(<Layout>layout, count)
    if likely(request.reading.kinds != NULL):
        pack(<Layout>layout, &packing, values, (<Layout>layout).required, request.reading)
    else:
        read_and_pack(<Layout>layout, &packing, values, (<Layout>layout).required)
    for i in range(target.hidden):
        if unlikely(scratch != NULL):
            pack_scratch(<Layout>layout, &packing, scratch[i])
        else:
            push(&packing, 0)

    if unlikely(packed != NULL):
        return 0 if empty else hand_over(request, <Packed>packed)
    if likely(not empty and request.frame.held.size == held):
        fire(target, &config, packing.params)
    elif not empty:
        fire_in_order(target, &config, packing.params, request, held)
    if unlikely(request.exit_hook != NULL):
        call_hook(request.exit_hook, request)
    return 0


cdef inline int fire(Target target, LaunchConfig* config, void** params) except -1:
    cdef void* function = target.function
    cdef int status
    # The call blocks while the queue is full. All that it reads belongs to this thread, or never changes.
    with nogil:
        status = cu.cuLaunchKernelEx(config, function, params, NULL)
    return launch_failed(status, target, config, params) if unlikely(status != 0) else 0


cdef int launch_failed(int status, Target target, LaunchConfig* config, void** params) except -1:
    if ensure_context(target.device):  # a bound launch does not ask beforehand
        return fire(target, config, params)
    return fail(status, f"launching {target.layout.name} with grid {tuple(config.grid)}, block "
                        f"{tuple(config.block)} and {config.shared} bytes of shared memory")


cdef inline int place_launch(Target target, Request* request, LaunchConfig* config) except -1:
    """Set the grid and the stream. Return 1 if there is nothing to launch."""
    cdef int64_t x = request.grid[0] * target.ctas, y = request.grid[1], z = request.grid[2]
    config.grid[0], config.grid[1], config.grid[2] = x, y, z
    config.stream = request.stream
    return 0 if likely(0 < x <= INT32_MAX and y > 0 and z > 0) else refuse_unless_empty(target, x, y, z)


cdef int refuse_unless_empty(Target target, int64_t x, int64_t y, int64_t z) except -1:
    if <object>x * y * z <= 0:  # Triton takes one negative dimension for an empty grid
        return 1
    raise RuntimeError(f"{target.layout.name}: grid: {(x, y, z)} blocks is outside 1 to {INT32_MAX} in a dimension")


cdef int refuse_count(Layout layout, Py_ssize_t count) except -1:
    raise TypeError(f"{layout.name}: takes {layout.arguments} arguments, but {count} were given")


cdef int call_hook(PyObject* hook, Request* request) except -1:
    (<object>hook)(<object>request.metadata)
    return 0


cdef int before_packing(Target target, Request* request, LaunchConfig* config, Packing* packing, PyObject*** scratch,
                        PyObject** packed) except -1:
    """Allocate the scratch. Then call the enter hook; or if the launch is to be handed over, pack it on the heap."""
    cdef bint is_handed_over = sink_for(request) != NULL
    if target.has_scratch or request.enter_hook != NULL or is_handed_over:
        request.reading.kinds = NULL
    if target.has_scratch:
        scratch[0] = tuple_items(keep(request.frame, allocate_scratch(target, request)))
    if is_handed_over:
        packed[0] = keep(request.frame, new_packed(target, config, <object>request.owner))
        packing[0] = (<Packed>packed[0]).packing
    elif request.enter_hook != NULL:
        call_hook(request.enter_hook, request)
    return 0


cdef tuple allocate_scratch(Target target, Request* request):
    blocks = <object>request.grid[0] * request.grid[1] * request.grid[2] * target.ctas
    stream = <size_t>request.stream
    workspace = (<Placed>request.placed).workspace if request.placed != NULL else None
    name = target.layout.name
    return (target.scratch.get(blocks, stream, workspace, name) if target.scratch is not None else None,
            target.profile_scratch.get(blocks, stream, None, name) if target.profile_scratch is not None else None)


cdef int pack_scratch(Layout layout, Packing* packing, PyObject* array) except -1:
    try:
        return pack_pointer(packing, array, 0)
    except Exception as error:
        raise errors.blame(error, layout.name, "scratch memory")


cdef void* stream_of(home) except? NULL:
    cdef size_t stream = read_unsigned(home if isinstance(home, int) else home())
    return <void*>stream if stream != CU_STREAM_LEGACY else NULL


cdef int fire_in_order(Target target, LaunchConfig* config, void** params, Request* request,
                       Py_ssize_t start) except -1:
    """Launch after the work on the arrays' own streams, and before whatever those are given next.

    The arrays are what the frame holds from `start` on.
    """
    cdef Placed placed = <Placed>request.placed if request.placed != NULL else None
    cdef PyObject** pointers = <PyObject**>request.frame.held.data + start
    cdef Py_ssize_t i, count = 0, total = request.frame.held.size - start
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
    fire(target, config, params)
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
    return PyDict_GetItem(<PyObject*>sinks, <size_t>PyThreadState_Get()) if sink_count else NULL


cdef int hand_over(Request* request, Packed packed) except -1:
    (<object>sink_for(request))(packed)
    return 0


cdef inline bint is_intercepted() noexcept:
    return unlikely(sink_count != 0) and <size_t>PyThreadState_Get() in sinks


def intercept(sink):
    """Hand this thread's launches to `sink`, as Packed objects, instead of making them. None ends that.

    Returns the sink that was in place.
    """
    global sink_count
    previous = sinks.pop(<size_t>PyThreadState_Get(), None)
    if sink is not None:
        sinks[<size_t>PyThreadState_Get()] = sink
    sink_count = len(sinks)
    return previous


@cython.final
cdef class Packed:
    """A launch that has been packed and not made.

    `arrays` lists (parameter index, array, address, is a tensor map) for each array among its arguments.
    """

    cdef Target target
    cdef LaunchConfig config
    cdef Packing packing
    cdef void* space
    cdef public list arrays
    cdef readonly object owner

    def __dealloc__(self):
        PyMem_RawFree(self.space)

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
            fail(status, f"launching {self.target.layout.name}")

    cdef int retarget(self, Py_ssize_t index, uint64_t address, bint is_map) except -1:
        """Point a parameter at another address."""
        if is_map:
            return encode_map(<TensorMap*>self.packing.params[index], address)
        self.packing.cells[index] = address
        return 0


cdef Packed new_packed(Target target, LaunchConfig* config, owner):
    cdef Packed packed = Packed.__new__(Packed)
    packed.target, packed.owner, packed.arrays = target, owner, []
    packed.config = config[0]
    packed.space = allocate(target.layout.space)
    begin_packing(&packed.packing, target.layout, packed.space)
    packed.packing.arrays = <PyObject*>packed.arrays
    return packed
