# Find the fields of a tensor descriptor, which may be edited between any two launches.

cdef enum:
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
