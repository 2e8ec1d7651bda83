"""Shows that the tests can fail: breaks each guard in turn, rebuilds, and expects a test to notice.

It edits the sources, so `make guards` runs it on a copy. Arguments select guards by name.
"""

import os
import subprocess
import sys
from pathlib import Path

# name: (file, the guard, what it becomes, the tests that should notice)
GUARDS = {
    "dict watcher": ("base/watch.pxi", "epoch += key == NULL or key != unwatched_key", "pass", "state"),
    "type watcher": ("base/watch.pxi", "    epoch += 1\n    return 0", "    return 0", "state"),
    "dict version": ("base/watch.pxi", "dict_version(mapping) != memo.version or ", "", "state"),
    "folded 1": ("args/key.pxi", "(bits == 1) * FOLD", "0", "arguments"),
    "divisible int": ("args/key.pxi", "(bits % 16 == 0) * ALIGN", "0", "arguments"),
    "aligned pointer": ("args/key.pxi", "(address % 16 == 0) * ALIGN", "0", "arguments"),
    "element type": ("args/key.pxi", "TAG_ARRAY + 4 * element", "TAG_ARRAY", "arguments"),
    "int width": ("args/key.pxi", "TAG_I32 if INT32_MIN <= number <= INT32_MAX else TAG_I64", "TAG_I32", "arguments"),
    "constexpr int": ("args/key.pxi", "TAG_INT | bits[i] << 8", "TAG_INT", "arguments"),
    "constexpr float": ("args/key.pxi", "put_bytes(&frame.key, &number, 8)", "0", "arguments"),
    "function source": ("args/key.pxi", 'getattr(value, "hash", None) or value.cache_key', "value.__name__", "state"),
    "descriptor layout": ("args/key.pxi", "if info.kind != Kind.DESCRIPTOR:", "if False:", "descriptors"),
    "tensor moved in a callback": ("args/key.pxi", "or address != reading.bits[i]", "", "torch"),
    "type version": ("args/types.pxi", "info.version == version and version != 0)", "info.version != 0)", "arguments"),
    "descriptor version": (
        "args/descriptor.pxi",
        "found.version != reliable_version(attributes) or ",
        "",
        "descriptors",
    ),
    "knobs": ("triton/dispatch.pxi", "self.settings | process_state().settings", "self.settings", "properties"),
    "kernel debug": (
        "triton/dispatch.pxi",
        "self.settings | process_state().settings",
        "process_state().settings",
        "state",
    ),
    "own data_ptr": ("args/tensor.pxi", " and overrides_address(instance_dict(tensor))", " and False", "torch"),
    "inline attributes": ("args/tensor.pxi", " or has_inline_attributes(tensor)", "", "torch"),
    "guarded storage": ("args/tensor.pxi", " and not storage[torch.fields.is_guarded]", "", "torch"),
    "new descriptor": ("args/descriptor.pxi", " or address % 16 != 0", "", "torch"),
    "replaced dict": ("base/watch.pxi", "getset_of(found)[0] = &watched_dict_access", "pass", "state"),
    "pending device": ("driver/current.pxi", "likely(context_tells_device)", "True", "state"),
    "shared subscript": ("triton/entry.pxi", "Py_REFCNT(kept) != 1", "False", "surface"),
    "wrapped launch": ("triton/launcher.pxi", " and (<Launcher>launcher).detour is None", "", "surface"),
    "device": ("triton/dispatch.pxi", " and self.device == device", "", "state"),
    "binder": ("base/bind.pxi", " and <PyObject*>(<Plan>plan).basis == basis", "", "state"),
    "keyword names": ("base/bind.pxi", "if tuple_items(expected)[i] != given[i]:", "if False:", "calls"),
    "launcher": (
        "triton/dispatch.pxi",
        ' or attribute(&variant.run_memo, found, "_run") != <PyObject*>variant.launcher',
        "",
        "state",
    ),
    "key after compiling": (
        "triton/dispatch.pxi",
        " and key == as_bytes(&frame.key)",
        " and restore_key(frame, key)",
        "state",
    ),
    "pre-run hooks": ("triton/dispatch.pxi", "self.pre_run_calls[0] != 0", "False", "properties"),
    "grid edits": ("triton/dispatch.pxi", "is_unedited(shown, recipe.keys, bound[0], count[0])", "True", "calls"),
    "globals": (
        "triton/globals.pxi",
        "if version != self.version or version == 0:\n            found",
        "if False:\n            found",
        "state",
    ),
    "constexpr global": ("triton/globals.pxi", "self.verified.value is self.verified_value", "True", "state"),
    "launch hooks": ("triton/knobs.pxi", "hooks.enter_calls[0] | hooks.exit_calls[0]", "hooks.enter_calls[0]", "hooks"),
    "getters": ("triton/knobs.pxi", "unlikely(not process.has_own_getters)", "False", "state"),
    "replaced run": ("triton/layer.pxi", "layer.has_stock_run or <PyObject*>layer == kernel", "True", "state"),
    "same grid": ("args/grid.pxi", "!= small_int(tuple_items(known)[i])", "< 0", "calls"),
    "config edits": ("triton/autotuner.pxi", " or kwargs_version != choice.kwargs_version", "", "tuning"),
    "tuner cache": ("triton/autotuner.pxi", " and is_current((<TunedEntry>tuned).epoch)", "", "tuning"),
    "tuning dtypes": ("triton/autotuner.pxi", "tensor_dtype(value) if is_tensor", "0 if is_tensor", "torch"),
    "heuristic's dict": ("triton/heuristics.pxi", "Py_REFCNT(<PyObject*>shown) == 1 and ", "", "tuning"),
    "heuristic's edits": ("triton/heuristics.pxi", " and is_unedited(shown, plan.keys, values, size)", "", "tuning"),
    "heuristic's code": (
        "triton/heuristics.pxi",
        "not has_codes(plan.recipe, functions)",
        "plan.recipe is None",
        "tuning",
    ),
    "grid's code": ("triton/callbacks.pxi", ".codes)[0] == code", ".codes)[0] != NULL", "calls"),
    "integer range": ("args/pack.pxi", "if size < 8 and (number", "if False and (number", "arguments"),
    "pageable memory": ("args/pack.pxi", "if not on_device and address[0] != 0", "if False", "arguments"),
    "fixed function": ("prepared/compiled.py", " if _launch.is_frozen(value)", "", "prepared"),
    "fixed under a heuristic": ("prepared/compiled.py", "if not wrappers:", "if True:", "prepared"),
    "pointer's stream": ("args/key.pxi", "if (<Pointer>value).producer_stream is not None", "if False", "arrays"),
    "bound arrays": ("prepared/unchanged.pxi", "if now != before:", "if False:", "prepared"),
    "bound extent": ("prepared/unchanged.pxi", "sizeof(TensorState)) != 0", "8) != 0", "prepared"),
    "bound hooks": ("prepared/bound.pxi", "if config.pre_hook is not None:", "if False:", "prepared"),
    "captured binary": ("submit/capturing.pxi", "        callback()", "        pass", "captures"),
    "events in a capture": ("submit/ordering.pxi", "return is_capturing(producer)", "return True", "captures"),
    "loaded divisibility": ("prepared/params.pxi", "unlikely(bits & self.mask)", "False", "loaded"),
    "read-only arrays": ("args/arrays.pxi", "|= pointer.read_only", "|= False", "arrays"),
    "storage size": ("triton/ranges.pxi", "size <= INT32_MAX", "size <= INT32_MAX + <int64_t>1", "amd"),
    "range rule": ("triton/ranges.pxi", "text == NULL or last_text_is_true", "True", "amd"),
    "own range": ("args/tensor.pxi", 'type_lookup(cls, "ptr_range") != NULL or ', "", "amd"),
    "HIP's last error": ("driver/hip.pxi", "    hip.hipGetLastError()\n", "", "amd"),
    "graph guards": (
        "graph/replay.pxi",
        "if not guards_hold(self.guards, values, frame):",
        "if guards_hold(self.guards, values, frame) and False:",
        "graphs/",
    ),
    "graph overlap": ("graph/replay.pxi", " and are_apart(self, addresses)", "", "graphs/"),
    "graph signature": ("graph/replay.pxi", "memcmp(words.data, expected, 8 * found.words) != 0", "False", "graphs/"),
    "graph autograd": ("graphs/recorder.py", "and not tensor.is_leaf", "and False", "graphs/"),
    "patched descriptor class": (
        "triton/construction.pxi",
        "version != described_version",
        "constructor is None",
        "torch",
    ),
    "graph's gradient flag": ("graph/signature.pxi", "image.grad_witness[0] or", "image.requires_grad or", "graphs/"),
    "set members": ("graph/guards.pxi", "watch_word(self, &members.table[i].key)", "pass", "graphs/"),
    "graph flags": ("graph/replay.pxi", " or not flags_hold(self.flags)", "", "graphs/"),
    "graph requires_grad": ("graph/signature.pxi", "requires_grad(tensor) == image.requires_grad", "True", "graphs/"),
    "same instructions": (
        "graphs/overlap.py",
        "before <= after and after.total() == before.total() + 2",
        "True",
        "graphs/",
    ),
    "last tensor map": (
        "args/tensormap.pxi",
        " and are_same_fields(fields, &self.last_fields, self.rank)",
        "",
        "descriptors",
    ),
    "loaded element": ("prepared/params.pxi", " or (<PointerParam>param).element not in (0, element)", "", "arrays"),
    "graph order": ("graphs/schedule.py", "before.update(readers.pop(place, ()))", "pass", "graphs/"),
}
# These have nothing to guard on some Pythons. Watchers came with 3.12. In 3.14, dicts lost their versions and tensors
# gained inline attributes.
UNUSED = {"inline attributes"} if sys.version_info < (3, 14) else {"dict version", "descriptor version", "config edits"}
if sys.version_info < (3, 12):
    UNUSED |= {"dict watcher", "type watcher", "replaced dict", "device", "set members"}
