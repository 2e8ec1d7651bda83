/* What the two recording libraries share: each thread's device and stream, and the way to the Python handler.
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
int recording_version; /* of CUDA or HIP */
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

static int launch_quietly(void) {
    __atomic_add_fetch(&recording_quiet_launches, 1, __ATOMIC_RELAXED);
    if (recording_quiet_seconds) sleep(recording_quiet_seconds);
    return SUCCESS;
}
