"""The warm half of a prepared kernel: put the fixed arguments back, read foreign arrays, and pick the stream."""

cimport cython
from libc.stdint cimport uint64_t

from fastlaunch import errors

from fastlaunch._arrays cimport Survey, adopt, read_stream
from fastlaunch._bind cimport find_shape
from fastlaunch._call cimport Callable, as_tuple
from fastlaunch._cpython cimport Py_None, Py_SIZE, Py_TYPE, PyFloat_Type, PyLong_Type, PyObject, alloca, items
from fastlaunch._cuda cimport LaunchConfig, ensure_context
from fastlaunch._current cimport current_device, current_stream
from fastlaunch._frame cimport Frame, give_back, hold, take_frame
from fastlaunch._knobs cimport launch_hooks
from fastlaunch._launch cimport Packed, Placed, Request, Target, fire, is_intercepted, launch, read_grid, stream_of
from fastlaunch._read cimport Kind, Pointer, read_address, tensor_address, type_info
from fastlaunch._tuned cimport run


@cython.final
cdef class HandlePlan(Plan):
    def __init__(self, list positional not None, dict keywords not None, stream, workspace, tuple labels not None):
        Plan.__init__(self, [*positional, *keywords.values(), stream, workspace])
        self.inner_positional, self.inner_names, self.labels = len(positional), tuple(keywords), labels


cdef class Handle:
    """A subclass supplies `_plan`, `_workspace` and, for a loaded binary, `_load`."""

    def __init__(self, str name not None, layers, Counters counters not None):
        self.name, self.layers, self.counters = name, layers, counters
        self.plans, self.targets = [], {}

    def __getitem__(self, grid):
        cdef Launch result = Launch.__new__(Launch)
        result.handle, result.grid = self, grid
        return result

    def _release(self):
        self.closed = True
        self.layers = self._latest = None
        self.plans, self.targets = [], {}

    def _loaded(self):
        """A loaded binary's (Target, module) on the current device."""
        check_open(self)
        return loaded_on(self, current_device())

    def bind(self, grid, /, *args, **kwargs):
        """Pack a launch once. The result takes no arguments, and makes that launch each time it is called."""
        return new_bound(self, grid, args, kwargs)

    cdef object invoke(self, grid, Call* call, sink):
        check_open(self)
        cdef PyObject* found = find_shape(self.plans, call, Py_None)
        cdef HandlePlan plan = <HandlePlan>found if found != NULL else new_plan(self, call)
        cdef PyObject** bound = <PyObject**>alloca(plan.count * sizeof(PyObject*))
        cdef PyObject** last = bound + plan.count - 2
        cdef Survey survey = Survey(False, NULL)
        cdef Call inner = Call(bound, plan.inner_positional, items(plan.inner_names), len(plan.inner_names), NULL, False)
        cdef Frame* frame = take_frame()
        try:
            plan.bind(frame, call, bound)
            read_arrays(self, plan, frame, bound, &survey)
            if last[0] != Py_None or last[1] != Py_None or survey.home != NULL or sink is not None:
                grid = place(self, grid, <object>last[0], <object>last[1], &survey, sink)
            layers = self.layers
            if layers is None:
                launch_loaded(self, grid, &inner)
            else:
                inner.grid = <PyObject*>grid
                compiled = run(layers, &inner)
                if compiled is not self._latest and compiled is not None and not self.closed:
                    self._latest = compiled
        finally:
            give_back(frame)


cdef inline int check_open(Handle self) except -1:
    if self.closed:
        raise RuntimeError(f"{self.name}: the kernel has been closed")
    return 0


cdef HandlePlan new_plan(Handle self, Call* call):
    cdef HandlePlan plan = self._plan(call.positional, as_tuple(call.names, call.keywords))
    plan.take(call, None, self.plans)
    return plan


cdef inline int read_arrays(Handle self, HandlePlan plan, Frame* frame, PyObject** bound, Survey* survey) except -1:
    cdef Py_ssize_t i
    cdef PyObject* value
    for i in range(plan.count - 2):
        value = bound[i]
        if Py_TYPE(value) == &PyLong_Type or Py_TYPE(value) == &PyFloat_Type or plan.sources[i] < 0:
            continue
        if type_info(value).kind == Kind.TENSOR:
            survey.follows_torch = True
        else:
            bound[i] = hold(frame, adopt_named(self, <object>value, survey, plan.labels[plan.sources[i]]))
    return 0


cdef object adopt_named(Handle self, value, Survey* survey, label):
    try:
        return adopt(value, survey, 0)
    except Exception as error:
        raise errors.blame(error, self.name, label)


cdef Placed place(Handle self, grid, stream, workspace, Survey* survey, sink):
    cdef Placed placed = Placed.__new__(Placed)
    placed.grid, placed.sink = grid, sink
    if workspace is not None:
        placed.workspace = self._workspace(workspace)
    if stream is not None:
        placed.stream = named_stream(self, stream)
        placed.has_stream = placed.chosen = True
    elif survey.home != NULL and not survey.follows_torch:
        placed.home = <object>survey.home
        placed.stream, placed.has_stream = stream_of(placed.home), True
    return placed


