/* Everything that the core takes from CPython outside its public API, and the public calls that older versions lack.
 * `fastlaunch/python_private.py` checks the private parts before they are used, and fastlaunch steps aside if one fails. */
#include <Python.h>

extern char** environ;

/* Public calls that came with later versions. */
#if PY_VERSION_HEX < 0x030B0000
#define PyFloat_Pack2(x, p, le) _PyFloat_Pack2(x, (unsigned char*)(p), le)
#endif
#if PY_VERSION_HEX < 0x030C0000
#define PyFunction_SetVectorcall(f, call) ((f)->vectorcall = (call))
#define PyUnstable_Long_IsCompact(n) ((size_t)(Py_SIZE(n) + 1) < 3)
#define PyUnstable_Long_CompactValue(n) (Py_SIZE(n) * (Py_ssize_t)(n)->ob_digit[0])
#define PyDict_AddWatcher(callback) (PyErr_SetNone(PyExc_RuntimeError), (void)(callback), -1)
#define PyType_AddWatcher PyDict_AddWatcher
#define PyDict_Watch(watcher, mapping) 0
#define PyType_Watch(watcher, cls) 0
typedef int PyDict_WatchEvent;
#endif

/* A number that no other dict, or state of this one, has; 0 where Python has none, and callers then read the dict. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#if PY_VERSION_HEX < 0x030E0000
#define dict_version(d) (((PyDictObject*)(d))->ma_version_tag)
#else
#define dict_version(d) 0
#endif

/* From 3.13, setting an attribute can change an instance's split dict without a new version or a call of a watcher. */
#define dict_changes_silently(d) (PY_VERSION_HEX >= 0x030D0000 && ((PyDictObject*)(d))->ma_values != NULL)

/* Changes with the class or a base; 0 while the class has none. Looking an attribute up gives it one. */
#define type_version(cls) ((cls)->tp_version_tag)

/* The attribute of a class or its bases, without calling descriptors; borrowed, or NULL. */
#define type_lookup(cls, name) _PyType_Lookup(cls, name)

/* The C functions behind a getset descriptor, such as the `__dict__` of a Python class. Assignable. */
#define getset_of(descriptor) (&((PyGetSetDescrObject*)(descriptor))->d_getset)

/* Where an object keeps its instance dict. The word is 0 while the object has no attributes but inline ones. */
#define instance_dict_place(owner) _PyObject_GetDictPtr(owner)

/* From 3.13, an object can hold attributes after its fields, until its dict is asked for. The second byte counts them. */
#if PY_VERSION_HEX >= 0x030D0000
#define has_inline_attributes(owner) \
    (Py_TYPE(owner)->tp_flags & Py_TPFLAGS_INLINE_VALUES && ((char*)(owner))[Py_TYPE(owner)->tp_basicsize + 1])
#else
#define has_inline_attributes(owner) 0
#endif

/* Borrowed, or NULL. The public getter would create a dict for an object that has none. */
static inline PyObject* instance_dict(PyObject* owner) {
    PyObject** place = _PyObject_GetDictPtr(owner);
    return place != NULL ? *place : NULL;
}

/* A copy of a function that has never run, with another closure. `PyFunction_New` would take three times as long, to
 * look up the module's name and the builtins again. */
static inline PyObject* copy_function(PyObject* model, PyObject* closure) {
    PyFunctionObject *from = (PyFunctionObject*)model, *made = PyObject_GC_New(PyFunctionObject, &PyFunction_Type);
    if (made == NULL) return NULL;
    memset((PyObject*)made + 1, 0, sizeof *made - sizeof(PyObject));
#define SHARE(field) made->field = Py_XNewRef(from->field)
    SHARE(func_globals), SHARE(func_builtins), SHARE(func_code), SHARE(func_kwdefaults);
    SHARE(func_name), SHARE(func_qualname), SHARE(func_module), SHARE(func_doc);
#undef SHARE
    made->func_closure = Py_NewRef(closure);
    made->vectorcall = from->vectorcall;
    PyObject_GC_Track(made);
    return (PyObject*)made;
}
