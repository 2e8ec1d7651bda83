# Turn arguments into a key: words that are equal only where Triton would pick the same kernel.
# A key holds no reference and no address. The low byte of a word is a tag, which says what the rest of it is and
# what follows. Tags that need nothing more may share a word, eight at most.

# What Triton looks at in a parameter. FOLD and ALIGN are bits.
cpdef enum Mode:
    TYPE_ONLY = 0
    FOLD = 1  # the integer 1 becomes a constant
    ALIGN = 2  # divisibility by 16
    SPECIALIZE = 3
    CONSTANT = 4
    IGNORE = 5


cdef enum Tag:
    TAG_I32 = 4  # the widths and arrays have ALIGN added if divisible by 16; an int has FOLD added if it is 1
    TAG_I64 = 8
    TAG_U64 = 12
    TAG_BOOL = 16
    TAG_FLOAT
    TAG_NONE
    TAG_FALSE
    TAG_TRUE
    TAG_INT
    TAG_DOUBLE
    TAG_TEXT
    TAG_SEQUENCE
    TAG_TYPED
    TAG_ARRAY = 64  # plus four times the element, of which Triton has under 32


cdef enum Findings:
    FOUND_UNKNOWN = 1  # an argument of a kind that Triton is not known to take; the functions below return 1 for one
    FOUND_NOT_PLAIN = 2


# What `read_plain` found for each of a list of values.
cdef struct Reading:
    uint64_t* bits
    uint8_t* kinds


cdef int key_arguments(Frame* frame, PyObject** values, const uint8_t* modes, Py_ssize_t count, uint64_t* bits,
                       uint8_t* kinds, PyObject* labels) except -1:
    """Returns Findings. See `key_named` for `labels`."""
    cdef Py_ssize_t i
    cdef uint64_t tag, word, tags = 0
    cdef PyObject* value
    cdef int element, mode, findings = 0
    for i in range(count):
        value, mode = values[i], modes[i]
        if is_small_int(value):  # half of all arguments
            word = small_int(value)
            kinds[i], bits[i] = PLAIN_INT, word
            tag = int_tag(TAG_I32, word, mode) if likely(mode < CONSTANT) else 0
        elif likely(mode < CONSTANT and is_known_tensor_type(Py_TYPE(value))
                    and (element := read_dense_tensor(value, &word)) != 0):
            kinds[i], bits[i] = DEVICE_TENSOR, word
            tag = array_tag(element, word, mode)
        else:
            tag = read_and_tag(value, mode, &bits[i], &kinds[i], &findings)
        if likely(tag != 0):
            tags = tags << 8 | tag
            if unlikely(tags >> 56 != 0):
                put_word(&frame.key, tags)
                tags = 0
        elif modes[i] != IGNORE:
            if tags:
                put_word(&frame.key, tags)
                tags = 0
            if likely(kinds[i] == PLAIN_INT):
                put_word(&frame.key, TAG_INT | bits[i] << 8)
            else:
                findings |= key_named(frame, values[i], modes[i], <tuple>labels, i)
                findings |= FOUND_NOT_PLAIN if modes[i] != CONSTANT else 0
    if tags:
        put_word(&frame.key, tags)
    return findings


cdef int read_and_tag(PyObject* value, int mode, uint64_t* bits, uint8_t* kind, int* findings) except -1:
    cdef int element = 0
    kind[0] = read_plain(value, bits, &element)
    if unlikely(kind[0] == NOT_PLAIN) and mode < CONSTANT:
        kind[0] = read_other_array(value, bits, &element, findings)
    return plain_tag(kind[0], bits[0], element, mode)


cdef int read_other_array(PyObject* value, uint64_t* bits, int* element, int* findings) except -1:
    """The arrays that `read_plain` leaves out, and that get the same tag."""
    if type(<object>value) is Pointer and (<Pointer>value).element and has_fixed_address(value, bits):
        element[0] = (<Pointer>value).element
        findings[0] |= FOUND_NOT_PLAIN if (<Pointer>value).producer_stream is not None else 0
        return OTHER_ARRAY
    cdef uint32_t reader = type_info(value).reader
    if reader == Reader.WRAPPER_READER:
        findings[0] |= FOUND_NOT_PLAIN
        return read_wrapper(value, bits, element)
    # A tensor whose type or dtype is new is not plain yet, and its key must be the one that it will have later.
    if reader == Reader.TORCH_READER and tensor_element(value):
        return read_plain(value, bits, element)
    return NOT_PLAIN


cdef inline uint64_t plain_tag(int kind, uint64_t bits, int element, int mode) noexcept:
    """0 if the value needs more than a tag, or nothing."""
    if mode >= CONSTANT:
        if mode == IGNORE:
            return 0
        return TAG_NONE if kind == PLAIN_NONE else TAG_FALSE + bits if kind == PLAIN_BOOL else 0
    if kind >= DEVICE_TENSOR:
        return array_tag(element, bits, mode)
    if kind == PLAIN_INT:
        return int_tag(TAG_I32, bits, mode)
    return TAG_FLOAT if kind == PLAIN_FLOAT else TAG_BOOL if kind == PLAIN_BOOL else TAG_NONE if kind else 0


