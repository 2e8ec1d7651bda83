# Check that the Python state that a recorded call read has the same form and values now.
#
# The guards are a program that walks from the call's arguments, and from some objects that it holds, to all that the
# call read. Each step reads one register and may fill others. Registers are borrowed, so guards keep nothing of the
# user's alive, and no step may run Python code.
#
# A step is `stable` if its answer can change only with a watched dict, or with a few words of its object's memory, such
# as the class or a cell's contents. While none of those has changed, stable steps are skipped and their registers keep
# their values. A watched dict that a volatile step finds is an ANCHOR: if another takes its place, every step is run.

cpdef enum Op:
    OP_SAME  # is the object in the register `count`
    OP_IS  # is the operand
    OP_EQUALS  # has the operand's type and value
    OP_TYPE  # has the operand as its type
    OP_ADDRESS  # has the operand as its id
    OP_OBJECT  # as OP_TYPE; gives the instance dict, or None
    OP_ATTRIBUTES  # of the guarded names, the dict has just those in the operand, in order; gives their values
    OP_LOOKUP  # gives the dict's value for each key in the operand, or ABSENT
    OP_ENTRIES  # the dict has `count` entries; gives each key and value
    OP_PREFIX  # the dict's first values are those in the operand
    OP_ITEMS  # the list or tuple has `count` items; gives them
    OP_MEMBERS  # the set has `count` members; gives them
    OP_CELL  # gives the contents, or ABSENT
    OP_FUNCTION  # has the operand as its code; gives its globals, defaults, keyword defaults and closure
    OP_BASES  # the class has the operand as its `__bases__`
    OP_FIELD  # gives the object's pointer at the operand's offset, or None
    OP_GET  # gives `operand(object)`, which is native code


cpdef enum Role:
    ANCHOR = 1
    DISTINCT = 2  # no other register with this role has the same object
    VOLATILE = 4  # filled by a step that is not stable


cdef extern from "Python.h":
    ctypedef struct ObjectFields "PyObject":
        void* ob_type
    ctypedef struct ClassFields "PyTypeObject":
        PyObject* tp_bases
    ctypedef struct ListFields "PyListObject":
        PyObject** ob_item
    ctypedef struct SetEntry "setentry":
        PyObject* key
        Py_ssize_t hash  # -1 if its member has been removed
    ctypedef struct SetFields "PySetObject":
        Py_ssize_t used, mask
        SetEntry* table
    ctypedef struct CellFields "PyCellObject":
        PyObject* ob_ref
    ctypedef struct FunctionFields "PyFunctionObject":
        PyObject* func_code
        PyObject* func_globals
        PyObject* func_defaults
        PyObject* func_kwdefaults
        PyObject* func_closure
        PyObject* func_name
        PyObject* func_qualname
        PyObject* func_module
        PyObject* func_doc
    PyObject* PyFunction_GET_GLOBALS(PyObject* function)
    PyObject* PyFunction_GET_KW_DEFAULTS(PyObject* function)
    Py_ssize_t PyDict_GET_SIZE(PyObject* mapping)
    int PyGC_Disable()
    int PyGC_Enable()


cdef struct Guard:
    int32_t op, source, out, count
    PyObject* operand
    uint64_t version  # of the dict that `out` was filled from
    int32_t index, words_before  # of the Words, those that must hold before a volatile step is run
    bint watched  # its dict, or its object's words


cdef struct Word:
    void** place
    void* value


cdef struct Sighting:
    PyObject* value
    uint64_t until  # the last pass for which it counts


ABSENT = object()
cdef object absent = ABSENT
cdef uint64_t guard_epoch = 1
cdef int guard_watcher = -1
cdef bint is_patching = False


cdef int guarded_dict_changed(PyDict_WatchEvent _event, PyObject* _mapping, PyObject* _key, PyObject* _value) noexcept:
    global guard_epoch
    guard_epoch += not is_patching
    return 0


