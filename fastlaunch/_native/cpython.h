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

/* Borrowed, or NULL. The public getter would create a dict for an object that has none. */
static inline PyObject* instance_dict(PyObject* owner) {
    PyObject** place = _PyObject_GetDictPtr(owner);
    return place != NULL ? *place : NULL;
}
