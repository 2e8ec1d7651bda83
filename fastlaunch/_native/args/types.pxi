# What kind of argument each Python type is, and what element type each dtype is. Both are decided once, in Python.

cpdef enum Kind:
    OTHER  # decided by what the object has, not by its type
    TENSOR  # exactly torch's Tensor or Parameter, read through torch's C functions
    POINTER
    TUPLE
    CONSTEXPR
    FUNCTION  # Triton's JITCallable
    DESCRIPTOR
    GLUON_DESCRIPTOR
    IM2COL_DESCRIPTOR
    DTYPE
    ENUM
    RECORD  # a frozen dataclass that its fields identify, such as Gluon's layouts
    CUPY


# A way to read a value that needs no Python.
cpdef enum Reader:
    NO_READER
    TORCH_READER  # a TENSOR, or an OTHER that is a subclass and overrides nothing that `data_ptr()` and `dtype` use
    WRAPPER_READER  # what `triton.reinterpret` gives
    DTYPE_READER  # one of torch's dtypes, which never change


cdef enum:
    TYPE_CACHE = 1024
    RECENT_DTYPES = 32
    MAX_DEPTH = 32  # of nested tuples


cdef struct TypeInfo:
    uint32_t version
    uint32_t kind
    uint32_t token  # stands for the type's name in keys
    uint32_t reader


cdef TypeInfo types[TYPE_CACHE]
cdef object classify, canonical_name
cdef dict type_tokens = {}
cdef list element_names = [None]  # an element is an index here: Triton's name for a dtype, such as "fp32"
cdef list recent_dtypes = [object()] * RECENT_DTYPES
cdef uint8_t recent_elements[RECENT_DTYPES]
cdef int recent_spellings[RECENT_DTYPES]  # see `dtype_spelling`
cdef dict dtype_spellings = {}
cdef int next_recent = 0


cdef configure_types(settings):
    global classify, canonical_name
    classify, canonical_name = settings.classify, settings.canonical_dtype


cdef inline TypeInfo* type_info(PyObject* value) except NULL:
    """Valid until Python code next runs."""
    cdef uint32_t version = type_version(Py_TYPE(value))
    cdef TypeInfo* info = &types[version % TYPE_CACHE]
    return info if likely(info.version == version and version != 0) else learn_type(value)


cdef inline bint is_known_tensor_type(Type* cls) noexcept:
    """Runs no Python, and so is False until `type_info` has seen the class."""
    cdef TypeInfo* info = &types[type_version(cls) % TYPE_CACHE]
    return info.reader == Reader.TORCH_READER and info.version == type_version(cls)


cdef TypeInfo* learn_type(PyObject* value) except NULL:
    cdef Type* cls = Py_TYPE(value)
    type_lookup(cls, "data_ptr")  # gives the type a version tag
    cdef uint32_t version = type_version(cls)
    cdef TypeInfo* info = &types[version % TYPE_CACHE]
    cdef TypeInfo* spare = &types[(version + TYPE_CACHE // 2) % TYPE_CACHE]  # so two types do not evict each other
    if spare.version == version and version != 0:
        return spare
    kind, name, reader = classify(<object>value)
    cdef TypeInfo learnt = TypeInfo(version, kind, type_tokens.setdefault(name, len(type_tokens)), reader)
    if version == 0 or (info.version != 0 and info.reader == Reader.TORCH_READER != learnt.reader):
        info = spare  # `is_known_tensor_type` looks only in the first place
    elif info.version != 0:
        spare[0] = info[0]
    info[0] = learnt
    return info


cdef inline int place_of_dtype(dtype) except -2:
    """Its index among the recent ones, valid until Python code next runs; -1 if Triton has no element for it."""
    cdef int i
    for i in range(RECENT_DTYPES):
        if items(<PyObject*>recent_dtypes)[i] == <PyObject*>dtype:
            return i
    return learn_dtype(dtype)


cdef int learn_dtype(dtype) except -2:
    global next_recent
    try:
        name = canonical_name(dtype)
    except KeyError:
        return -1
    if name not in element_names:
        element_names.append(name)
    cdef int spelling = dtype_spellings.setdefault(str(dtype), len(dtype_spellings) + 1), i = next_recent
    next_recent = (i + 1) % RECENT_DTYPES
    recent_elements[i], recent_spellings[i] = element_names.index(name), spelling
    recent_dtypes[i] = dtype
    return i


cdef int dtype_element(dtype) except -1:
    """The element for any library's dtype; 0 if Triton has none."""
    cdef int place = place_of_dtype(dtype)
    return recent_elements[place] if place >= 0 else 0


cdef int dtype_spelling(dtype) except -1:
    """A number that stands for `str(dtype)`; 0 if Triton has no element for it."""
    cdef int place = place_of_dtype(dtype)
    return recent_spellings[place] if place >= 0 else 0


cdef str element_name(int element):
    return element_names[element]
