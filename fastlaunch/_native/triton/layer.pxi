# `kernel.run(...)` for a JITFunction, an Autotuner or a Heuristics, stacked in any order.

cdef enum:
    RECENT_LAYERS = 1024
    MAX_WRAPPERS = 100

cdef dict layer_classes = {}  # by Triton's `run` function: the Layer subclass that takes its place
cdef dict run_methods = {}  # by that class: the function, and a copy of it that runs its Python body
cdef PyObject* recent_layers[RECENT_LAYERS]  # by the kernel's address; a layer takes itself out when it is freed


cdef register_layer(layer_class, function, body):
    layer_classes[function], run_methods[layer_class] = layer_class, (function, body)


cdef class Layer:
    """What is kept for one of those objects. It lives in the object's instance dict, and so dies with it."""

    cdef readonly object kernel
    cdef uint64_t epoch  # when it was last revalidated
    cdef Type* kernel_type
    cdef bint has_stock_run  # nobody has replaced or overridden `run`
    cdef object run_function, stock_run  # Triton's `run`, and a copy of it that fastlaunch has not redirected
    cdef Memo run_memo
    cdef list plans
    cdef object last_grid, last_launch  # see `is_same_grid`
    cdef object cell  # holds the kernel, for each `kernel[grid]` to share
    cdef size_t place  # in `recent_layers`

    def __cinit__(self):
        self.plans = []

    def __init__(self, kernel):
        self.kernel = kernel
        self.run_function, self.stock_run = [run_methods[base] for base in type(self).__mro__ if base in run_methods][0]

    def __dealloc__(self):
        if recent_layers[self.place] == <PyObject*>self:
            recent_layers[self.place] = NULL

    def __reduce__(self):
        return type(None), ()  # a pickled or deep-copied kernel starts cold

    cdef int revalidate(self, PyObject* attributes) except -1:
        """Read what the layer needs from the kernel's instance dict."""
        return 0

    cdef object call(self, Call* call):
        """The layer has just been refreshed."""
        raise NotImplementedError


cdef int revalidate_layer(Layer layer) except -1:
    cdef uint64_t validated_at = stamp()
    cdef PyObject* kernel = <PyObject*>layer.kernel
    layer.kernel_type = Py_TYPE(kernel)
    layer.has_stock_run = (attribute(&layer.run_memo, kernel, "run") == <PyObject*>layer.run_function
                           and layer.run_memo.value == NULL)
    layer.revalidate(instance_dict(kernel))
    layer.epoch = validated_at
    return 0


cdef inline int refresh_layer(Layer layer) except -1:
    if unlikely(not is_current(layer.epoch) or layer.kernel_type != Py_TYPE(<PyObject*>layer.kernel)):
        revalidate_layer(layer)
    return 0


cdef inline size_t place_of(PyObject* kernel) noexcept:
    return (<size_t>kernel * 0x9E3779B97F4A7C15ULL >> 40) % RECENT_LAYERS


cdef inline PyObject* recent_layer(PyObject* kernel) noexcept:
    cdef PyObject* layer = recent_layers[place_of(kernel)]
    # One that is being freed has no references left.
    return layer if likely(layer != NULL and <PyObject*>(<Layer>layer).kernel == kernel and Py_REFCNT(layer)) else NULL


cdef Layer layer_of(kernel, layer_class):
    """None if the kernel has no instance dict. A copy of a kernel gets a layer of its own."""
    cdef PyObject* attributes = instance_dict(<PyObject*>kernel)
    if attributes == NULL:
        return None
    found = (<dict>attributes).get("_fastlaunch")
    if type(found) is not layer_class or (<Layer>found).kernel is not kernel:
        found = kernel.__dict__["_fastlaunch"] = layer_class(kernel)
    (<Layer>found).place = place_of(<PyObject*>kernel)
    recent_layers[(<Layer>found).place] = <PyObject*>found
    return found


cdef inline object run(PyObject* kernel, Call* call):
    """Stays in Cython unless someone has replaced or overridden the method."""
    cdef PyObject* found = recent_layer(kernel)
    cdef Layer layer = <Layer>found if likely(found != NULL) else find_layer(<object>kernel)
    if likely(layer is not None):
        refresh_layer(layer)
        if likely(layer.has_stock_run or <PyObject*>layer == kernel):
            return layer.call(call)
    return run_python(<object>kernel, call)


