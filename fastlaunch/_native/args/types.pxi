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
    LAYOUT  # one of Gluon's frozen dataclasses
    CUPY


cdef enum:
    TYPE_CACHE = 1024
    RECENT_DTYPES = 32
    MAX_DEPTH = 32  # of nested tuples


cdef struct TypeInfo:
    uint32_t version
    uint32_t kind
    uint32_t token  # stands for the type's name in keys


cdef TypeInfo types[TYPE_CACHE]
cdef object classify, canonical_name
cdef dict type_tokens = {}
cdef list element_names = [None]  # an element is an index here: Triton's name for a dtype, such as "fp32"
cdef list recent_dtypes = [object()] * RECENT_DTYPES
cdef uint8_t recent_elements[RECENT_DTYPES]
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
    return info.kind == Kind.TENSOR and info.version == type_version(cls)


cdef TypeInfo* learn_type(PyObject* value) except NULL:
    cdef Type* cls = Py_TYPE(value)
    type_lookup(cls, "data_ptr")  # gives the type a version tag
    cdef uint32_t version = type_version(cls)
    cdef TypeInfo* info = &types[version % TYPE_CACHE]
    cdef TypeInfo* spare = &types[(version + TYPE_CACHE // 2) % TYPE_CACHE]  # so two types do not evict each other
    if spare.version == version and version != 0:
        return spare
    kind, name = classify(<object>value)
    cdef TypeInfo learnt = TypeInfo(version, kind, type_tokens.setdefault(name, len(type_tokens)))
    if version == 0 or (info.version != 0 and info.kind == Kind.TENSOR and learnt.kind != Kind.TENSOR):
        info = spare  # `is_known_tensor_type` looks only in the first place
    elif info.version != 0:
        spare[0] = info[0]
    info[0] = learnt
    return info


cdef int dtype_element(dtype) except -1:
    """The element for any library's dtype; 0 if Triton has none."""
    global next_recent
    cdef int i
    for i in range(RECENT_DTYPES):
        if items(<PyObject*>recent_dtypes)[i] == <PyObject*>dtype:
            return recent_elements[i]
    try:
        name = canonical_name(dtype)
    except KeyError:
        return 0
    if name not in element_names:
        element_names.append(name)
    cdef int element = element_names.index(name)
    i = next_recent
    next_recent = (i + 1) % RECENT_DTYPES
    recent_elements[i] = element
    recent_dtypes[i] = dtype
    return element


cdef str element_name(int element):
    return element_names[element]
