# Allocate and pack the scratch memory of a launch.

cdef tuple allocate_scratch(LaunchSpec spec, Request* request):
    blocks = <object>request.grid[0] * request.grid[1] * request.grid[2] * spec.ctas
    stream = <size_t>request.stream
    workspace = (<LaunchOverrides>request.overrides).workspace if request.overrides != NULL else None
    name = spec.layout.name
    return (spec.scratch.get(blocks, stream, workspace, name) if spec.scratch is not None else None,
            spec.profile_scratch.get(blocks, stream, None, name) if spec.profile_scratch is not None else None)


cdef int pack_scratch(ParamLayout layout, Packing* packing, PyObject* array) except -1:
    try:
        return pack_pointer(packing, array)
    except Exception as error:
        raise errors.blame(error, layout.name, "scratch memory")
