"""Look a key up without making a Python object of it."""

cimport cython
from libc.string cimport memcmp, memcpy, memset

from fastlaunch._cpython cimport Py_None, Py_SIZE, items
from fastlaunch._frame cimport reserve


cdef class Entry:
    """The base of what a table holds."""


cdef inline uint64_t hash_key(Buffer* key) except? 0:
    cdef uint64_t word, result = key.size
    cdef Py_ssize_t at = 0
    reserve(key, 8)
    memset(key.data + key.size, 0, 8)
    while at < key.size:
        memcpy(&word, key.data + at, 8)
        result = (result ^ word) * 0x9E3779B97F4A7C15ULL
        result ^= result >> 32
        at += 8
    return result


@cython.final
cdef class Table:
    def __cinit__(self):
        self.buckets = [None] * 4

    cdef PyObject* find(self, Buffer* key) except? NULL:
        """The entry, borrowed, or NULL."""
        cdef uint64_t code = hash_key(key)
        cdef PyObject* entry = items(self.buckets)[code & (Py_SIZE(<PyObject*>self.buckets) - 1)]
        while entry != Py_None:
            if ((<Entry>entry).hash == code and Py_SIZE(<PyObject*>(<Entry>entry).key) == key.size
                    and memcmp(<char*>(<Entry>entry).key, key.data, key.size) == 0):
                return entry
            entry = <PyObject*>(<Entry>entry).next
        return NULL

    cdef int put(self, Buffer* key, Entry entry) except -1:
        """Add the entry, in place of any with the same key."""
        entry.hash = hash_key(key)
        entry.key = (<char*>key.data)[:key.size]
        cdef PyObject* old = self.find(key)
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
