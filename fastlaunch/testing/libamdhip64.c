/* A libamdhip64.so that runs nothing. As in libcuda.c, calls are answered in Python (calls/hip.py), except for those of a
 * warm launch in quiet mode. Triton finds every function through hipGetProcAddress. */
#include "recording.h"

enum { NOT_FOUND = 500 };

static __thread int last_error;
static int noted(int status) { return status == SUCCESS ? SUCCESS : (last_error = status); }

static int hipGetLastError(void) {
    int status = last_error;
    last_error = SUCCESS;
    return status;
}
int recording_last_error(void) { return last_error; }

static const char *hipGetErrorString(word status) {
    const char *text = "unknown error";
    ASK("hipGetErrorString", status, (word)&text);
    return text;
}

static int hipPointerGetAttribute(word *out, word attribute, word address) {
    if (!recording_quiet) return noted(ASK("hipPointerGetAttribute", (word)out, attribute, address));
    *out = address;
    return SUCCESS;
}

#define LAUNCH(name) \
    static int name(word function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c, \
                    unsigned shared, word stream, word params, word extra) { \
        if (recording_quiet) return launch_quietly(); \
        return noted(ASK(#name, function, x, y, z, a, b, c, shared, stream, params, extra)); \
    }
#define NOTE(name) \
    static int name(word a, word b, word c, word d) { return noted(ASK(#name, a, b, c, d)); }
#define LAUNCHES(each) each(hipModuleLaunchKernel) each(hipModuleLaunchCooperativeKernel)
#define OTHERS(each) \
    each(hipGetDeviceProperties) each(hipModuleLoadDataEx) each(hipModuleUnload) each(hipModuleGetFunction) \
    each(hipFuncGetAttribute) each(hipDrvLaunchKernelEx)

LAUNCHES(LAUNCH)
OTHERS(NOTE)

int hipDriverGetVersion(int *out) {
    *out = recording_version;
    return SUCCESS;
}

#define OFFER(function) \
    if (strcmp(name, #function) == 0) *out = (void *)function;

int hipGetProcAddress(const char *name, void **out, int version, word flags, int *found) {
    (void)version, (void)flags;
    *out = NULL;
    LAUNCHES(OFFER) OTHERS(OFFER) OFFER(hipGetLastError) OFFER(hipGetErrorString) OFFER(hipPointerGetAttribute)
    if (found) *found = *out == NULL;
    return *out ? ASK("hipGetProcAddress", 0) : NOT_FOUND;
}
