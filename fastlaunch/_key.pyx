"""Turn arguments into a key: bytes that are equal only where Triton would pick the same kernel.

A key holds no reference and no address. Every encoding starts with a tag and has a known length.
"""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t, uint32_t, uint64_t

from fastlaunch._cpython cimport (Py_False, Py_None, Py_SIZE, Py_True, Py_TYPE, PyFloat_AS_DOUBLE, PyFloat_Type,
                                  PyList_Type, PyLong_Type, PyUnicode_Type, is_small_int, items, small_int)
from fastlaunch._frame cimport put, put_byte, put_word, reserve
from fastlaunch._read cimport (MAX_DEPTH, Kind, TypeInfo, read_address, read_element, read_unsigned, tensor_address,
                               tensor_element, type_info)

cdef enum Tag:
    DIVISIBLE = 1  # added to the tags that can carry it, which are even
    I32 = 2
    I64 = 4
    U64 = 6
    ONE = 8
    BOOLEAN
    FLOAT
    NONE
    TRUE
    FALSE
    SMALL_INT
    DOUBLE
    TEXT
    LIST
    TYPED
    ARRAY = 64  # plus twice the element


cdef int key_arguments(Frame* frame, PyObject** values, const uint8_t* modes, Py_ssize_t count) except -1:
    """Return 1 if an argument is of a kind that Triton is not known to take."""
    cdef Py_ssize_t i = 0
    cdef uint8_t* out
    cdef PyObject* value
    cdef uint64_t address
    cdef int mode, element, unknown = 0
    while i < count:
        # Small ints and tensors, the bulk of any call, take one byte each. Anything else may move the buffer.
        reserve(&frame.key, count - i)
        out = frame.key.data + frame.key.size
        while i < count:
            value, mode = values[i], modes[i]
            if mode >= CONSTANT:
                break
            if is_small_int(value):
                out[0] = int_tag(I32, small_int(value), mode)
            elif type_info(value).kind == Kind.TENSOR and (element := tensor_element(value)):
                tensor_address(value, &address)
                out[0] = array_tag(element, address, mode)
            else:
                break
            out += 1
            i += 1
        frame.key.size = out - frame.key.data
        if i < count:
            if mode == CONSTANT:
                key_constant(frame, value, 0)
            elif mode != IGNORE:
                unknown |= key_argument(frame, value, mode, 0)
            i += 1
    return unknown


cdef inline uint8_t int_tag(int width, uint64_t bits, int mode) noexcept:
    return ONE if bits == 1 and mode & FOLD else width + (bits % 16 == 0 and mode & ALIGN != 0)


cdef inline uint8_t array_tag(int element, uint64_t address, int mode) noexcept:
    return ARRAY + 2 * element + (address % 16 == 0 and mode & ALIGN != 0)


cdef int key_argument(Frame* frame, PyObject* value, int mode, int depth) except -1:
    if value == Py_None:
        return put_byte(&frame.key, NONE)
    if value == Py_True or value == Py_False:
        return put_byte(&frame.key, BOOLEAN)
    if Py_TYPE(value) == &PyFloat_Type:
        return put_byte(&frame.key, FLOAT)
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
            unknown |= key_argument(frame, items(<object>value)[i], SPECIALIZE, depth + 1)
        return unknown
    if info.kind == Kind.CONSTEXPR or info.kind == Kind.FUNCTION:
        return key_constant(frame, value, depth)
    if Kind.DESCRIPTOR <= info.kind <= Kind.IM2COL_DESCRIPTOR:
        return key_descriptor(frame, <object>value, info)
    # In Triton's order.
    if hasattr(<object>value, "data_ptr"):
        return key_array(frame, value, mode)
    if isinstance(<object>value, int):
        if mode & FOLD and <object>value == 1:  # Triton compiles the object itself in
            return key_constant(frame, value, depth)
        return key_int(frame, value, mode)
    if isinstance(<object>value, float):
        return put_byte(&frame.key, FLOAT)
    return 1


