# Hand the interpreter's trace and profile events to a Python subclass, leaving out the many that it has no use for.

cdef extern from "frameobject.h":
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetLasti(frame) (2 * (frame)->f_lasti)
    #define PyThreadState_EnterTracing(thread) ((thread)->tracing++, (thread)->cframe->use_tracing = 0)
    #define PyThreadState_LeaveTracing(thread) ((thread)->tracing--, (thread)->cframe->use_tracing = 1)
    #endif
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1
    ctypedef struct PyThreadState:
        Py_tracefunc c_tracefunc, c_profilefunc
        PyObject* c_traceobj
        PyObject* c_profileobj
    int PyTrace_CALL, PyTrace_RETURN, PyTrace_LINE, PyTrace_OPCODE
    int PyTrace_C_CALL, PyTrace_C_RETURN, PyTrace_C_EXCEPTION
    int PyFrame_GetLasti(PyFrameObject* frame)
    void PyEval_SetTrace(Py_tracefunc function, PyObject* argument)
    void PyEval_SetProfile(Py_tracefunc function, PyObject* argument)
    void PyThreadState_EnterTracing(PyThreadState* thread)
    void PyThreadState_LeaveTracing(PyThreadState* thread)


cdef class EventSource:
    """Follows one call on this thread. `entered` gives each Python frame a state, which is one of these:

    - A dict from instruction offsets to actions. `reached` is called before each such instruction, and `calling`
      before each call of a built-in function.
    - None: the frame is passed over, and the frames below it are shown to `entered`.
    - False: the frame and all below it are passed over.

    If `entered` or `calling` gives a (state, callback) pair, the callback is called when that call ends.
    """

    cdef list states, callbacks  # of the frames and built-in calls in progress
    cdef bint is_listening, awaits_opcode, has_missed_opcodes

    # A subclass supplies these.

    def entered(self, frame):
        raise NotImplementedError

    def reached(self, frame, action):
        raise NotImplementedError

    def calling(self, frame, function):
        """None, or the callback."""
        raise NotImplementedError

    def run(self, function, tuple args, dict kwargs):
        """A debugger or profiler that is in place misses this call, and is put back afterwards."""
        cdef PyThreadState* thread = <PyThreadState*>PyThreadState_Get()
        cdef Py_tracefunc tracer = thread.c_tracefunc, profiler = thread.c_profilefunc
        tracer_argument, profiler_argument = or_none(thread.c_traceobj), or_none(thread.c_profileobj)
        self.states, self.callbacks, self.is_listening = [None], [None], True
        # In the other order, Python 3.12 loses the opcode events of the functions that are running now.
        PyEval_SetProfile(on_profile_event, <PyObject*>self)
        PyEval_SetTrace(on_trace_event, <PyObject*>self)
        try:
            return function(*args, **kwargs)
        finally:
            self.stop()
            if tracer != NULL and thread.c_tracefunc == NULL:
                PyEval_SetTrace(tracer, <PyObject*>tracer_argument)
            if profiler != NULL and thread.c_profilefunc == NULL:
                PyEval_SetProfile(profiler, <PyObject*>profiler_argument)

    def stop(self):
        """The rest of the call runs at full speed."""
        if self.is_listening:
            self.is_listening = False
            PyEval_SetTrace(NULL, NULL)
            PyEval_SetProfile(NULL, NULL)

    @property
    def is_muted(self):
        """Whether any frame in progress has the state False."""
        return self.states[-1] is False

    @property
    def is_complete(self):
        """After `run`: whether every call that began has ended, and each frame with a dict reported its instructions."""
        return len(self.states) == 1 and not self.has_missed_opcodes

    cdef int push(self, state, callback) except -1:
        self.states.append(state)
        self.callbacks.append(callback)
        return 0

    cdef int pop(self) except -1:
        if len(self.states) > 1:
            self.states.pop()
            if (callback := self.callbacks.pop()) is not None:
                callback()
        return 0


cdef int on_trace_event(PyObject* listener, PyFrameObject* frame, int event, PyObject* _argument) except -1:
    cdef EventSource source = <EventSource>listener
    state = source.states[-1]
    if event != PyTrace_LINE:
        source.has_missed_opcodes |= source.awaits_opcode and (event == PyTrace_CALL or event == PyTrace_RETURN)
        source.awaits_opcode = False
    if event == PyTrace_OPCODE:
        if type(state) is dict and (action := (<dict>state).get(PyFrame_GetLasti(frame))) is not None:
            source.reached(<object>frame, action)
    elif event == PyTrace_CALL:
        found = source.entered(<object>frame) if state is not False else False
        if type(found) is tuple:
            source.push(found[0], found[1])
        else:
            source.push(found, None)
        source.awaits_opcode = type(source.states[-1]) is dict
    elif event == PyTrace_RETURN:
        source.pop()
    return 0


cdef int on_profile_event(PyObject* listener, PyFrameObject* frame, int event, PyObject* function) except -1:
    cdef EventSource source = <EventSource>listener
    state = source.states[-1]
    if type(state) is dict and event == PyTrace_C_CALL:
        source.push(state, source.calling(<object>frame, <object>function))
    elif type(state) is dict and (event == PyTrace_C_RETURN or event == PyTrace_C_EXCEPTION):
        source.pop()
    return 0


def call_untraced(function, *args):
    """Call it without trace or profile events. Taking the callbacks away would recompile every running function."""
    cdef PyThreadState* thread = <PyThreadState*>PyThreadState_Get()
    PyThreadState_EnterTracing(thread)
    try:
        return function(*args)
    finally:
        PyThreadState_LeaveTracing(thread)
