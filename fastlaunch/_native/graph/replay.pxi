# Tell whether a recording fits a call, and if so replay it: allocate its results, launch, and repeat its effects.

cdef enum:
    PREFETCH_DISTANCE = 6  # in inputs


# A tensor that the recorded call found. Inputs that overlap make up one region.
cdef struct Input:
    int32_t register, region  # the region is -1 if only the tensor's signature was used
    int64_t offset  # in the region
    uint64_t alignment
    int64_t storage_offset, storage_size  # that it must have, unless the size is -1
    Py_ssize_t words  # of its signature


cdef struct Region:
    uint64_t size
    uint64_t address  # when the regions were last found not to overlap
    bint is_written


cdef uint64_t ticks = 0


cdef inline uint64_t next_tick() noexcept:
    global ticks
    ticks += 1
    return ticks


cdef class Replay:
    """The warm half of a recording. Regions are those of the inputs, then one for each of the `allocations`.

    - `flags` are (getter, value) pairs.
    - `inputs` are (register, region, offset, alignment, storage offset, storage size, signature).
    - `regions` are (size, is written) pairs.
    - `allocations` are (function, arguments) pairs that each give a tensor.
    - `finish` is called with the objects in the registers `operands`, then the allocations, and gives the result.
      An int stands for the allocation with that index, and None for None.
    - `locks` are held throughout, since the call may have taken them.
    """

    cdef readonly Guards guards
    cdef public list executables
    cdef readonly Py_ssize_t failed  # the register at which the last match failed, or -1 for a flag of torch's
    cdef readonly Py_ssize_t kernels
    cdef readonly uint64_t made_at, used_at  # in ticks; 0 if it has not been replayed
    cdef int device
    cdef uint32_t settings
    cdef tuple flags, allocations, operands, locks
    cdef object finish
    cdef Input* inputs
    cdef TensorImage* images  # of the inputs, then blank ones as far as prefetching looks
    cdef Region* regions
    cdef Py_ssize_t input_count, region_count
    cdef bytes signatures

    def __init__(self, Guards guards not None, int device, flags, inputs, regions, allocations, operands, finish,
                 Py_ssize_t kernels, locks):
        refresh_process()
        self.made_at, self.locks = next_tick(), tuple(locks)
        self.guards, self.device, self.settings, self.kernels = guards, device, process_state().settings, kernels
        self.flags, self.allocations, self.operands = tuple(flags), tuple(allocations), tuple(operands)
        self.finish, self.executables, self.signatures = finish, [], b"".join([found[6] for found in inputs])
        self.inputs, self.input_count = <Input*>allocate(len(inputs) * sizeof(Input)), len(inputs)
        self.regions, self.region_count = <Region*>allocate(len(regions) * sizeof(Region)), len(regions)
        cdef size_t image_bytes = (len(inputs) + PREFETCH_DISTANCE) * sizeof(TensorImage)
        self.images = <TensorImage*>memset(allocate(image_bytes), 0, image_bytes)
        cdef Input* given = self.inputs
        for found in inputs:
            given.register, given.region, given.offset, given.alignment = found[:4]
            given.storage_offset, given.storage_size, given.words = found[4], found[5], len(found[6]) // 8
            given += 1
        for index, (size, is_written) in enumerate(regions):
            self.regions[index] = Region(size, 0, is_written)

    def __dealloc__(self):
        PyMem_RawFree(self.inputs)
        PyMem_RawFree(self.images)
        PyMem_RawFree(self.regions)

    def fits(self, tuple values not None):
        """Whether a call of its site with these values, positional then keyword, could be replayed. For benchmarks."""
        cdef uint64_t* addresses = <uint64_t*>alloca(8 * self.region_count)
        cdef Frame* frame = acquire_frame()
        try:
            return len(values) == self.guards.arguments and match_replay(
                self, tuple_items(<PyObject*>values), self.device, frame, addresses)
        finally:
            release_frame(frame)


