/* A libcuda.so.1 that runs nothing. Every call is answered by a Python handler (fake_cuda_api.py), except that in quiet
 * mode the calls of a warm launch are answered here, so that timings show only the launcher's own cost.
 *
 * Each function forwarded takes only integers and pointers, which the ABI passes alike whatever their types. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

typedef uint64_t word;
enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, FIRST_CONTEXT = 0xC000 };

int (*recording_handler)(const char *name, const word *args);
int recording_version; /* of CUDA */
int recording_quiet;
unsigned recording_quiet_seconds; /* that a quiet launch blocks for */
word recording_quiet_launches;

static __thread word context;
static __thread word streams[8];

int recording_agree(void) { return SUCCESS; } /* the handler once Python has gone */
word recording_context(void) { return context; }
void recording_set_context(word value) { context = value; }
void recording_set_stream(int device, word stream) { streams[device] = stream; }

/* These stand in for torch's getters. */
static __thread int default_device, pending_device = -1;
void recording_set_default_device(int device) { default_device = device; }
void recording_set_pending_device(int device) { pending_device = device; }
static inline int current_device(void) {
    return pending_device >= 0 ? pending_device : context ? (int)context - FIRST_CONTEXT : default_device;
}
int recording_current_device(void) { return current_device(); }
int recording_get_device(int8_t *device) {
    *device = current_device();
    return SUCCESS;
}
word recording_current_stream(int device) { return streams[device]; }
int recording_get_stream(int device, word *stream) {
    *stream = streams[device];
    return SUCCESS;
}

#define ASK(name, ...) recording_handler(name, (const word[15]){__VA_ARGS__})
#define FORWARD(name) \
    int name(word a, word b, word c, word d, word e, word f) { return ASK(#name, a, b, c, d, e, f); }

int cuLaunchKernelEx(word config, word function, word params, word extra) {
    if (!recording_quiet) return ASK("cuLaunchKernelEx", config, function, params, extra);
    __atomic_add_fetch(&recording_quiet_launches, 1, __ATOMIC_RELAXED);
    if (recording_quiet_seconds) sleep(recording_quiet_seconds);
    return SUCCESS;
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

int cuTensorMapEncodeTiled(word map, word a, word b, word c, word d, word e, word f, word g, word h, word i, word j,
                           word k) {
    if (!recording_quiet) return ASK("cuTensorMapEncodeTiled", map, a, b, c, d, e, f, g, h, i, j, k);
    memset((void *)map, 0, 128);
    return SUCCESS;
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
FORWARD(cuStreamUpdateCaptureDependencies)
FORWARD(cuGraphNodeGetType)
FORWARD(cuGraphGetEdges)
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