HELPERS = """

cdef bint restore_key(Frame* frame, bytes key) except -1:
    frame.key.size = 0
    return put_bytes(&frame.key, <char*>key, len(key)) == 0
"""


def tests_pass(*files):
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", "--force"]
    subprocess.run(build, check=True, capture_output=True, env={**os.environ, "FASTLAUNCH_QUICK_BUILD": "1"})
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--hip=gfx942" if files == ("amd",) else "--recording",
        "-x",
        *(f"tests/{name}" if name.endswith("/") else f"tests/test_{name}.py" for name in files),
    ]
    return subprocess.run(command, capture_output=True).returncode == 0


def main(names):
    if unused := sorted(UNUSED.intersection(names)):
        print(f"not used on this Python: {', '.join(unused)}")
    names = [name for name in names if name not in UNUSED]
    if not tests_pass(*{GUARDS[name][3] for name in names}):
        sys.exit("the tests fail with every guard in place")
    missed = []
    for name in names:
        file, guard, broken, tests = GUARDS[name]
        path = Path("fastlaunch", "_native" * file.endswith(".pxi"), file)
        source = path.read_text()
        if guard not in source:
            sys.exit(f"{name}: the guard is no longer in {file}")
        path.write_text(source.replace(guard, broken, 1) + HELPERS * ("restore_key" in broken))
        try:
            missed += [name] * tests_pass(tests)
        finally:
            path.write_text(source)
        print(f"{name}: {'NOT NOTICED' if name in missed else 'noticed'}", flush=True)
    print(f"{len(names) - len(missed)} of {len(names)} noticed")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(GUARDS)))
