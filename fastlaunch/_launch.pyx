# Call `cuLaunchKernelEx`. Every launch, by any interface, ends here.

cdef enum:
    MAX_ATTRIBUTES = 5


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
