# Look a key up without making a Python object of it.

cdef class Entry:
    """The base of what a table holds."""

    cdef uint64_t hash
    cdef bytes key
    cdef const uint64_t* words  # of the key
    cdef Entry next


cdef inline uint64_t hash_key(Words* key) noexcept:
    cdef uint64_t result = 0
    cdef Py_ssize_t i
    for i in range(key.size):  # no multiplication waits for another
        result = (result << 7 | result >> 57) + key.data[i] * 0x9E3779B97F4A7C15ULL
    return (result ^ result >> 32) * 0x9E3779B97F4A7C15ULL >> 32


cdef inline bint has_key(PyObject* entry, Words* key) noexcept:
    cdef const uint64_t* words = (<Entry>entry).words
    cdef Py_ssize_t i
    if Py_SIZE(<PyObject*>(<Entry>entry).key) != 8 * key.size:
        return False
    for i in range(key.size):
        if words[i] != key.data[i]:
            return False
    return True


cdef inline PyObject* look_up(PyObject* table, Words* key) noexcept:
    """The entry, or NULL."""
    cdef PyObject* buckets = <PyObject*>(<Table>table).buckets
    cdef PyObject* entry = items(buckets)[hash_key(key) & (Py_SIZE(buckets) - 1)]
    while likely(entry != Py_None):
        if likely(has_key(entry, key)):
            return entry
        entry = <PyObject*>(<Entry>entry).next
    return NULL


@cython.final
cdef class Table:
    cdef list buckets  # a power of two of them, each a chain of entries
    cdef Py_ssize_t size

    def __cinit__(self):
        self.buckets = [None] * 4

    cdef int put(self, Words* key, Entry entry) except -1:
        """Add the entry, in place of any with the same key."""
        entry.hash = hash_key(key)
        entry.key = as_bytes(key)
        entry.words = <const uint64_t*><char*>entry.key
        cdef PyObject* old = look_up(<PyObject*>self, key)
        if old != NULL:
            self.refill([other for other in self.entries() if <PyObject*>other != old])
        elif self.size >= len(self.buckets):
            self.refill(self.entries())
        link(self.buckets, entry)
        self.size += 1
        return 0

    cdef list entries(self):
        cdef list found = []
        cdef Entry entry
        for entry in self.buckets:
            while entry is not None:
                found.append(entry)
                entry = entry.next
        return found

    cdef int refill(self, list entries) except -1:
        """Hold exactly these entries."""
        cdef list buckets = [None] * (4 << len(entries).bit_length())
        dropped = self.entries()  # freeing one can run code, which must find the table whole
        for entry in dropped:
            (<Entry>entry).next = None
        for entry in entries:
            link(buckets, entry)
        self.buckets, self.size = buckets, len(entries)
        return 0


cdef int link(list buckets, Entry entry) except -1:
    cdef Py_ssize_t index = entry.hash & (len(buckets) - 1)
    entry.next = buckets[index]
    buckets[index] = entry
    return 0
