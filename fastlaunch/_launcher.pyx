"""Launch a `CompiledKernel`: through its `run`, as Inductor does, or through `compiled[grid]`."""

cimport cython

from fastlaunch._call cimport Call, as_tuple, forward
from fastlaunch._cpython cimport Py_None, Py_TYPE, attribute, class_attribute, instance_dict, items
from fastlaunch._knobs cimport active_driver, is_idle, launch_hooks, read_place
from fastlaunch._launch cimport launch, read_dimensions, read_grid
from fastlaunch._read cimport read_unsigned

cdef enum:
    LEADING = 9  # the arguments of `run` before the kernel's own

cdef object run_property, stock_getitem
cdef Memo run_memo


def configure(compiled_run, compiled_getitem):
    global run_property, stock_getitem
    run_property, stock_getitem = compiled_run, compiled_getitem


@cython.final
cdef class Counters:
    """What `stats()` reports for one kernel."""

    def __cinit__(self):
        self.left, self.causes = {}, {}

    def leave(self, reason):
        self.left[reason] = self.left.get(reason, 0) + 1


cdef class Launcher(Callable):
    """The warm half of a kernel's launcher. A subclass supplies `aim` and `stock`."""

    cdef Target target_for(self, PyObject* function, PyObject* packed_metadata):
        if function == <PyObject*>self.function and packed_metadata == <PyObject*>self.packed_metadata:
            if self.target is not None:
                return self.target
        key = (<object>function, <object>packed_metadata)
        cdef Target target = self.target
        if target is None or key != (self.function, self.packed_metadata):
            target = <Target?>self.aim(*key)
        self.target, self.function, self.packed_metadata = target, key[0], key[1]
        return target

    cdef object call(self, Call* call):
        """`run(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *args)`"""
        cdef Request request
        cdef PyObject** given = call.values
        if active_driver() == NULL and (stock := self.stock()) is not None:
            return forward(stock, NULL, call)
        if call.positional < LEADING or call.keywords:
            raise TypeError(f"{self.name}: run() takes {LEADING} positional arguments before the kernel's own")
        read_dimensions(given, request.grid, self.name)
        request.stream = <void*><size_t>read_unsigned(<object>given[3])
        request.placed, request.owner, request.metadata = NULL, Py_None, given[6]
        request.enter_hook = NULL if is_idle(<object>given[7]) else given[7]
        request.exit_hook = NULL if is_idle(<object>given[8]) else given[8]
        launch(self.target_for(given[4], given[5]), &request, given + LEADING, call.positional - LEADING)
        self.counters.fast += 1

    cdef int run(self, compiled, PyObject* attributes, grid, Request* request, PyObject** values,
                 Py_ssize_t count) except -1:
        """Launch with Triton's current hooks. The request has its stream and `placed`."""
        cdef Target target = self.target_for(
            attribute(&self.function_memo, <PyObject*>compiled, attributes, "function"),
            attribute(&self.packed_memo, <PyObject*>compiled, attributes, "packed_metadata"))
        read_grid(grid, request.grid, self.name)
        request.owner = <PyObject*>compiled
        request.enter_hook = request.exit_hook = NULL
        cdef tuple hooks = launch_hooks()
        if hooks is not None:
            metadata = compiled.launch_metadata(grid, <size_t>request.stream, *as_tuple(values, count))
            request.metadata = <PyObject*>metadata
            request.enter_hook = items(hooks)[0] if hooks[0] is not None else NULL
            request.exit_hook = items(hooks)[1] if hooks[1] is not None else NULL
        return launch(target, request, values, count)


cdef bint has_own_run(PyObject* compiled) noexcept:
    """Whether `compiled.run` is still Triton's property, which gives `compiled._run`."""
    return class_attribute(&run_memo, Py_TYPE(compiled), "run") == <PyObject*>run_property


@cython.final
cdef class Runner(Callable):
    """What `compiled[grid]` gives."""

    cdef object compiled, grid

    cdef object call(self, Call* call):
        cdef Request request
        cdef int device
        cdef PyObject* driver = active_driver()
        cdef PyObject* stream = Py_None
        launcher = self.compiled._run
        if call.keywords == 1 and <object>call.names[0] == "stream":
            stream = call.values[call.positional]
        elif call.keywords:
            driver = NULL
        if driver == NULL or not isinstance(launcher, Launcher) or not has_own_run(<PyObject*>self.compiled):
            return forward(stock_getitem(self.compiled, self.grid), NULL, call)
        if stream == Py_None:
            read_place(driver, &device, &request.stream)
        else:
            request.stream = <void*><size_t>read_unsigned(<object>stream)
        if len(self.grid) < 3:
            raise IndexError(f"{(<Launcher>launcher).name}: grid: a CompiledKernel needs three dimensions")
        request.placed = NULL
        (<Launcher>launcher).run(self.compiled, instance_dict(<PyObject*>self.compiled), self.grid, &request,
                                 call.values, call.positional)
        (<Launcher>launcher).counters.fast += 1


cdef object new_runner(compiled, grid):
    cdef Runner runner = Runner.__new__(Runner)
    runner.compiled, runner.grid = compiled, grid
    return runner
