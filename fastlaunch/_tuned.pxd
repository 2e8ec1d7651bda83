from fastlaunch._call cimport Call
from fastlaunch._cpython cimport PyObject


cdef object run(kernel, Call* call)
cdef object run_heuristics(kernel, Call* call)
cdef object run_autotuner(tuner, Call* call)
cdef object run_jit(kernel, Call* call)
