# What a launch is made from: the part that is fixed for a function, and the part that each call supplies.

cdef enum:
    MAX_ATTRIBUTES = 5


# One launch. The references are borrowed.
cdef struct Request:
    int64_t grid[3]
    void* stream
    Frame* frame
    Reading reading  # `kinds` is NULL if the arguments have not been read, or may have changed since
    PyObject* overrides  # a LaunchOverrides, or NULL
    PyObject* enter_hook  # NULL, or called with `metadata`
    PyObject* exit_hook
    PyObject* metadata
    PyObject* owner  # keeps the function loaded; None if the caller does not say what does


cdef inline void init_request(Request* request, Frame* frame, void* stream) noexcept:
    """The grid is left for the caller to set."""
    request.frame, request.stream, request.owner = frame, stream, Py_None
    request.reading.kinds = NULL
    request.overrides = request.enter_hook = request.exit_hook = NULL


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
cdef class LaunchSpec:
    """A loaded function with everything about its launches that does not change.

    `attributes` are (id, values) pairs. `scratch` and `profile_scratch` fill the `hidden` pointers, which follow
    the arguments.
    """

    cdef LaunchConfig config  # all but the grid and the stream
    cdef void* function
    cdef int64_t ctas  # blocks along x for each program
    cdef ParamLayout layout
    cdef int device, hidden
    cdef bint has_scratch
    cdef bint has_prelude  # `has_scratch`, or there is an `on_stream_capture`: one test for both
    cdef Scratch scratch, profile_scratch  # None if not needed
    cdef object on_stream_capture, check_writes  # see `guard`
    cdef LaunchAttribute attributes[MAX_ATTRIBUTES]

    def __init__(self, ParamLayout layout not None, size_t function, int device, block, unsigned int shared,
                 attributes, *, int ctas=1, int hidden=0, Scratch scratch=None, Scratch profile_scratch=None):
        self.layout, self.device, self.ctas, self.hidden = layout, device, ctas, hidden
        self.function = <void*>function
        self.scratch = scratch if scratch is not None and scratch.size > 0 else None
        self.profile_scratch = profile_scratch if profile_scratch is not None and profile_scratch.size > 0 else None
        self.has_scratch = self.has_prelude = self.scratch is not None or self.profile_scratch is not None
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

    def guard(self, on_stream_capture not None, check_writes not None):
        """For the function of a prepared or loaded kernel.

        `on_stream_capture()` is called before its first launch on a capturing stream. `check_writes(values)` is called
        before each launch that has a read-only array.
        """
        self.on_stream_capture, self.check_writes, self.has_prelude = on_stream_capture, check_writes, True


@cython.final
@cython.freelist(8)
cdef class LaunchOverrides:
    """A grid, with what a prepared kernel's caller says beside it. The core's layers pass it on as the grid."""

    cdef readonly object grid
    cdef void* stream
    cdef bint has_stream
    cdef bint stream_is_explicit  # the caller named it, and so orders it with other libraries' current streams
    cdef object producer_stream  # of the array that gave the stream, if one did
    cdef object workspace  # called with the size, the alignment and the kernel's name; gives the scratch array
    cdef object on_capture  # if not None, is called with the launch as a Packed, and nothing is launched
    cdef readonly bint has_read_only  # among the arrays

    def __init__(self, grid, workspace, bint has_read_only=False):
        self.grid, self.workspace, self.has_read_only = grid, workspace, has_read_only


cdef inline PyObject* callers_grid(PyObject* grid) noexcept:
    """What a user's callback is shown. `grid` may be NULL."""
    is_wrapped = grid != NULL and type(<object>grid) is LaunchOverrides
    return <PyObject*>(<LaunchOverrides>grid).grid if unlikely(is_wrapped) else grid


cdef dict carriers = {}  # the innermost Carrier, by thread
cdef Py_ssize_t carrier_count = 0


@cython.final
cdef class Carrier:
    """Takes overrides past Python code, which may read or replace the grid and so is given the caller's own.

    Within its `with` block, a `run(grid=...)` of this thread that reaches the kernel's dispatcher picks them up.
    """

    cdef LaunchOverrides overrides
    cdef object function  # the Python function under all of the kernel's wrappers
    cdef Carrier outer
    cdef bint has_arrived

    def __init__(self, kernel, LaunchOverrides overrides not None):
        while not PyFunction_Check(<PyObject*>kernel):
            kernel = kernel.fn
        self.function, self.overrides = kernel, overrides

    def __enter__(self):
        global carrier_count
        self.outer = current_carrier()
        carriers[<size_t>PyThreadState_Get()] = self
        carrier_count += 1

    def __exit__(self, *_):
        global carrier_count
        carrier_count -= 1
        if self.outer is None:
            del carriers[<size_t>PyThreadState_Get()]
        else:
            carriers[<size_t>PyThreadState_Get()] = self.outer

    @staticmethod
    def has_read_only():
        """Of the overrides that this thread is carrying."""
        cdef Carrier carrier = current_carrier()
        return carrier is not None and carrier.overrides.has_read_only


cdef inline bint any_thread_carries() noexcept:
    return carrier_count != 0


cdef Carrier current_carrier():
    return carriers.get(<size_t>PyThreadState_Get())


cdef PyObject* pick_up_overrides(kernel, PyObject* grid) except NULL:
    """The grid, within the overrides that are being carried to the JITFunction if there are any."""
    cdef Carrier carrier = current_carrier()
    if carrier is None or carrier.function is not kernel.fn:
        return grid
    carrier.overrides.grid, carrier.has_arrived = <object>grid, True
    return <PyObject*>carrier.overrides
