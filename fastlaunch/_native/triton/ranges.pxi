# What Triton's AMD back end adds to the key of an array: whether 32-bit offsets reach all of its memory.

cdef enum RangeRule:
    NO_RANGES  # `use_buffer_ops` is off
    STOCK_RANGES
    PATCHED_RANGES  # somebody has replaced the back end's functions, so they are asked about each array


cdef struct RangeMemos:
    Memo knobs, assigned, specialize, is_small


cdef RangeMemos range_memos
cdef dict all_knobs
cdef object hip_backend, stock_specialize, stock_is_small
cdef bytes last_text = None  # of the knob's environment variable
cdef bint last_text_is_true


def configure_ranges(knobs_module, backend, specialize, is_small):
    """The last two are the back end's `get_tensor_specialization` and `is_within_2gb`; None if not Triton's own."""
    global all_knobs, hip_backend, stock_specialize, stock_is_small
    all_knobs, hip_backend, stock_specialize, stock_is_small = vars(knobs_module), backend, specialize, is_small


cdef int range_rule() except -1:
    """Unless the knob has been assigned, Triton reads it from the environment on every launch."""
    global last_text, last_text_is_true
    cdef Type* backend = <Type*>hip_backend
    if (class_attribute(&range_memos.specialize, backend, "get_tensor_specialization") != <PyObject*>stock_specialize
            or class_attribute(&range_memos.is_small, backend, "is_within_2gb") != <PyObject*>stock_is_small):
        return PATCHED_RANGES
    cdef PyObject* amd = item(&range_memos.knobs, <PyObject*>all_knobs, "amd")
    cdef PyObject* assigned = item(&range_memos.assigned, instance_dict(amd) if amd != NULL else NULL, "use_buffer_ops")
    if assigned != NULL:
        return STOCK_RANGES if <object>assigned else NO_RANGES
    cdef const char* text = getenv("AMDGCN_USE_BUFFER_OPS")
    if text != NULL and (last_text is None or strcmp(text, last_text) != 0):
        last_text, last_text_is_true = <bytes>text, all_knobs["amd"].use_buffer_ops
    return STOCK_RANGES if text == NULL or last_text_is_true else NO_RANGES


cdef int key_ranges(Frame* frame, PyObject** values, const uint8_t* modes, Py_ssize_t count, const uint8_t* kinds,
                    PyObject* labels) except -1:
    """After `key_arguments`, with the same arguments. Returns Findings."""
    cdef int rule = range_rule(), findings = 0
    cdef Py_ssize_t i
    put_word(&frame.key, rule)
    for i in range(count if rule != NO_RANGES else 0):
        if modes[i] < CONSTANT and not PLAIN_INT <= kinds[i] <= PLAIN_NONE:
            try:
                findings |= key_range(frame, values[i], modes[i], rule)
            except Exception as error:
                raise errors.blame(error, (<tuple>labels)[-1], (<tuple>labels)[i])
    return findings


cdef int key_range(Frame* frame, PyObject* value, int mode, int rule) except -1:
    """Adds to the key for an array and for nothing else, so the rest of the key says which array each word is for."""
    cdef TypeInfo info = type_info(value)[0]
    cdef int64_t size
    cdef Py_ssize_t i
    cdef int findings = 0
    if info.kind == Kind.TUPLE:
        for i in range(Py_SIZE(value)):
            findings |= key_range(frame, tuple_items(value)[i], SPECIALIZE, rule)
        return findings
    if (mode == TYPE_ONLY or Kind.CONSTEXPR <= info.kind <= Kind.IM2COL_DESCRIPTOR or value == Py_None
            or Py_TYPE(value) in (&PyLong_Type, &PyFloat_Type)):
        return 0
    if rule == STOCK_RANGES and info.reader == Reader.TORCH_READER and try_storage_size(value, &size):
        put_word(&frame.key, size <= INT32_MAX)
        return 0
    if not hasattr(<object>value, "data_ptr"):
        return FOUND_NOT_PLAIN
    if rule == STOCK_RANGES:
        put_word(&frame.key, is_within_2gb(<object>value))
    else:
        key_held(frame, hip_backend.get_tensor_specialization(<object>value, align=mode & ALIGN != 0), 0)
    return FOUND_NOT_PLAIN


cdef bint is_within_2gb(array) except -1:
    """Triton's answer. It is asked only about an array that has something to go by."""
    if type(array) is Pointer:  # it has its owner's attributes, but is slow to say so, and is no tensor
        return hasattr((<Pointer>array).owner, "ptr_range") and hip_backend.is_within_2gb(array)
    return (hasattr(array, "ptr_range") or hasattr(array, "untyped_storage")) and hip_backend.is_within_2gb(array)