cdef inline uint64_t int_tag(int width, uint64_t bits, int mode) noexcept:
    return width + (((bits == 1) * FOLD | (bits % 16 == 0) * ALIGN) & mode)


cdef inline uint64_t array_tag(int element, uint64_t address, int mode) noexcept:
    return TAG_ARRAY + 4 * element + ((address % 16 == 0) * ALIGN & mode)


cdef int key_named(Frame* frame, PyObject* value, int mode, tuple labels, Py_ssize_t index) except -1:
    """`labels` are the name of each value, then the kernel's."""
    try:
        return key_constant(frame, value, 0) if mode == CONSTANT else key_argument(frame, value, mode, 0)
    except Exception as error:
        raise errors.blame(error, labels[-1], labels[index])


cdef int key_argument(Frame* frame, PyObject* value, int mode, int depth) except -1:
    cdef uint64_t bits = 0
    cdef int element = 0, kind = read_plain(value, &bits, &element)
    if kind != NOT_PLAIN:
        return put_word(&frame.key, plain_tag(kind, bits, element, mode))
    if Py_TYPE(value) == &PyLong_Type:
        return key_int(frame, value, mode)
    cdef TypeInfo info = type_info(value)[0]
    cdef Py_ssize_t i
    cdef int unknown = 0
    if info.kind == Kind.TENSOR or info.kind == Kind.POINTER:
        return key_array(frame, value, mode)
    if info.kind == Kind.TUPLE:
        open_sequence(frame, value, info.token, depth)
        for i in range(Py_SIZE(value)):
            unknown |= key_argument(frame, tuple_items(value)[i], SPECIALIZE, depth + 1)
        return unknown
    if info.kind == Kind.CONSTEXPR or info.kind == Kind.FUNCTION:
        return key_constant(frame, value, depth)
    if Kind.DESCRIPTOR <= info.kind <= Kind.IM2COL_DESCRIPTOR:
        return key_descriptor(frame, <object>value, info)
    # In Triton's order.
    cdef PyObject* method = type_lookup(Py_TYPE(value), "data_ptr")
    if (method != NULL and PyFunction_Check(method)) or hasattr(<object>value, "data_ptr"):
        return key_array(frame, value, mode)
    if isinstance(<object>value, int):
        if mode & FOLD and <object>value == 1:  # Triton compiles the object itself in
            return key_constant(frame, value, depth)
        return key_int(frame, value, mode)
    if isinstance(<object>value, float):
        return put_word(&frame.key, TAG_FLOAT)
    return 1


cdef int key_int(Frame* frame, PyObject* value, int mode) except -1:
    cdef int overflow
    cdef int64_t number = PyLong_AsLongLongAndOverflow(<object>value, &overflow)
    if not overflow:
        return put_word(&frame.key, int_tag(TAG_I32 if INT32_MIN <= number <= INT32_MAX else TAG_I64, number, mode))
    if overflow < 0 or int.bit_length(<object>value) > 64:
        return 1
    return put_word(&frame.key, int_tag(TAG_U64, read_unsigned(<object>value), mode))


cdef int key_array(Frame* frame, PyObject* value, int mode) except -1:
    cdef uint64_t address = 0
    cdef int element = read_element(value)
    if element == 0:
        return 1
    if mode & ALIGN:
        read_address(value, &address)
    return put_word(&frame.key, array_tag(element, address, mode))


cdef int key_descriptor(Frame* frame, descriptor, TypeInfo info) except -1:
    open_typed(frame, info.token)
    cdef Descriptor* found = fields_of(descriptor)
    if likely(found.base != NULL and found.block_shape != NULL):
        base, block_shape = <object>found.base, <object>found.block_shape
    else:
        base, block_shape = descriptor.base, descriptor.block_shape
    key_sequence(frame, block_shape if isinstance(block_shape, (list, tuple)) else list(block_shape), 0, 0)
    if info.kind != Kind.DESCRIPTOR:
        key_held(frame, field(descriptor, fields_of(descriptor).layout, "layout"), 0)
    if info.kind == Kind.IM2COL_DESCRIPTOR:
        put_word(&frame.key, len(descriptor.shape))
    return key_array(frame, <PyObject*>base, TYPE_ONLY)


