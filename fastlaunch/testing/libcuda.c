/* A libcuda.so.1 that runs nothing. Every call is answered by a Python handler (fake_cuda_api.py), except that in quiet
 * mode the calls of a warm launch are answered here, so that timings show only the launcher's own cost. */
#include "recording.h"

int cuLaunchKernelEx(word config, word function, word params, word extra) {
    return recording_quiet ? launch_quietly() : ASK("cuLaunchKernelEx", config, function, params, extra);
}

int cuCtxGetCurrent(word *out) {
    *out = context;
    return recording_quiet ? SUCCESS : ASK("cuCtxGetCurrent", 0);
}

int cuCtxGetDevice(int *out) {
    *out = context - FIRST_CONTEXT;
    return context ? SUCCESS : INVALID_CONTEXT;
}
int cuCtxGetDevice_v2(int *out, word of) {
    *out = (of ? of : context) - FIRST_CONTEXT;
    return of || context ? SUCCESS : INVALID_CONTEXT;
}

int cuPointerGetAttribute(word *out, word attribute, word address) {
    if (!recording_quiet) return ASK("cuPointerGetAttribute", (word)out, attribute, address);
    *out = address;
    return SUCCESS;
}

int cuDriverGetVersion(int *out) {
    static int version;
    int status = recording_quiet && version ? SUCCESS : ASK("cuDriverGetVersion", (word)&version);
    *out = version;
    return status;
}

/* A caller may keep a map, so a quiet driver gives the real one too. It asks once for each geometry. */
int cuTensorMapEncodeTiled(word *map, unsigned kind, unsigned rank, word address, word *extents, word *strides,
                           unsigned *box, unsigned *steps, unsigned a, unsigned b, unsigned c, unsigned d) {
    static struct { word geometry, map[16]; } known[251];
    word geometry = (word)kind << 40 | (word)rank << 32 | a << 24 | b << 16 | c << 8 | d;
    for (unsigned i = 0; i < rank && i < 5; i++)
        geometry = (((geometry * 0x9E3779B1 + extents[i]) * 0x9E3779B1 + (i ? strides[i - 1] : 0)) * 0x9E3779B1
                    + box[i]) * 0x9E3779B1 + steps[i];
    if (recording_quiet && known[geometry % 251].geometry == geometry) {
        memcpy(map, known[geometry % 251].map, 128);
        map[0] = address;
        return SUCCESS;
    }
    int status = ASK("cuTensorMapEncodeTiled", (word)map, kind, rank, address, (word)extents, (word)strides, (word)box,
                     (word)steps, a, b, c, d);
    if (status == SUCCESS) {
        memcpy(known[geometry % 251].map, map, 128);
        known[geometry % 251].geometry = geometry;
    }
    return status;
}

int cuTensorMapEncodeIm2col(word map, word a, word b, word c, word d, word e, word f, word g, word h, word i, word j,
                            word k, word l, word m, word n) {
    if (!recording_quiet) return ASK("cuTensorMapEncodeIm2col", map, a, b, c, d, e, f, g, h, i, j, k, l, m, n);
    memset((void *)map, 0, 128);
    return SUCCESS;
}

int cuStreamIsCapturing(word stream, int *out) {
    *out = 0;
    return recording_quiet ? SUCCESS : ASK("cuStreamIsCapturing", stream, (word)out);
}

int cuGraphExecKernelNodeSetParams(word graph, word node, word params) {
    return recording_quiet ? SUCCESS : ASK("cuGraphExecKernelNodeSetParams", graph, node, params);
}

int cuGraphLaunch(word graph, word stream) { return recording_quiet ? SUCCESS : ASK("cuGraphLaunch", graph, stream); }