cdef start_watching_guards():
    """The launch path's watcher would not do: a change to a model would then have every kernel revalidated."""
    global guard_watcher
    try:
        guard_watcher = PyDict_AddWatcher(guarded_dict_changed)
    except RuntimeError:  # see `start_watching`
        pass


def function_offsets():
    """Of some attributes of Python functions, for OP_FIELD."""
    cdef FunctionFields fields
    places = {
        "__code__": <size_t>&fields.func_code,
        "__defaults__": <size_t>&fields.func_defaults,
        "__kwdefaults__": <size_t>&fields.func_kwdefaults,
        "__name__": <size_t>&fields.func_name,
        "__qualname__": <size_t>&fields.func_qualname,
        "__module__": <size_t>&fields.func_module,
        "__doc__": <size_t>&fields.func_doc,
    }
    cdef size_t start = <size_t>&fields
    return {name: place - start for name, place in places.items()}


cpdef bint is_part(name, value) noexcept:
    """Whether this entry of a module's dict is a graph that `set_part` put there. Guards do not see those."""
    return name is "_compiled_call_impl" and isinstance(value, Callable)


cdef int set_part(dict attributes, part, bint put) except -1:
    """Put the graph where `Module.__call__` looks first, or take it away."""
    global is_patching
    is_patching = True
    try:
        if put:
            attributes.setdefault("_compiled_call_impl", part)
        elif attributes.get("_compiled_call_impl") is part:
            del attributes["_compiled_call_impl"]
    finally:
        is_patching = False
    return 0


@cython.final
cdef class Guards:
    """`steps` are (op, source, first register filled, count, operand, is watched, is stable).

    The first registers are the call's values, and the next are `held`. `roles` has the Roles of each register.
    """

    cdef Guard* stable
    cdef Guard* volatile
    cdef Py_ssize_t stable_count, volatile_count, arguments
    cdef PyObject** registers
    cdef const uint8_t* roles
    cdef int changed  # the Roles of the registers that have changed since the last check that passed
    cdef uint64_t checked_at, passes
    cdef int32_t* distinct  # those registers, the volatile ones first
    cdef Py_ssize_t distinct_count, distinct_volatile
    cdef Sighting* sightings
    cdef size_t mask
    cdef Words words  # pairs, each a Word; an object's come after those that show that it is still there
    cdef list pinned  # values that stable steps have seen, so that no other can take their address
    cdef frozenset names
    cdef object owned
    cdef readonly Py_ssize_t failed  # the register at which the last check failed

    def __init__(self, list steps not None, Py_ssize_t arguments, tuple held not None, bytes roles not None,
                 frozenset names not None):
        cdef Guard* guard
        self.owned, self.names, self.arguments, self.roles = (steps, held, roles), names, arguments, roles
        self.stable = <Guard*>allocate(len(steps) * sizeof(Guard))
        self.volatile = <Guard*>allocate(len(steps) * sizeof(Guard))
        for index, (op, source, out, count, operand, watched, stable) in enumerate(steps):
            guard = self.stable + self.stable_count if stable else self.volatile + self.volatile_count
            guard[0] = Guard(op, source, out, count, <PyObject*>operand, 0, index, 0, watched)
            self.stable_count += stable
            self.volatile_count += not stable
        self.registers = <PyObject**>memset(allocate(8 * len(roles)), 0, 8 * len(roles))
        memcpy(self.registers + arguments, tuple_items(<PyObject*>held), 8 * len(held))
        distinct = sorted([(not role & VOLATILE, at) for at, role in enumerate(roles) if role & DISTINCT])
        self.distinct, self.distinct_count = <int32_t*>allocate(4 * len(distinct)), len(distinct)
        for index, (stable, register) in enumerate(distinct):
            self.distinct[index] = register
            self.distinct_volatile += not stable
        self.mask = (4 << len(distinct).bit_length()) - 1
        self.sightings = <Sighting*>allocate((self.mask + 1) * sizeof(Sighting))

    def __dealloc__(self):
        PyMem_RawFree(self.stable)
        PyMem_RawFree(self.volatile)
        PyMem_RawFree(self.registers)
        PyMem_RawFree(self.distinct)
        PyMem_RawFree(self.sightings)
        PyMem_RawFree(self.words.data)

    cdef inline void put(self, Py_ssize_t register, PyObject* value) noexcept:
        if self.registers[register] != value:
            self.registers[register] = value
            self.changed |= self.roles[register]


