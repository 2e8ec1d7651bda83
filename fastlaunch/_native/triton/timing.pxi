# Time the calls of `kernel[grid]`, for the report of `fastlaunch run`.

cdef extern from "<time.h>":
    ctypedef struct timespec "struct timespec":
        int64_t tv_sec, tv_nsec
    int clock_gettime(int clock, timespec* now)
    int CLOCK_MONOTONIC


cdef enum:
    SAMPLE_EVERY = 61  # a prime, so that a loop's kernels take turns

cdef object sampler
cdef long long quick_launches = 0
cdef double quick_seconds = 0, slow_seconds = 0


cdef inline double seconds() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


def time_launches(sample):
    """`sample(kernel)` gives a context manager, in which a launch is made now and then."""
    global sampler
    sampler = sample
    set_launch_entry(<vectorcallfunc>enter_timed_launch)


def launch_times():
    """How many launches took under a millisecond, their seconds, and the seconds of the others."""
    return quick_launches, quick_seconds, slow_seconds


cdef object enter_timed_launch(function, PyObject** args, size_t nargsf, PyObject* kwnames):
    global quick_launches, quick_seconds, slow_seconds
    if quick_launches % SAMPLE_EVERY == 1 and not is_intercepted():
        quick_launches += 1
        quick_seconds *= quick_launches / (quick_launches - 1.0)  # it counts as an average one
        with sampler(or_none(closed_over(function, 1))):
            return enter_launch(function, args, nargsf, kwnames)
    cdef double start = seconds()
    try:
        return enter_launch(function, args, nargsf, kwnames)
    finally:
        elapsed = seconds() - start
        if elapsed < 1e-3:
            quick_launches, quick_seconds = quick_launches + 1, quick_seconds + elapsed
        else:
            slow_seconds += elapsed