cdef void* named_stream(Handle self, stream) except? NULL:
    try:
        return read_stream(stream)
    except Exception as error:
        raise errors.blame(error, self.name, "stream")


cdef inline tuple loaded_on(Handle self, int device):
    loaded = self.targets.get(device)
    return loaded if loaded is not None else self.targets.setdefault(device, self._load(device))


cdef int launch_loaded(Handle self, grid, Call* call) except -1:
    cdef Request request
    cdef int device = current_device()
    cdef tuple loaded = loaded_on(self, device)  # keeps the module loaded even if another thread closes the handle
    request.placed = request.enter_hook = request.exit_hook = NULL
    request.owner = <PyObject*>loaded
    cdef Placed placed = grid if type(grid) is Placed else None
    if placed is not None:
        request.placed, grid = <PyObject*>placed, placed.grid
    request.stream = placed.stream if placed is not None and placed.has_stream else current_stream(device)
    if callable(grid):
        grid = grid(dict(zip(self.signature, as_tuple(call.values, call.positional))))
    read_grid(grid, request.grid, self.name)
    launch(<Target>loaded[0], &request, call.values, call.positional)
    self.counters.fast += 1
    return 0


@cython.final
cdef class Launch(Callable):
    """What `kernel[grid]` gives."""

    cdef Handle handle
    cdef object grid

    cdef object call(self, Call* call):
        return self.handle.invoke(self.grid, call, None)


@cython.final
cdef class Bound(Callable):
    """What `bind` gives."""

    cdef Handle handle
    cdef object grid
    cdef tuple values, names
    cdef Packed packed  # None if there is more to each launch than the driver call
    cdef object home  # if not None, gives the stream
    cdef bint has_stream
    cdef tuple arrays  # whose addresses can change
    cdef bytes addresses

    cdef object call(self, Call* call):
        cdef LaunchConfig config
        if call.positional or call.keywords:
            raise TypeError(f"{self.handle.name}: a bound launch takes no arguments")
        check_open(self.handle)
        if Py_SIZE(<PyObject*>self.arrays):
            self.check_addresses()
        if self.packed is None or (self.handle.layers is not None and launch_hooks() is not None) or is_intercepted():
            return self.invoke(None)
        ensure_context(self.packed.target.device)
        config = self.packed.config
        if not self.has_stream:
            config.stream = current_stream(self.packed.target.device) if self.home is None else stream_of(self.home)
        fire(self.packed.target, &config, self.packed.packing.params)
        self.handle.counters.fast += 1

    cdef object invoke(self, sink):
        cdef Py_ssize_t keywords = len(self.names)
        cdef Call call = Call(items(self.values), len(self.values) - keywords, items(self.names), keywords, NULL, False)
        return self.handle.invoke(self.grid, &call, sink)

    cdef int check_addresses(self) except -1:
        cdef uint64_t* expected = <uint64_t*><char*>self.addresses
        cdef uint64_t address
        cdef Py_ssize_t i
        cdef PyObject* array
        for i in range(Py_SIZE(<PyObject*>self.arrays)):
            array = items(self.arrays)[i]
            if type_info(array).kind == Kind.TENSOR:
                tensor_address(array, &address)
            else:
                address = address_now(<object>array)
            if address != expected[i]:
                raise RuntimeError(f"{self.handle.name}: an array has moved from {expected[i]:#x} to {address:#x} "
                                   "since it was bound: bind it again")
        return 0


cdef uint64_t address_now(array) except? -1:
    cdef Survey survey = Survey(False, NULL)
    cdef uint64_t address
    pointer = adopt(array, &survey, 0)
    read_address(<PyObject*>pointer, &address)
    return address


cdef Bound new_bound(Handle handle, grid, tuple args, dict kwargs):
    cdef Bound bound = Bound.__new__(Bound)
    cdef list caught = [], arrays = [], addresses = []
    cdef Packed packed
    bound.handle, bound.grid, bound.values, bound.names = handle, grid, args + tuple(kwargs.values()), tuple(kwargs)
    bound.has_stream = kwargs.get("stream") is not None and handle._takes("stream")
    fast = handle.counters.fast
    bound.invoke(caught.append)
    handle.counters.fast -= handle.counters.fast > fast  # that was no launch
    homes = set()
    for packed in caught:  # none if the grid is empty
        has_workspace = kwargs.get("workspace") is not None and handle._takes("workspace")
        allocates = packed.target.profile_scratch is not None or (packed.target.has_scratch and not has_workspace)
        for index, array, address, _ in packed.arrays:
            if allocates and index >= packed.target.layout.parameters - packed.target.hidden:
                continue
            if type(array) is not Pointer:
                homes.add(None)
            elif (<Pointer>array).home is not None:
                homes.add((<Pointer>array).home)
            array = handle._movable(array)
            if array is not None:
                arrays.append(array)
                addresses.append(address.to_bytes(8, "little"))
        # One launch call is all it takes if no two streams have to be ordered.
        in_order = all([home is None or callable(home) for home in homes]) and (bound.has_stream or len(homes) <= 1)
        if in_order and not allocates:
            bound.packed, bound.home = packed, next(iter(homes), None)
    bound.arrays, bound.addresses = tuple(arrays), b"".join(addresses)
    return bound
