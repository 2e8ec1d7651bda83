# Hand the interpreter's events to a Python subclass, leaving out the many that it has no use for.
#
# Calls and returns are profile events. Instructions come from `sys.monitoring`, through `on_instruction`; before Python
# 3.12 they are trace events. Later versions lose those, or crash, when other threads run the same code.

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
    int PY_VERSION_HEX
    int PyTrace_CALL, PyTrace_RETURN, PyTrace_OPCODE, PyTrace_C_CALL
    PyFrameObject* PyEval_GetFrame()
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
        """A profiler that is in place misses this call, and is put back afterwards."""
        cdef PyThreadState* thread = <PyThreadState*>PyThreadState_Get()
        cdef Py_tracefunc tracer = thread.c_tracefunc, profiler = thread.c_profilefunc
        tracer_argument, profiler_argument = or_none(thread.c_traceobj), or_none(thread.c_profileobj)
        self.states, self.callbacks, self.is_listening = [None], [None], True
        PyEval_SetProfile(on_profile_event, <PyObject*>self)
        if PY_VERSION_HEX < 0x030C0000:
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
            PyEval_SetProfile(NULL, NULL)
            if PY_VERSION_HEX < 0x030C0000:
                PyEval_SetTrace(NULL, NULL)

    @property
    def is_muted(self):
        """Whether any frame in progress has the state False."""
        return self.states[-1] is False

    @property
    def is_complete(self):
        """After `run`: whether each call that began has ended, and each frame with a dict reported its instructions."""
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


cdef inline int before_instruction(EventSource source, PyFrameObject* frame, offset) except -1:
    state, source.awaits_opcode = source.states[-1], False
    if type(state) is dict and (action := (<dict>state).get(offset)) is not None:
        source.reached(<object>(frame if frame != NULL else PyEval_GetFrame()), action)
    return 0


def on_instruction(_code, offset):
    cdef PyThreadState* thread = <PyThreadState*>PyThreadState_Get()
    if thread.c_profilefunc == on_profile_event:
        before_instruction(<EventSource>thread.c_profileobj, NULL, offset)


cdef int on_trace_event(PyObject* listener, PyFrameObject* frame, int event, PyObject* _argument) except -1:
    return before_instruction(<EventSource>listener, frame, PyFrame_GetLasti(frame)) if event == PyTrace_OPCODE else 0


cdef int on_profile_event(PyObject* listener, PyFrameObject* frame, int event, PyObject* argument) except -1:
    cdef EventSource source = <EventSource>listener
    state = source.states[-1]
    # A generator that is closed, and so returns nothing, need not run any instruction.
    source.has_missed_opcodes |= source.awaits_opcode and (event != PyTrace_RETURN or argument != NULL)
    source.awaits_opcode = False
    if event == PyTrace_CALL:
        found = source.entered(<object>frame) if state is not False else False
        if type(found) is tuple:
            source.push(found[0], found[1])
        else:
            source.push(found, None)
        source.awaits_opcode = type(source.states[-1]) is dict
    elif type(state) is dict and event == PyTrace_C_CALL:
        source.push(state, source.calling(<object>frame, <object>argument))
    elif event == PyTrace_RETURN or type(state) is dict:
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
