"""Read one argument. How is decided once per type."""

cimport cython
from cpython.long cimport PyLong_AsLongLong, PyLong_AsUnsignedLongLong
from cpython.number cimport PyNumber_Index

from fastlaunch._cpython cimport PyThreadState_Get, Type, _PyType_Lookup

cdef enum:
    RECENT_DTYPES = 32

cdef object classify, canonical_name, view_of
cdef dict type_tokens = {}
cdef list element_names = [None]  # an element is an index here: Triton's name for a dtype, such as "fp32"
cdef list recent_dtypes = [object()] * RECENT_DTYPES
cdef uint8_t recent_elements[RECENT_DTYPES]
cdef int next_recent = 0
cdef void* reading_thread = NULL
torch_dtype_names = [None] * TORCH_DTYPES


def configure(classify_value, name_dtype, view):
    """`classify_value(value)` gives the Kind and the name of its type; `name_dtype` raises KeyError if unknown."""
    global classify, canonical_name, view_of
    classify, canonical_name, view_of = classify_value, name_dtype, view


def attach_torch(Py_ssize_t offset, functions):
    """`functions` are addresses, in the order of the struct."""
    torch.offset = offset
    for index, address in enumerate(functions):
        (<size_t*>&torch.data_ptr)[index] = address


cdef TypeInfo* learn_type(PyObject* value) except NULL:
    cdef Type* cls = Py_TYPE(value)
    _PyType_Lookup(cls, "data_ptr")  # gives the type a version tag
    cdef uint32_t version = cls.tp_version_tag
    cdef TypeInfo* info = &types[version % TYPE_CACHE]
    cdef TypeInfo* spare = &types[(version + TYPE_CACHE // 2) % TYPE_CACHE]  # so that two types never take turns
    if spare.version == version and version != 0:
        return spare
    kind, name = classify(<object>value)
    cdef TypeInfo learnt = TypeInfo(version, kind, type_tokens.setdefault(name, len(type_tokens)))
    if info.version != 0:
        spare[0] = info[0]
    info[0] = learnt
    return info


cdef int learn_tensor(PyObject* tensor, int32_t dtype) except -1:
    torch_dtype = (<object>tensor).dtype
    cdef int element = dtype_element(torch_dtype)
    if dtype != TORCH_DTYPES - 1:
        torch_dtype_names[dtype] = str(torch_dtype)
        torch.elements[dtype] = element
    return element


cdef int dtype_element(dtype) except -1:
    """The element for any library's dtype; 0 if Triton has none."""
    global next_recent
    cdef int i
    for i in range(RECENT_DTYPES):
        if <PyObject*>recent_dtypes[i] == <PyObject*>dtype:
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


cdef int read_element(PyObject* value) except -1:
    """The element type of an array; 0 if it has none that Triton knows."""
    cdef uint32_t kind = type_info(value).kind
    if kind == TENSOR:
        return tensor_element(value)
    if kind == POINTER:
        return (<Pointer>value).element
    dtype = getattr(<object>value, "dtype", None)
    return dtype_element(dtype) if dtype is not None else 0


cdef int read_address(PyObject* value, uint64_t* address) except -1:
    """Store what `value.data_ptr()` gives. Return 1 if that is known to be device memory."""
    global reading_thread
    cdef uint32_t kind = type_info(value).kind
    if kind == TENSOR:
        tensor_address(value, address)
        return tensor_on_device(value)
    if kind == POINTER:
        if (<Pointer>value).keep is FOLLOW:
            return read_address(<PyObject*>(<Pointer>value).owner, address)
        address[0] = (<Pointer>value).address
        return (<Pointer>value).on_device
    method = getattr(<object>value, "data_ptr", None)
    if method is None:
        raise TypeError(f"a pointer must be an int, None or have a data_ptr method, not {type(<object>value).__name__}")
    reading_thread = PyThreadState_Get()
    try:
        result = method()
    finally:
        reading_thread = NULL
    if not isinstance(result, int):
        raise TypeError(f"data_ptr() must return an int, not {type(result).__name__}")
    address[0] = read_unsigned(result)
    return 0


def is_reading():
    """Whether the `data_ptr()` call in progress on this thread is the reader's own."""
    return reading_thread == PyThreadState_Get()


cdef int64_t read_large_int(PyObject* value) except? -1:
    return PyLong_AsLongLong(<object>value)


cdef uint64_t read_unsigned(value) except? -1:
    return PyLong_AsUnsignedLongLong(PyNumber_Index(value))


cdef object FOLLOW = object()
cdef dict dtypes = {}  # by element; Triton tells dtypes apart by their hash, so they must never be freed


@cython.final
@cython.freelist(64)
cdef class Pointer:
    """An address with an element type, which Triton takes as a tensor. Made by `fastlaunch.pointer`."""

    @staticmethod
    def of(address, dtype, owner=None, home=None, bint on_device=False, keep=None, bint hidden_stream=False):
        """With `address` None, the pointer follows `owner.data_ptr()`."""
        cdef Pointer pointer = Pointer.__new__(Pointer)
        if dtype is not None:
            pointer.element = dtype_element(dtype)
            if pointer.element == 0:
                raise TypeError(f"Triton has no element type for {dtype}")
        pointer.address = read_unsigned(address) if address is not None else 0
        pointer.keep = keep if address is not None else FOLLOW
        pointer.owner, pointer.home = owner, home
        pointer.on_device, pointer.hidden_stream = on_device, hidden_stream
        return pointer

    def data_ptr(self):
        cdef uint64_t address
        read_address(<PyObject*>self, &address)
        return address

    @property
    def dtype(self):
        if self.element not in dtypes:
            dtypes[self.element] = view_of(self).dtype
        return dtypes[self.element]

    @property
    def element_name(self):
        return element_names[self.element]

    def __getattr__(self, name):
        # The shape and what else Triton and users' callbacks ask of a tensor are worked out on demand.
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(view_of(self), name)

    def __repr__(self):
        return f"pointer({self.data_ptr():#x}, {self.element_name!r})"