cdef int key_int(Frame* frame, PyObject* value, int mode) except -1:
    cdef int overflow
    cdef int64_t number = PyLong_AsLongLongAndOverflow(<object>value, &overflow)
    if not overflow:
        return put_byte(&frame.key, int_tag(I32 if INT32_MIN <= number <= INT32_MAX else I64, number, mode))
    if overflow < 0 or int.bit_length(<object>value) > 64:
        return 1
    return put_byte(&frame.key, int_tag(U64, read_unsigned(<object>value), mode))


cdef int key_array(Frame* frame, PyObject* value, int mode) except -1:
    cdef uint64_t address = 0
    cdef int element = read_element(value)
    if element == 0:
        return 1
    if mode & ALIGN:
        read_address(value, &address)
    return put_byte(&frame.key, array_tag(element, address, mode))


cdef int key_descriptor(Frame* frame, descriptor, TypeInfo info) except -1:
    open_typed(frame, info.token)
    base = descriptor.base
    key_held(frame, descriptor.block_shape, 0)
    if info.kind != Kind.DESCRIPTOR:
        key_held(frame, descriptor.layout, 0)
    if info.kind == Kind.IM2COL_DESCRIPTOR:
        put_word(&frame.key, len(descriptor.shape))
    return key_array(frame, <PyObject*>base, TYPE_ONLY)


cdef int key_constant(Frame* frame, PyObject* value, int depth) except -1:
    """Values that compare equal but compile differently, such as 1 and True or 0.0 and -0.0, get different keys."""
    cdef double number
    if is_small_int(value):
        return put_word(&frame.key, SMALL_INT | <uint64_t>small_int(value) << 8)
    if value == Py_None or value == Py_True or value == Py_False:
        return put_byte(&frame.key, NONE if value == Py_None else TRUE if value == Py_True else FALSE)
    if Py_TYPE(value) == &PyUnicode_Type:
        return key_text(frame, <str>value)
    if Py_TYPE(value) == &PyFloat_Type:
        number = PyFloat_AS_DOUBLE(value)
        if number == number:  # every NaN prints, and so compiles, alike
            put_byte(&frame.key, DOUBLE)
            return put(&frame.key, &number, 8)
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
    if info.kind == Kind.LAYOUT:
        for name in <dict?>value.__dataclass_fields__:
            key_held(frame, getattr(value, name, None), depth + 1)
        return 0
    # Triton tells any other object by how it prints. One that prints its address goes, as in Triton, by the
    # spelling of the first object equal to it.
    cdef str text = repr(value)
    if " at 0x" in text and frame.spellings != NULL and value.__hash__ is not None:
        text = (<dict>frame.spellings).setdefault((info.token, value), text)
    return key_text(frame, text)


cdef int key_sequence(Frame* frame, sequence, uint32_t token, int depth) except -1:
    cdef Py_ssize_t i = 0, size = Py_SIZE(<PyObject*>sequence)
    open_sequence(frame, <PyObject*>sequence, token, depth)
    while i < size:
        if Py_SIZE(<PyObject*>sequence) != size:
            raise RuntimeError("a list changed size during the launch")
        key_held(frame, <object>items(sequence)[i], depth + 1)
        i += 1
    return 0


cdef inline int key_held(Frame* frame, value, int depth) except -1:
    """For a value that only the calling expression keeps alive."""
    return key_constant(frame, <PyObject*>value, depth)


cdef inline int key_text(Frame* frame, str text) except -1:
    cdef uint64_t width = PyUnicode_KIND(text), length = PyUnicode_GET_LENGTH(text)
    put_word(&frame.key, TEXT | width << 8 | length << 16)
    return put(&frame.key, PyUnicode_DATA(text), width * length) if length else 0


cdef inline int open_typed(Frame* frame, uint32_t token) except -1:
    return put_word(&frame.key, TYPED | <uint64_t>token << 8)


cdef inline int open_sequence(Frame* frame, PyObject* sequence, uint32_t token, int depth) except -1:
    check_depth(depth)
    put_word(&frame.key, LIST | <uint64_t>token << 8)
    return put_word(&frame.key, Py_SIZE(sequence))


cdef int check_depth(int depth) except -1:
    if depth >= MAX_DEPTH:
        raise ValueError(f"tuples may be nested at most {MAX_DEPTH} deep")
    return 0