cdef int key_constant(Frame* frame, PyObject* value, int depth) except -1:
    """Values that compare equal but compile differently, such as 1 and True or 0.0 and -0.0, get different keys."""
    cdef double number
    if is_small_int(value):
        return put_word(&frame.key, TAG_INT | <uint64_t>small_int(value) << 8)
    if value == Py_None or value == Py_True or value == Py_False:
        return put_word(&frame.key, TAG_NONE if value == Py_None else TAG_TRUE if value == Py_True else TAG_FALSE)
    if Py_TYPE(value) == &PyUnicode_Type:
        return key_text(frame, <str>value)
    if Py_TYPE(value) == &PyFloat_Type:
        number = PyFloat_AS_DOUBLE(value)
        if number == number:  # every NaN prints, and so compiles, alike
            put_word(&frame.key, TAG_DOUBLE)
            return put_bytes(&frame.key, &number, 8)
    return key_object(frame, <object>value, depth)


cdef int key_object(Frame* frame, value, int depth) except -1:
    cdef TypeInfo info = type_info(<PyObject*>value)[0]
    if info.kind == Kind.TUPLE or Py_TYPE(<PyObject*>value) == &PyList_Type:
        return key_sequence(frame, value, info.token, depth)
    open_typed(frame, info.token)
    if info.kind == Kind.CONSTEXPR:
        return key_held(frame, value.value, depth)
    if info.kind == Kind.DTYPE:
        return key_held(frame, value.name, depth)
    if info.kind == Kind.FUNCTION:
        return key_held(frame, getattr(value, "hash", None) or value.cache_key, depth)
    if info.kind == Kind.ENUM:
        key_held(frame, value._name_, depth)
        return key_held(frame, value._value_, depth)
    if info.kind == Kind.RECORD:
        for name in <dict?>value.__dataclass_fields__:
            key_held(frame, getattr(value, name, None), depth + 1)
        return 0
    if info.reader == Reader.DTYPE_READER and dtype_spelling(value):
        return open_typed(frame, dtype_spelling(value))
    # Triton identifies any other object by its repr. If that has the object's address in it, Triton uses the repr of
    # the first equal object that it saw, which `spellings` remembers.
    cdef str text = repr(value)
    if " at 0x" in text and frame.spellings != NULL and value.__hash__ is not None:
        text = (<dict>frame.spellings).setdefault((info.token, value), text)
    return key_text(frame, text)


cdef inline int key_sequence(Frame* frame, sequence, uint32_t token, int depth) except -1:
    cdef Py_ssize_t i = 0, size = Py_SIZE(<PyObject*>sequence)
    open_sequence(frame, <PyObject*>sequence, token, depth)
    while i < size:
        if Py_SIZE(<PyObject*>sequence) != size:
            raise RuntimeError("a list changed size during the launch")
        if is_small_int(items(<PyObject*>sequence)[i]):
            put_word(&frame.key, TAG_INT | <uint64_t>small_int(items(<PyObject*>sequence)[i]) << 8)
        else:
            key_held(frame, <object>items(<PyObject*>sequence)[i], depth + 1)
        i += 1
    return 0


cdef inline int key_held(Frame* frame, value, int depth) except -1:
    """For a value that only the calling expression keeps alive."""
    return key_constant(frame, <PyObject*>value, depth)


cdef inline int key_text(Frame* frame, str text) except -1:
    cdef uint64_t width = PyUnicode_KIND(text), length = PyUnicode_GET_LENGTH(text)
    put_word(&frame.key, TAG_TEXT | width << 8 | length << 16)
    return put_bytes(&frame.key, PyUnicode_DATA(text), width * length)


cdef inline int open_typed(Frame* frame, uint32_t token) except -1:
    return put_word(&frame.key, TAG_TYPED | <uint64_t>token << 8)


cdef inline int open_sequence(Frame* frame, PyObject* sequence, uint32_t token, int depth) except -1:
    check_depth(depth)
    put_word(&frame.key, TAG_SEQUENCE | <uint64_t>token << 8)
    return put_word(&frame.key, Py_SIZE(sequence))


cdef int check_depth(int depth) except -1:
    if depth >= MAX_DEPTH:
        raise ValueError(f"tuples may be nested at most {MAX_DEPTH} deep")
    return 0


cdef void read_again(PyObject** values, Py_ssize_t count, Reading reading) noexcept:
    """After a callback. Of the plain values, only an array can have changed."""
    cdef Py_ssize_t i
    cdef uint64_t address
    for i in range(count if reading.kinds != NULL else 0):
        if reading.kinds[i] == DEVICE_TENSOR:
            if unlikely(not is_known_tensor_type(Py_TYPE(values[i])) or read_dense_tensor(values[i], &address) == 0
                        or address != reading.bits[i]):
                reading.kinds[i] = NOT_PLAIN


cpdef bint is_frozen(value) except -1:
    """Whether the value can never change."""
    if type(value) is tuple:
        return all([is_frozen(part) for part in <tuple>value])
    if value is None or type(value) in (int, float, bool, str):
        return True
    cdef TypeInfo* info = type_info(<PyObject*>value)
    return info.kind in (Kind.DTYPE, Kind.ENUM) or info.reader == Reader.DTYPE_READER