cdef inline object run_layer(Layer layer, Call* call):
    refresh_layer(layer)
    return layer.call(call)


cdef Layer find_layer(kernel):
    if isinstance(kernel, Layer):  # the innermost of a prepared kernel, which stands for its own JITFunction
        return kernel
    cdef PyObject* method = type_lookup(Py_TYPE(<PyObject*>kernel), "run")
    if method == NULL or not PyFunction_Check(method):
        return None
    layer_class = layer_classes.get(<object>method)
    return layer_of(kernel, layer_class) if layer_class is not None else None


cdef object run_python(kernel, Call* call):
    return forward_run(kernel, kernel.run, NULL, call)


cdef inline object forward_run(kernel, function, PyObject* first, Call* call):
    """`forward`, to a `run` in Python that goes on to the kernel's dispatcher."""
    if likely(callers_grid(call.grid) == call.grid):
        return forward(function, first, call)
    return forward_with_carrier(kernel, function, first, call[0])


cdef object forward_with_carrier(kernel, function, PyObject* first, Call call):
    cdef Carrier carrier = Carrier(kernel, <object>call.grid)
    grid = carrier.overrides.grid
    call.grid = <PyObject*>grid
    with carrier:
        compiled = forward(function, first, &call)
    if compiled is not None and not carrier.has_arrived:
        raise RuntimeError(f"{carrier.function.__name__}: its `run` went straight to Triton's, which launched without "
                           "the stream or the workspace: call super().run there, or call fastlaunch.install()")
    return compiled


cdef object run_as(layer_class, kernel, Call* call):
    """Triton's own `run` has been called on the kernel, perhaps by an override."""
    cdef PyObject* found = recent_layer(<PyObject*>kernel)
    cdef bint is_recent = found != NULL and type(<object>found) is layer_class
    cdef Layer layer = <Layer>found if is_recent else layer_of(kernel, layer_class)
    if layer is None:
        return forward(run_methods[layer_class][1], <PyObject*>kernel, call)
    return run_layer(layer, call)


cdef object run_stock(Layer layer, Call* call):
    return forward_run(layer.kernel, layer.stock_run, <PyObject*>layer.kernel, call)


cdef class WrapperLayer(Layer):
    """A layer around another kernel."""

    cdef object inner, parameters  # None if the kernel is not as Triton makes it
    cdef tuple known_parameters  # as they were when the plans were made
    cdef Memo inner_memo, parameters_memo

    cdef int revalidate(self, PyObject* attributes) except -1:
        self.inner = or_none(item(&self.inner_memo, attributes, "fn"))
        self.parameters = sequence_or_none(item(&self.parameters_memo, attributes, "arg_names"))
        return 0


cdef inline object sequence_or_none(PyObject* value):
    return <object>value if value != NULL and Py_TYPE(value) in (&PyList_Type, &PyTuple_Type) else None


cdef inline bint is_unchanged(tuple known, sequence) noexcept:
    return known is not None and same_items(<PyObject*>known, items(<PyObject*>sequence), Py_SIZE(<PyObject*>sequence))


cdef inline bint can_wrap(WrapperLayer wrapper, Call* call) except -1:
    """Also drops the plans if the parameter names have been edited."""
    if unlikely(wrapper.inner is None or wrapper.parameters is None or call.positional + call.keywords > MAX_ARGUMENTS):
        return False
    if unlikely(not is_unchanged(wrapper.known_parameters, wrapper.parameters)):
        wrapper.known_parameters, wrapper.plans = tuple(wrapper.parameters), []
    return True


cdef inline object run_inner(WrapperLayer wrapper, Call* call):
    refresh_layer(wrapper)  # callbacks may have run
    inner = wrapper.inner
    call.depth += 1
    if unlikely(call.depth > MAX_WRAPPERS):
        refuse_cycle()
    return run(<PyObject*>inner, call)


cdef int refuse_cycle() except -1:
    raise RecursionError(f"a kernel has more than {MAX_WRAPPERS} wrappers, or is wrapped in itself")
