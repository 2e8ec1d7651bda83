"""Shows that the tests can fail: breaks each guard in turn, rebuilds, and expects a test to notice.

It edits the sources, so `make guards` runs it on a copy. Arguments select guards by name.
"""

import os
import subprocess
import sys
from pathlib import Path

# name: (file, the guard, what it becomes, the tests that should notice)
GUARDS = {
    "dict watcher": ("_watch.pyx", "epoch += key == NULL or key != unwatched_key", "pass", "state"),
    "type watcher": ("_watch.pyx", "    epoch += 1\n    return 0", "    return 0", "state"),
    "dict version": ("_watch.pyx", "dict_version(mapping) != memo.version or ", "", "state"),
    "folded 1": ("_key.pyx", "(bits == 1) * FOLD", "0", "arguments"),
    "divisible int": ("_key.pyx", "(bits % 16 == 0) * ALIGN", "0", "properties"),
    "aligned pointer": ("_key.pyx", "(address % 16 == 0) * ALIGN", "0", "arguments"),
    "element type": ("_key.pyx", "TAG_ARRAY + 4 * element", "TAG_ARRAY", "properties"),
    "int width": ("_key.pyx", "TAG_I32 if INT32_MIN <= number <= INT32_MAX else TAG_I64", "TAG_I32", "arguments"),
    "constexpr int": ("_key.pyx", "TAG_INT | bits[i] << 8", "TAG_INT", "arguments"),
    "constexpr float": ("_key.pyx", "put_bytes(&frame.key, &number, 8)", "0", "arguments"),
    "function source": ("_key.pyx", 'getattr(value, "hash", None) or value.cache_key', "value.__name__", "state"),
    "descriptor layout": ("_key.pyx", "if info.kind != Kind.DESCRIPTOR:", "if False:", "descriptors"),
    "tensor moved in a callback": ("_key.pyx", "or address != reading.bits[i]", "", "torch"),
    "type version": ("_read.pyx", "info.version == version and version != 0)", "info.version != 0)", "arguments"),
    "descriptor version": ("_descriptor.pyx", "found.version != reliable_version(attributes) or ", "", "descriptors"),
    "knobs": ("_dispatch.pyx", "self.settings | process.settings", "self.settings", "properties"),
    "kernel debug": ("_dispatch.pyx", "self.settings | process.settings", "process.settings", "state"),
    "device": ("_dispatch.pyx", " and self.device == device", "", "state"),
    "binder": ("_bind.pyx", " and <PyObject*>(<Plan>plan).basis == basis", "", "state"),
    "keyword names": ("_bind.pyx", "if tuple_items(expected)[i] != given[i]:", "if False:", "calls"),
    "launcher": (
        "_dispatch.pyx",
        ' or attribute(&variant.run_memo, found, "_run") != <PyObject*>variant.launcher',
        "",
        "state",
    ),
    "key after compiling": (
        "_dispatch.pyx",
        " and key == as_bytes(&frame.key)",
        " and restore_key(frame, key)",
        "state",
    ),
    "pre-run hooks": ("_dispatch.pyx", "self.pre_run_calls[0] != 0", "False", "properties"),
    "grid edits": ("_dispatch.pyx", "likely(is_untouched(shown, version))", "True", "calls"),
    "globals": (
        "_globals.pyx",
        "if version != self.version or version == 0:\n            found",
        "if False:\n            found",
        "state",
    ),
    "constexpr global": ("_globals.pyx", "self.verified.value is self.verified_value", "True", "state"),
    "launch hooks": ("_knobs.pyx", "hooks.enter_calls[0] | hooks.exit_calls[0]", "hooks.enter_calls[0]", "hooks"),
    "getters": ("_knobs.pyx", "unlikely(not process.has_own_getters)", "False", "state"),
    "replaced run": ("_layer.pyx", "layer.has_stock_run or <PyObject*>layer == kernel", "True", "state"),
    "same grid": ("_grid.pyx", "!= small_int(tuple_items(known)[i])", "< 0", "calls"),
    "config edits": ("_autotuner.pyx", " or kwargs_version != choice.kwargs_version", "", "tuning"),
    "tuner cache": ("_autotuner.pyx", " and (<Tuned>tuned).epoch == epoch", "", "tuning"),
    "tuning dtypes": ("_autotuner.pyx", "TAG_ARRAY + tensor_dtype(value)", "TAG_ARRAY", "torch"),
    "heuristic's dict": ("_heuristics.pyx", " and Py_REFCNT(<PyObject*>shown) == 1", "", "tuning"),
    "integer range": ("_pack.pyx", "if size < 8 and (number", "if False and (number", "arguments"),
    "pageable memory": ("_pack.pyx", "if not on_device and address[0] != 0", "if False", "arguments"),
    "fixed function": ("prepared/compiled.py", " if _core.is_frozen(value)", "", "prepared"),
    "fixed under a heuristic": ("prepared/compiled.py", "if not wrappers:", "if True:", "prepared"),
    "pointer's stream": ("_key.pyx", "if (<Pointer>value).home is not None", "if False", "arrays"),
    "bound address": ("_bound.pyx", "if address != expected[i]:", "if False:", "prepared"),
    "graph outside tensors": ("_graph.pyx", " and recording.is_current(frame, grad)", "", "graphs"),
    "graph overlap": ("_graph.pyx", "    key_overlaps(frame, spans, count)\n", "", "graphs"),
    "graph strides": ("_replay.pyx", "put_word(&frame.key, strides[i])", "pass", "graphs"),
    "graph failed update": ("_replay.pyx", "every = self.in_doubt", "every = False", "graphs"),
}
HELPERS = """

cdef bint restore_key(Frame* frame, bytes key) except -1:
    frame.key.size = 0
    return put_bytes(&frame.key, <char*>key, len(key)) == 0
"""


def tests_pass(*files):
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", "--force"]
    subprocess.run(build, check=True, capture_output=True, env={**os.environ, "FASTLAUNCH_QUICK_BUILD": "1"})
    command = [sys.executable, "-m", "pytest", "--recording", "-x", *(f"tests/test_{name}.py" for name in files)]
    return subprocess.run(command, capture_output=True).returncode == 0


def main(names):
    if not tests_pass(*{GUARDS[name][3] for name in names}):
        sys.exit("the tests fail with every guard in place")
    missed = []
    for name in names:
        file, guard, broken, tests = GUARDS[name]
        path = Path("fastlaunch", file)
        source = path.read_text()
        if guard not in source:
            sys.exit(f"{name}: the guard is no longer in {file}")
        path.write_text(source.replace(guard, broken, 1) + HELPERS)
        try:
            missed += [name] * tests_pass(tests)
        finally:
            path.write_text(source)
        print(f"{name}: {'NOT NOTICED' if name in missed else 'noticed'}", flush=True)
    print(f"{len(names) - len(missed)} of {len(names)} noticed")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(GUARDS)))