cdef bint match_replay(Replay self, PyObject** values, int device, Frame* frame, uint64_t* addresses) except -1:
    """If it fits: `addresses` has each input region's, and the frame's last holds are the inputs and the operands."""
    cdef Py_ssize_t i
    self.failed = -1
    if device != self.device or process_state().settings != self.settings or not flags_hold(self.flags):
        return False
    if not guards_hold(self.guards, values, frame):
        self.failed = self.guards.failed
        return False
    cdef PyObject** registers = self.guards.registers
    cdef Py_ssize_t first = frame.held.size
    cdef uint64_t* imaged = <uint64_t*>alloca(8 * self.input_count)
    hold_inputs(self, registers, room_to_hold(frame, self.input_count), imaged)
    for i in range(Py_SIZE(<PyObject*>self.operands)):
        hold(frame, registers[small_int(tuple_items(<PyObject*>self.operands)[i])])
    cdef PyObject** tensors = <PyObject**>frame.held.data + first
    return read_inputs(self, tensors, imaged, &frame.key, addresses) and are_apart(self, addresses)


cdef void hold_inputs(Replay self, PyObject** registers, PyObject** tensors, uint64_t* imaged) noexcept:
    """Comparing a model's tensors is mostly waiting for memory, so each is compared as it is held.

    `imaged` gets the address of each that matches its image, and 0 for the others.
    """
    cdef Input* inputs = self.inputs
    cdef TensorImage* image = self.images
    cdef Py_ssize_t i, line
    for i in range(self.input_count):
        for line in range(0, 192, 64):
            prefetch(image[PREFETCH_DISTANCE].tensor_place + line)
        prefetch(image[PREFETCH_DISTANCE].storage_place + HEADER_BYTES)
        prefetch(<char*>image[PREFETCH_DISTANCE].grad_witness)
        tensors[i] = registers[inputs[i].register]
        incref(tensors[i])
        imaged[i] = image.address if matches_image(image, tensors[i]) else 0
        image += 1


cdef bint read_inputs(Replay self, PyObject** tensors, const uint64_t* imaged, Words* words,
                      uint64_t* addresses) except -1:
    cdef const uint64_t* expected = <const uint64_t*><char*>self.signatures
    cdef Input* found
    cdef uint64_t address
    cdef Py_ssize_t i, last_region = -1
    for i in range(self.input_count):
        found = self.inputs + i
        self.failed, address = found.register, imaged[i]
        if unlikely(address == 0):
            if not has_signature(found, tensors[i], expected, words, &address):
                return False
            take_image(self.images + i, tensors[i], address, (found.words - 2) // 2)
        if found.region > last_region:  # the inputs are in the order of their regions
            addresses[found.region], last_region = address - found.offset, found.region
        elif found.region >= 0 and addresses[found.region] != address - found.offset:
            return False
        if unlikely(address == 0 and found.region >= 0):  # its storage has been resized to nothing
            return False
        expected += found.words
    return True


cdef bint has_signature(Input* found, PyObject* tensor, const uint64_t* expected, Words* words,
                        uint64_t* address) except -1:
    words.size = 0
    if (dispatch_keys(tensor) != expected[0] or not put_signature(words, tensor, found.alignment, address)
            or words.size != found.words or memcmp(words.data, expected, 8 * found.words) != 0):
        return False
    return found.storage_size < 0 or has_storage_of(tensor, found.storage_offset, found.storage_size)


cdef bint are_apart(Replay self, uint64_t* addresses) noexcept:
    """Whether no region that is written overlaps another. Only those that have moved are looked at."""
    cdef Region* regions = self.regions
    cdef Py_ssize_t i, j
    for i in range(self.region_count):
        if addresses[i] != regions[i].address:
            for j in range(self.region_count):
                if (addresses[i] < addresses[j] + regions[j].size and addresses[j] < addresses[i] + regions[i].size
                        and i != j and (regions[i].is_written or regions[j].is_written)):
                    return False
    for i in range(self.region_count):
        regions[i].address = addresses[i]
    return True


cdef object run_replay(Replay self, Executable executable, Frame* frame, uint64_t* addresses):
    """After `match_replay`. `addresses` has room for the allocations'."""
    cdef Py_ssize_t i, count = Py_SIZE(<PyObject*>self.allocations)
    for i in range(count):
        allocate_tensor, arguments = <tuple>tuple_items(<PyObject*>self.allocations)[i]
        tensor_address(hold_object(frame, allocate_tensor(*<tuple>arguments)), addresses + self.region_count + i)
    if executable.handle != NULL:
        executable.launch_at(addresses)
    cdef PyObject** end = <PyObject**>frame.held.data + frame.held.size
    if type(self.finish) is int:
        return <object>(end - count)[<Py_ssize_t>self.finish]
    count += Py_SIZE(<PyObject*>self.operands)
    return PyObject_Vectorcall(self.finish, end - count, count, NULL) if self.finish is not None else None
