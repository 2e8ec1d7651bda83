# Bind arguments to parameters, by a plan made once per call shape: the argument count and the keyword names.

cdef enum:
    MAX_ARGUMENTS = 32764  # the driver's limit in bytes, so more can never be launched
    MAX_SHAPES = 256
    MAX_ORDERS = 8  # shapes after which a new order of the same keywords gets no plan of its own


cdef class Plan:
    """Where each of a list of values comes from.

    A source is an index into the call's values, a `slice` of its positional arguments, or a one-element tuple that
    holds a fixed value.
    """

    cdef Py_ssize_t positional
    cdef tuple names
    cdef bint has_grid
    cdef object basis  # what else the plan was made from; compared by identity

    cdef Py_ssize_t count, in_place  # the first `in_place` values are the call's own first
    cdef Py_ssize_t* sources  # per value: an index into the call's values, or ~index into `defaults`
    cdef tuple defaults
    cdef Py_ssize_t star  # the value that collects the surplus positional arguments, or -1

    def __init__(self, list sources not None):
        cdef list defaults = []
        self.count, self.star = len(sources), -1
        self.sources = <Py_ssize_t*>allocate(self.count * sizeof(Py_ssize_t))
        for index, source in enumerate(sources):
            if isinstance(source, slice):
                self.star = index
                source = (source.start,)
            if isinstance(source, tuple):
                defaults += source
                source = ~(len(defaults) - 1)
            self.sources[index] = source
            self.in_place += source == index == self.in_place
        self.defaults = tuple(defaults)

    def __dealloc__(self):
        PyMem_RawFree(self.sources)

    cdef int add_to(self, Call* call, basis, list plans) except -1:
        """Become the plan in the list for calls like this one."""
        self.positional, self.names, self.has_grid = call.positional, names_of(call), call.grid != NULL
        self.basis = basis
        plans.insert(0, self)  # newest first: the older shapes are mostly those of warming up and tuning
        del plans[MAX_SHAPES:]
        return 0


cdef inline void bind(Plan plan, Call* call, PyObject** bound) noexcept:
    """Fill `bound` with references borrowed from the call and the plan. A `star` is left to `bind_star`."""
    cdef PyObject** defaults = tuple_items(<PyObject*>plan.defaults)
    cdef PyObject** values = call.values
    cdef Py_ssize_t* sources = plan.sources
    cdef Py_ssize_t i, copied = plan.in_place if plan.in_place > 4 else 0
    if copied:
        memcpy(bound, values, copied * sizeof(PyObject*))
    for i in range(copied, plan.count):
        bound[i] = values[sources[i]] if sources[i] >= 0 else defaults[~sources[i]]


cdef int bind_star(Plan plan, Call* call, PyObject** bound, Frame* frame) except -1:
    cdef Py_ssize_t start = <object>bound[plan.star]
    bound[plan.star] = hold_object(frame, as_tuple(call.values + start, call.positional - start))
    return 0


cdef inline bint same_items(PyObject* expected, PyObject** given, Py_ssize_t count) noexcept:
    """`expected` is a tuple."""
    cdef Py_ssize_t i
    if Py_SIZE(expected) != count:
        return False
    if count > 4:
        return memcmp(tuple_items(expected), given, count * sizeof(PyObject*)) == 0
    for i in range(count):
        if tuple_items(expected)[i] != given[i]:
            return False
    return True


cdef inline bint matches_shape(PyObject* plan, Call* call, PyObject* basis) noexcept:
    return ((<Plan>plan).positional == call.positional and <PyObject*>(<Plan>plan).basis == basis
            and (<Plan>plan).has_grid == (call.grid != NULL))


cdef inline PyObject* find_plan(PyObject* plans, Call* call, PyObject* basis) noexcept:
    """The plan in the list for calls spelled like this one, or NULL. Names are nearly always interned."""
    cdef PyObject* plan
    cdef Py_ssize_t i
    for i in range(Py_SIZE(plans)):
        plan = items(plans)[i]
        if likely(matches_shape(plan, call, basis)
                  and same_items(<PyObject*>(<Plan>plan).names, call.names, call.keywords)):
            return plan
    return NULL


cdef Plan find_equal_plan(list plans, Call* call, basis):
    """For names that were built at run time. None if there is no plan."""
    cdef tuple names = names_of(call)
    for plan in plans:
        if matches_shape(<PyObject*>plan, call, <PyObject*>basis) and (<Plan>plan).names == names:
            return plan


cdef Plan find_similar_plan(list plans, Call** call, basis, Frame* frame):
    """Like `find_equal_plan`, but once there are many plans, also one with the same keywords in another order.

    `call` then points to a copy in the plan's order, which lasts as long as the frame.
    """
    cdef Call* given = call[0]
    if len(plans) < MAX_ORDERS:
        return find_equal_plan(plans, given, basis)
    cdef Words* buffer = &frame.call_buffer
    buffer.size = 0
    put_bytes(buffer, given, sizeof(Call))
    cdef Py_ssize_t start = buffer.size
    put_bytes(buffer, given.values, (given.positional + given.keywords) * sizeof(PyObject*))
    cdef PyObject** values = <PyObject**>buffer.data + start
    for plan in plans:
        if matches_shape(<PyObject*>plan, given, <PyObject*>basis) and reorder(given, (<Plan>plan).names, values):
            call[0] = <Call*>buffer.data
            call[0].values, call[0].names = values, tuple_items(hold_object(frame, (<Plan>plan).names))
            return plan


cdef bint reorder(Call* call, tuple names, PyObject** values) except -1:
    """Store the call's keyword values in the order of `names`. False unless those are its keywords, each once."""
    cdef Py_ssize_t i, at
    if len(names) != call.keywords:
        return False
    cdef char* is_taken = <char*>memset(alloca(call.keywords), 0, call.keywords)
    for i in range(call.keywords):
        at = index_of(tuple_items(<PyObject*>names)[i], call.names, call.keywords)
        if at < 0 or is_taken[at]:
            return False
        values[call.positional + i], is_taken[at] = call.values[call.positional + at], True
    return True


cdef inline Py_ssize_t index_of(PyObject* name, PyObject** names, Py_ssize_t count) except -2:
    cdef Py_ssize_t i
    for i in range(count):
        if names[i] == name:
            return i
    for i in range(count):
        if <object>names[i] == <object>name:
            return i
    return -1