cdef bint guards_hold(Guards self, PyObject** arguments, Frame* frame) except -1:
    """If so, the registers are valid until Python code next runs."""
    cdef Py_ssize_t i, checked = 0
    cdef Guard* guard
    cdef int was_collecting = PyGC_Disable()  # a getter allocates, and a collection runs finalizers
    try:
        for i in range(self.arguments):
            self.put(i, arguments[i])
        if likely(self.checked_at == guard_epoch and not self.changed & ANCHOR):
            for i in range(self.volatile_count):
                guard = self.volatile + i
                if unlikely(guard.words_before > checked) and not words_hold(self, &checked, guard.words_before):
                    return run_all_guards(self, frame)
                if holds_at_a_glance(guard, self.registers[guard.source]):
                    continue
                if unlikely(not run_guard(self, guard, frame)):
                    self.failed = guard.source
                    return False
                if unlikely(self.changed & ANCHOR):
                    return run_all_guards(self, frame)
            if likely(words_hold(self, &checked, self.words.size // 2)):
                return not self.changed & DISTINCT or are_distinct(self, self.distinct_volatile)
        return run_all_guards(self, frame)
    finally:
        if was_collecting:
            PyGC_Enable()


cdef inline bint holds_at_a_glance(Guard* guard, PyObject* value) noexcept:
    """Most volatile steps that pass do so here. False leaves the step to `run_guard`."""
    if guard.op == OP_IS or guard.op == OP_EQUALS:
        return value == guard.operand
    if guard.op == OP_TYPE:
        return <PyObject*>Py_TYPE(value) == guard.operand
    return guard.version != 0 and value != Py_None and guard.version == reliable_version(value)


cdef inline bint words_hold(Guards self, Py_ssize_t* checked, Py_ssize_t end) noexcept:
    cdef Word* word = <Word*>self.words.data + checked[0]
    cdef Word* last = <Word*>self.words.data + end
    while word < last:
        if unlikely(word.place[0] != word.value):
            return False
        word += 1
    checked[0] = end
    return True


cdef int watch_word(Guards self, void* place) except -1:
    put_word(&self.words, <size_t>place)
    return put_word(&self.words, (<uint64_t*>place)[0])


cdef int watch_words(Guards self, Guard* guard) except -1:
    """Of a stable step that has just passed."""
    cdef PyObject* value = self.registers[guard.source]
    cdef FunctionFields* function = <FunctionFields*>value
    cdef SetFields* members = <SetFields*>value
    cdef Py_ssize_t i
    if guard.op == OP_EQUALS:
        self.pinned.append(<object>value)
    elif guard.op == OP_TYPE or guard.op == OP_OBJECT:
        watch_word(self, &(<ObjectFields*>value).ob_type)
        if guard.op == OP_OBJECT and instance_dict_place(value) != NULL:
            watch_word(self, instance_dict_place(value))
    elif guard.op == OP_ITEMS:
        watch_word(self, &(<PyVarObject*>value).ob_size)
        if isinstance(<object>value, list):
            watch_word(self, &(<ListFields*>value).ob_item)
        for i in range(guard.count):
            watch_word(self, items(value) + i)
    elif guard.op == OP_MEMBERS:
        watch_word(self, &members.used)
        watch_word(self, &members.mask)
        watch_word(self, &members.table)
        for i in range(members.mask + 1):
            if is_in_use(members.table + i):
                watch_word(self, &members.table[i].key)
    elif guard.op == OP_BASES:
        watch_word(self, &(<ClassFields*>value).tp_bases)
    elif guard.op == OP_FIELD:
        watch_word(self, <char*>value + small_int(guard.operand))
    elif guard.op == OP_CELL:
        watch_word(self, &(<CellFields*>value).ob_ref)
    elif guard.op == OP_FUNCTION:
        watch_word(self, &function.func_code)
        watch_word(self, &function.func_globals)
        watch_word(self, &function.func_defaults)
        watch_word(self, &function.func_kwdefaults)
        watch_word(self, &function.func_closure)
    return 0


cdef bint run_all_guards(Guards self, Frame* frame) except -1:
    cdef Py_ssize_t stable = 0, volatile = 0
    cdef Guard* guard
    cdef bint is_stable
    self.checked_at, self.words.size, self.pinned = 0, 0, []
    while stable < self.stable_count or volatile < self.volatile_count:
        is_stable = volatile == self.volatile_count or (stable < self.stable_count
                                                        and self.stable[stable].index < self.volatile[volatile].index)
        guard = self.stable + stable if is_stable else self.volatile + volatile
        stable, volatile, guard.words_before = stable + is_stable, volatile + (not is_stable), self.words.size // 2
        if not run_guard(self, guard, frame):
            self.failed = guard.source
            return False
        if is_stable and guard.watched and guard_watcher >= 0:
            watch_words(self, guard)
    memset(self.sightings, 0, (self.mask + 1) * sizeof(Sighting))
    if not are_distinct(self, self.distinct_count):
        return False
    self.checked_at = guard_epoch if guard_watcher >= 0 else 0
    return True


cdef bint are_distinct(Guards self, Py_ssize_t count) noexcept:
    """The stable registers are entered first, and stay in the table from pass to pass."""
    cdef Py_ssize_t i
    cdef size_t place
    cdef PyObject* value
    self.passes += 1
    for i in range(count - 1, -1, -1):
        value = self.registers[self.distinct[i]]
        place = (<size_t>value * 0x9E3779B97F4A7C15ULL >> 32) & self.mask
        while self.sightings[place].until >= self.passes:
            if self.sightings[place].value == value:
                self.failed = self.distinct[i]
                return False
            place = (place + 1) & self.mask
        if value != Py_None:
            self.sightings[place] = Sighting(value, self.passes if i < self.distinct_volatile else <uint64_t>-1)
    self.changed = 0
    return True


cdef bint run_guard(Guards self, Guard* guard, Frame* frame) except -1:
    cdef PyObject* value = self.registers[guard.source]
    cdef PyObject* found
    cdef Py_ssize_t i
    if guard.op == OP_OBJECT:
        if <PyObject*>Py_TYPE(value) != guard.operand:
            return False
        self.put(guard.out, else_none(instance_dict(value)))
    elif guard.op == OP_IS:
        return value == guard.operand
    elif guard.op == OP_EQUALS:
        return value == guard.operand or is_same_value(<object>value, <object>guard.operand)
    elif guard.op == OP_SAME:
        return value == self.registers[guard.count]
    elif guard.op == OP_TYPE:
        return <PyObject*>Py_TYPE(value) == guard.operand
    elif guard.op == OP_BASES:
        return (<ClassFields*>value).tp_bases == guard.operand
    elif guard.op == OP_ADDRESS:
        return <size_t>value == <object>guard.operand
    elif guard.op == OP_ITEMS:
        if Py_SIZE(value) != guard.count:
            return False
        for i in range(guard.count):
            self.put(guard.out + i, items(value)[i])
    elif guard.op == OP_MEMBERS:
        return run_set_guard(self, guard, <SetFields*>value)
    elif guard.op == OP_FIELD:
        self.put(guard.out, else_none((<PyObject**>(<char*>value + small_int(guard.operand)))[0]))
    elif guard.op == OP_CELL:
        found = PyCell_GET(value)
        self.put(guard.out, found if found != NULL else <PyObject*>absent)
    elif guard.op == OP_FUNCTION:
        self.put(guard.out, PyFunction_GET_GLOBALS(value))
        self.put(guard.out + 1, else_none(PyFunction_GET_DEFAULTS(value)))
        self.put(guard.out + 2, else_none(PyFunction_GET_KW_DEFAULTS(value)))
        self.put(guard.out + 3, else_none(PyFunction_GET_CLOSURE(value)))
        return PyFunction_GET_CODE(value) == guard.operand
    elif guard.op == OP_GET:
        return run_getter(self, guard, value, frame)
    elif value == Py_None:  # an object that has not needed its dict yet
        return guard.count == 0
    elif guard.version == 0 or guard.version != reliable_version(value):
        return run_dict_guard(self, guard, value)
    return True


cdef inline PyObject* else_none(PyObject* value) noexcept:
    return value if value != NULL else Py_None


cpdef bint is_same_value(value, expected) except -1:
    """For the immutable types that are guarded by value. 0.0 is not -0.0, and a NaN is itself."""
    cdef double[2] numbers
    if type(value) is not type(expected):
        return False
    if type(value) is tuple:
        return len(value) == len(expected) and are_same_values(value, expected)
    if type(value) is not float:
        return value == expected
    numbers[0], numbers[1] = value, expected
    return memcmp(numbers, numbers + 1, 8) == 0


cdef bint are_same_values(tuple values, tuple expected) except -1:
    cdef Py_ssize_t i
    for i in range(len(values)):
        if not is_same_value(values[i], expected[i]):
            return False
    return True


cdef bint run_getter(Guards self, Guard* guard, PyObject* value, Frame* frame) except -1:
    try:
        found = PyObject_CallOneArg(guard.operand, <object>value)
    except AttributeError:
        found = absent
    self.put(guard.out, hold_object(frame, found))
    return True


cdef inline bint is_in_use(SetEntry* entry) noexcept:
    return entry.key != NULL and entry.hash != -1


cdef bint run_set_guard(Guards self, Guard* guard, SetFields* members) noexcept:
    cdef Py_ssize_t i, register = guard.out
    if members.used != guard.count:
        return False
    for i in range(members.mask + 1):
        if is_in_use(members.table + i):
            self.put(register, members.table[i].key)
            register += 1
    return True


cdef bint run_dict_guard(Guards self, Guard* guard, PyObject* mapping) except -1:
    cdef Py_ssize_t position = 0, count = 0
    cdef PyObject* key
    cdef PyObject* value
    guard.version = 0
    if guard.watched and guard_watcher >= 0:
        if dict_changes_silently(mapping):
            watch(mapping)
        PyDict_Watch(guard_watcher, mapping)
    if guard.op == OP_LOOKUP:
        for count in range(guard.count):
            value = PyDict_GetItem(mapping, <object>tuple_items(guard.operand)[count])
            self.put(guard.out + count, value if value != NULL else <PyObject*>absent)
    elif guard.op == OP_PREFIX:
        for count in range(guard.count):
            if not PyDict_Next(mapping, &position, &key, &value) or value != tuple_items(guard.operand)[count]:
                return False
    elif guard.op == OP_ENTRIES:
        if PyDict_GET_SIZE(mapping) != guard.count:
            return False
        while PyDict_Next(mapping, &position, &key, &value):
            self.put(guard.out + count, key)
            self.put(guard.out + count + 1, value)
            count += 2
    else:
        while PyDict_Next(mapping, &position, &key, &value):
            if Py_TYPE(key) == &PyUnicode_Type and <object>key in self.names and (
                    not is_part(<object>key, <object>value)):
                if count == guard.count or <str>key != <str>tuple_items(guard.operand)[count]:
                    return False
                self.put(guard.out + count, value)
                count += 1
        if count != guard.count:
            return False
    guard.version = reliable_version(mapping)
    return True
