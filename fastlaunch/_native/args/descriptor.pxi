# Find the fields of a tensor descriptor, which may be edited between any two launches.

cdef enum:
    MAX_RANK = 5
    RECENT_DESCRIPTORS = 256  # two of one launch in the same place would evict each other on every call


# Borrowed from the instance dict while that has this version; NULL if not in it.
cdef struct Descriptor:
    uint64_t version
    PyObject* base
    PyObject* shape
    PyObject* strides
    PyObject* block_shape
    PyObject* layout
    PyObject* padding
    PyObject* tf32


cdef Descriptor recent_descriptors[RECENT_DESCRIPTORS]


cdef inline Descriptor* fields_of(descriptor) noexcept:
    """Valid until Python code next runs. The key and the packer both need them, and one pass finds them all."""
    cdef PyObject* attributes = instance_dict(<PyObject*>descriptor)
    cdef Descriptor* found = &recent_descriptors[(<size_t>attributes >> 6) % RECENT_DESCRIPTORS]
    if unlikely(attributes == NULL or found.version != reliable_version(attributes) or found.version == 0):
        find_fields(found, attributes)
    return found


cdef void find_fields(Descriptor* found, PyObject* attributes) noexcept:
    cdef Py_ssize_t position = 0
    cdef PyObject* name
    cdef PyObject* value
    memset(found, 0, sizeof(Descriptor))
    while attributes != NULL and PyDict_Next(attributes, &position, &name, &value):
        found.version = reliable_version(attributes)
        if <object>name is "base":
            found.base = value
        elif <object>name is "shape":
            found.shape = value
        elif <object>name is "strides":
            found.strides = value
        elif <object>name is "block_shape":
            found.block_shape = value
        elif <object>name is "layout":
            found.layout = value
        elif <object>name is "padding":
            found.padding = value
        elif <object>name is "round_f32_to_tf32":
            found.tf32 = value


cdef inline object field(descriptor, PyObject* found, name):
    return <object>found if likely(found != NULL) else getattr(descriptor, name)


cdef bint is_valid_descriptor(descriptor, int64_t most_elements) noexcept:
    """Whether Triton's checks of a new descriptor are sure to pass. False leaves them to Triton."""
    cdef Descriptor* found = fields_of(descriptor)
    cdef uint64_t address = 0
    cdef int element
    if not (found.base and found.shape and found.strides and found.block_shape and found.padding):
        return False
    if <object>found.padding is not "zero" or (found.tf32 != NULL and found.tf32 != Py_False):
        return False
    if read_plain(found.base, &address, &element) < DEVICE_TENSOR or address % 16 != 0:
        return False
    cdef int64_t shape[MAX_RANK]
    cdef int64_t strides[MAX_RANK]
    cdef int64_t block[MAX_RANK]
    cdef Py_ssize_t i, rank = read_extents(found.shape, shape)
    if rank == 0 or read_extents(found.strides, strides) != rank or read_extents(found.block_shape, block) != rank:
        return False
    cdef int64_t elements = 1, item_size = known_item_size(found.base)
    for i in range(rank):
        elements *= block[i]
        if elements > most_elements or block[i] & (block[i] - 1) or (i + 1 < rank and strides[i] * item_size % 16):
            return False
    return strides[rank - 1] == 1


cdef inline bint is_sequence(PyObject* value) noexcept:
    return Py_TYPE(value).tp_flags & (Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS) != 0


cdef inline Py_ssize_t read_extents(PyObject* sequence, int64_t* out, Py_ssize_t most=MAX_RANK) noexcept:
    """How many there are, if this is a sequence of at most `most` small positive ints; else 0."""
    if not is_sequence(sequence) or Py_SIZE(sequence) > most:
        return 0
    cdef Py_ssize_t i, count = Py_SIZE(sequence)
    cdef PyObject** values = items(sequence)
    for i in range(count):
        if unlikely(not is_small_int(values[i]) or small_int(values[i]) <= 0):
            return 0
        out[i] = small_int(values[i])
    return count
