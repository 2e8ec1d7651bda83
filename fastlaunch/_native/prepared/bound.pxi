# A prepared kernel's launch, packed once.

@cython.final
cdef class Bound(Callable):
    """What `bind` gives."""

    cdef Handle handle
    cdef tuple values, names
    cdef Packed packed  # None if there is more to each launch than the driver call
    cdef object producer_stream  # if not None, gives the stream
    cdef bint has_stream
    cdef tuple arrays  # whose addresses can change
    cdef bytes addresses

    cdef object call(self, Call* call):
        cdef LaunchConfig config
        if unlikely(call.positional or call.keywords or self.handle.closed):
            self.refuse()
        if Py_SIZE(<PyObject*>self.arrays):
            self.check_addresses()
        if unlikely(self.packed is None or (self.handle.layers is not None and has_launch_hooks()) or is_intercepted()):
            return self.invoke(None)
        config = self.packed.config
        if not self.has_stream and likely(self.producer_stream is None):
            current_stream(self.packed.spec.device, &config.stream)
        elif not self.has_stream:
            config.stream = resolve_stream(self.producer_stream)
        call_driver(self.packed.spec, &config, self.packed.packing.params)
        self.handle.counters.fast += 1

    cdef int refuse(self) except -1:
        check_open(self.handle)
        raise TypeError(f"{self.handle.name}: a bound launch takes no arguments")

    cdef object invoke(self, on_capture):
        cdef Call call = call_of(self.values, self.names)
        return invoke(self.handle, <PyObject*>self.grid, &call, <PyObject*>on_capture)

    cdef int check_addresses(self) except -1:
        cdef uint64_t* expected = <uint64_t*><char*>self.addresses
        cdef uint64_t address
        cdef Py_ssize_t i
        cdef PyObject* array
        for i in range(Py_SIZE(<PyObject*>self.arrays)):
            array = tuple_items(<PyObject*>self.arrays)[i]
            if type_info(array).kind == Kind.TENSOR:
                tensor_address(array, &address)
            else:
                address = address_now(<object>array)
            if address != expected[i]:
                raise RuntimeError(f"{self.handle.name}: an array has moved from {expected[i]:#x} to {address:#x} "
                                   "since it was bound: bind it again")
        return 0


cdef uint64_t address_now(array) except? -1:
    cdef Streams streams = Streams(False, NULL)
    cdef uint64_t address
    pointer = convert_array(array, &streams, 0)
    read_address(<PyObject*>pointer, &address)
    return address


def bind_launch(Handle handle not None, grid, tuple args not None, dict kwargs not None):
    cdef Bound bound = Bound.__new__(Bound)
    cdef list caught = [], arrays = [], addresses = []
    cdef Packed packed
    bound.handle, bound.grid, bound.values, bound.names = handle, grid, args + tuple(kwargs.values()), tuple(kwargs)
    bound.has_stream = kwargs.get("stream") is not None and handle._takes("stream")
    fast = handle.counters.fast
    bound.invoke(caught.append)
    handle.counters.fast -= handle.counters.fast > fast  # that was no launch
    producer_streams = set()
    for packed in caught:  # none if the grid is empty
        has_workspace = kwargs.get("workspace") is not None and handle._takes("workspace")
        allocates = packed.spec.profile_scratch is not None or (packed.spec.has_scratch and not has_workspace)
        for index, array, address, _ in packed.arrays:
            if allocates and index >= packed.spec.layout.parameters - packed.spec.hidden:
                continue
            if type(array) is not Pointer:
                producer_streams.add(None)
            elif (<Pointer>array).producer_stream is not None:
                producer_streams.add((<Pointer>array).producer_stream)
            array = handle._movable(array)
            if array is not None:
                arrays.append(array)
                addresses.append(address.to_bytes(8, "little"))
        # One launch call is all it takes if no two streams have to be ordered.
        in_order = (all([stream is None or callable(stream) for stream in producer_streams])
                    and (bound.has_stream or len(producer_streams) <= 1))
        if in_order and not allocates:
            bound.packed, bound.producer_stream = packed, next(iter(producer_streams), None)
    bound.arrays, bound.addresses = tuple(arrays), b"".join(addresses)
    return bound