FORWARD(cuInit)
FORWARD(cuGetErrorName)
FORWARD(cuGetErrorString)
FORWARD(cuDeviceGet)
FORWARD(cuDeviceGetCount)
FORWARD(cuDeviceGetName)
FORWARD(cuDeviceGetAttribute)
FORWARD(cuDevicePrimaryCtxRetain)
FORWARD(cuCtxSetCurrent)
FORWARD(cuCtxSynchronize)
FORWARD(cuCtxGetLimit)
FORWARD(cuCtxSetLimit)
FORWARD(cuModuleLoadData)
FORWARD(cuModuleUnload)
FORWARD(cuModuleGetFunction)
FORWARD(cuModuleGetGlobal)
FORWARD(cuModuleGetFunctionCount)
FORWARD(cuModuleEnumerateFunctions)
FORWARD(cuFuncGetName)
FORWARD(cuFuncLoad)
FORWARD(cuThreadExchangeStreamCaptureMode)
FORWARD(cuMemcpyHtoD)
FORWARD(cuMemcpyDtoH)
FORWARD(cuMemcpyHtoDAsync)
FORWARD(cuMemcpyDtoHAsync)
FORWARD(cuEventQuery)
FORWARD(cuEventSynchronize)
FORWARD(cuStreamQuery)
FORWARD(cuFuncGetAttribute)
FORWARD(cuFuncSetAttribute)
FORWARD(cuFuncSetCacheConfig)
FORWARD(cuFuncGetParamInfo)
FORWARD(cuOccupancyMaxActiveBlocksPerMultiprocessor)
FORWARD(cuOccupancyMaxActiveClusters)
FORWARD(cuMemAlloc)
FORWARD(cuMemFree)
FORWARD(cuMemsetD8Async)
FORWARD(cuMemcpyAsync)
FORWARD(cuEventCreate)
FORWARD(cuEventDestroy)
FORWARD(cuEventRecord)
FORWARD(cuEventElapsedTime)
FORWARD(cuStreamCreate)
FORWARD(cuStreamDestroy)
FORWARD(cuStreamSynchronize)
FORWARD(cuStreamWaitEvent)
FORWARD(cuStreamBeginCapture)
FORWARD(cuStreamEndCapture)
FORWARD(cuStreamGetCaptureInfo)
FORWARD(cuGraphGetNodes)
FORWARD(cuGraphDestroy)
FORWARD(cuGraphInstantiateWithFlags)
FORWARD(cuGraphExecDestroy)

int cuStreamGetCaptureInfo_v3(word stream, word status, word id, word graph, word nodes, word *edges, word count) {
    static const word plain_edge;
    if (edges) *edges = (word)&plain_edge;
    return cuStreamGetCaptureInfo(stream, status, id, graph, nodes, count);
}

/* The CUDA version that first had a function, where that is after 12.0. */
static int first_version(const char *name) {
    static const struct { const char *name; int version; } later[] = {
        {"cuFuncGetName", 12030}, {"cuFuncGetParamInfo", 12040}, {"cuFuncLoad", 12040},
        {"cuModuleEnumerateFunctions", 12040}, {"cuModuleGetFunctionCount", 12040},
    };
    for (size_t i = 0; i < sizeof later / sizeof *later; i++)
        if (strcmp(name, later[i].name) == 0) return later[i].version;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **out, int version, word flags, int *found) {
    (void)flags;
    *out = NULL;
    if (version > recording_version) return INVALID_VALUE;
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (version >= 12030 && strcmp(name, "cuStreamGetCaptureInfo") == 0) name = "cuStreamGetCaptureInfo_v3";
    if (strcmp(name, "cuGetProcAddress") == 0) name = "cuGetProcAddress_v2";
    if (version >= first_version(name)) *out = dlsym(self, name);
    dlclose(self);
    if (found) *found = *out == NULL;
    return SUCCESS;
}

/* The driver exports the current forms of these under versioned names. */
extern __typeof__(cuEventDestroy) cuEventDestroy_v2 __attribute__((alias("cuEventDestroy")));
extern __typeof__(cuGraphExecKernelNodeSetParams) cuGraphExecKernelNodeSetParams_v2
    __attribute__((alias("cuGraphExecKernelNodeSetParams")));
