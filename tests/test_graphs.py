"""Graphs. These tests run on either driver: on the recording one, NumPy does what each launch would have done."""

import collections
import copy
import ctypes
import gc
import random
import struct
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import fastlaunch

from kernels import copy_tile, copy_with_device_descriptor

torch = pytest.importorskip("torch")
SIZE = 64


@triton.jit(do_not_specialize=["n"])
def mix(out, x, y, n, scale):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at, mask=at < n) * scale.to(tl.int32) + tl.load(y + at, mask=at < n), mask=at < n)


def mixed(x, y, scale=3.0, out=None):
    out = torch.empty_like(x) if out is None else out
    mix[(1,)](out, x, y, x.numel(), scale)
    return out


def emulate(launch):
    def ints(parameter, count):
        return np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(launch.integer(parameter)))

    if launch.name == "mix":
        n, (scale,) = launch.integer(3), struct.unpack("f", launch.params[4])
        ints(0, n)[:] = ints(1, n) * int(scale) + ints(2, n)
    elif launch.name == "_fill":
        ints(0, launch.integer(1))[:] = launch.integer(2, signed=True)
    elif launch.name == "_copy":
        ints(0, launch.integer(2))[:] = ints(1, launch.integer(2))


@pytest.fixture
def new(request):
    """Makes int32 tensors that kernels can use."""
    fastlaunch.install()
    if not request.config.on_gpu:
        request.getfixturevalue("driver").on_launch = emulate
    device = "cuda" if request.config.on_gpu else "cpu"
    return lambda *shape: torch.randint(-99, 99, shape or (SIZE,), dtype=torch.int32, device=device)


def check(function, make_args, calls=5, **options):
    """Each call of the graph has the effect of one plain call, and the later ones are replays."""
    graphed = fastlaunch.graph(function, strict=True, **options)
    before = fastlaunch.stats(graphed).fast
    for _ in range(calls):
        args = make_args()
        twins = copy.deepcopy(args)
        torch.testing.assert_close(graphed(*args), function(*twins), rtol=0, atol=0)
        torch.testing.assert_close(args, twins, rtol=0, atol=0)
    assert fastlaunch.stats(graphed).fast - before == calls - 2
    return graphed


def refused(function, args, reason):
    """The function runs plainly with that reason, or under `strict` not at all."""
    graphed, strict = fastlaunch.graph(function), fastlaunch.graph(function, strict=True)
    fastlaunch.reset_stats()
    results = [graphed(*args) for _ in range(4)]
    counts = fastlaunch.stats(graphed)
    assert (
        counts.fast == 0 and counts.launches == 4 and all(reason in found for found in counts.left) and counts.left
    ), counts
    with pytest.raises(fastlaunch.NotReplayable, match=reason):
        for _ in range(2):
            strict(*args)
    return results


def random_program(seed, weight):
    """Launches, views, temporaries, fills, copies and in-place writes."""

    def program(*inputs):
        choose, pool = random.Random(seed), list(inputs)

        def window(size, among):
            base = choose.choice([tensor for tensor in among if tensor.numel() >= size])
            start = choose.randrange(base.numel() - size + 1)
            return base[start : start + size]

        for _ in range(choose.randint(3, 25)):
            size, step = choose.choice([5, 16, 33, SIZE]), choose.randrange(7)
            x, y = (window(size, [*pool, weight]) for _ in range(2))
            if step <= 1:
                pool.append(mixed(x, y, float(choose.randint(-3, 3))))
            elif step == 2:
                target = window(size, pool)
                mixed(target, y.clone(), out=target)
            elif step == 3:
                pool.append(x.new_zeros(size) if choose.random() < 0.5 else torch.full_like(x, 7))
            elif step == 4:
                window(size, pool).copy_(x.clone())
            elif step == 5:
                window(size, pool).fill_(choose.randint(-9, 9))
            elif len(pool) > len(inputs):
                del pool[choose.randrange(len(inputs), len(pool))]
        return [window(5, pool), *choose.sample(pool, 2)]

    return program


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_match_their_plain_runs(new, seed, request, long):
    calls = 1002 if request.config.on_gpu or long else 8
    program = random_program(seed, new())
    graphed, inputs = fastlaunch.graph(program, strict=True), new(calls, 3, SIZE)
    ours, theirs = ([[row.clone() for row in rows] for rows in inputs] for _ in range(2))
    results = [graphed(*args) for args in ours]  # nothing waits for the GPU between these
    expected = [program(*args) for args in theirs]
    for got, wanted in [(results, expected), (ours, theirs)]:
        assert torch.equal(*(torch.cat([tensor for call in side for tensor in call]) for side in (got, wanted)))
    assert fastlaunch.stats(graphed).fast == calls - 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_replay_runs_no_python_and_each_call_has_one_effect(new, mode):
    runs = []

    def step(x, total):
        runs.append(None)
        mixed(x.reshape(8, 8).contiguous().view(-1).data, total.to(torch.int32), 1.0, out=total)

    with mode():
        graphed, x, total = fastlaunch.graph(step, strict=True), new(), new().zero_()
        for count in range(1, 6):
            assert graphed(x, total) is None and torch.equal(total, count * x)
    assert len(runs) == 2


def test_results_are_fresh_and_keep_their_structure_and_aliasing(new):
    Pair, weight = collections.namedtuple("Pair", "whole part"), new()

    def step(x):
        out = mixed(x, x)
        return {
            "pair": Pair(out, out[4:8]),
            "more": [out, out.view(torch.int16)[3:], x, x[2::2], weight, weight[1:], 5],
        }

    graphed, x = check(step, lambda: (new(2, SIZE)[1],)), new()
    first, second = graphed(x), graphed(x)
    assert type(first["pair"]) is Pair and first["pair"].whole.data_ptr() != second["pair"].whole.data_ptr()
    whole, halves, same, view, outside, _, _ = first["more"]
    assert whole is first["pair"].whole and same is x and outside is weight and view.data_ptr() == x.data_ptr() + 8
    assert (first["pair"].part.data_ptr(), halves.data_ptr()) == (whole.data_ptr() + 16, whole.data_ptr() + 6)


def test_everything_that_a_recording_depends_on_is_in_its_key(new):
    def step(x, y, scale=1.0, flags=()):
        flat = x.as_strided((x.numel(),), (1,))
        return mixed(flat, y, scale + len(flags) + 2 * (x is y) + x.stride(0) + x.dim())

    base, graphed = new(4 * SIZE), fastlaunch.graph(step, strict=True)
    x, y = base[:SIZE], base[2 * SIZE : 3 * SIZE]
    calls = [(x, y), (x[:32], y), (x.view(8, 8), y), (x.view(8, 8).T, y), (base[1 : SIZE + 1], y), (x, x), (x, x[:])]
    calls += [
        (x, base[4 : SIZE + 4]),
        (x, base[8 : SIZE + 8]),
        (x, y, 2.0),
        (x, y, 2.0, [1]),
        (x, y, 2.0, {"a": 1, "b": x}),
    ]
    for args in calls * 3:
        assert torch.equal(graphed(*args), step(*args))
    assert graphed.recordings == len(calls) == fastlaunch.stats(graphed).fast


def test_an_argument_is_told_from_the_same_tensor_used_outside(new):
    weight = new()
    graphed = fastlaunch.graph(lambda x: mixed(x, weight), strict=True)
    for x in (weight, weight, new(), weight):
        assert torch.equal(graphed(x), 3 * x + weight)


@pytest.mark.parametrize("change", ["contents", "moved", "freed", "reshaped"])
@pytest.mark.parametrize("subclass", [False, True])
def test_outside_tensors_are_live_and_checked(new, change, subclass):
    kind = type("Weight", (torch.Tensor,), {}) if subclass else torch.Tensor
    weights = [new().as_subclass(kind)]
    graphed = check(lambda x: mixed(x, weights[0], float(weights[0].dim())), lambda: (new(),))
    gone = weakref.ref(weights[0])
    if change == "contents":
        weights[0].add_(1)
    elif change == "moved":
        weights[0].set_(new())
    elif change == "reshaped":
        weights[0].unsqueeze_(0)
    else:
        weights[0] = new().as_subclass(kind)
        assert gone() is None
    x = new()
    assert (graphed(x) == weights[0].dim() * x + weights[0]).all()
    assert fastlaunch.stats(graphed).misses == 2 + (change != "contents")


def test_prepared_launches_and_no_install(new):
    fastlaunch.uninstall()
    handle = fastlaunch.prepare(mix, new(), new(), new(), SIZE, 1.0)
    total = new()
    bound = handle.bind((1,), total, total, total, SIZE, 0.0)

    def step(x):
        out = mixed(x, x)
        handle[(1,)](out, fastlaunch.pointer(out), x, SIZE, 2.0)
        bound()
        return out

    check(step, lambda: (new(),))
    assert not fastlaunch.status()


def test_a_method_and_a_graph_inside_a_graph(new):
    class Layer:
        def __init__(self):
            self.weight = new()

        @fastlaunch.graph(strict=True)
        def forward(self, x):
            return mixed(x, self.weight)

    first, second = Layer(), Layer()
    check(lambda x: second.forward(first.forward(x)), lambda: (new(),))
    x = new()
    assert torch.equal(copy.deepcopy(first).forward(x), 3 * x + first.weight) and first.forward is not second.forward


def test_descriptors_and_scratch_are_pointed_at_the_new_tensors(new, request):
    tile, device_side = triton.jit(copy_tile), triton.jit(copy_with_device_descriptor)

    def step(x, given):
        out, middle = torch.zeros_like(x), torch.empty_like(x)
        device_side[(4,)](x, middle, 64)
        tile[(1,)](TensorDescriptor.from_tensor(middle[16:], [16, 16]), TensorDescriptor.from_tensor(out, [16, 16]))
        tile[(1,)](given, TensorDescriptor.from_tensor(out[32:], [16, 16]))
        return out

    graphed = fastlaunch.graph(step, strict=True)
    triton.set_allocator(lambda size, *_: like.new_empty(size))
    like = new().to(torch.int8)
    for _ in range(4):
        x, other = new(64, 64), new(64, 64)
        out = graphed(x, TensorDescriptor.from_tensor(other, [16, 16]))
    triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)
    if request.config.on_gpu:
        assert torch.equal(out[:16, :16], x[16:32, :16]) and torch.equal(out[32:48, :16], other[:16, :16])
    else:
        copy_in, first, second = request.getfixturevalue("driver").take()[-3:]
        addresses = [int.from_bytes(launch.params[at][:8], "little") for launch in (first, second) for at in (0, 5)]
        assert addresses == [copy_in.integer(1) + 4096, out.data_ptr(), other.data_ptr(), out.data_ptr() + 8192]
    assert fastlaunch.stats(graphed).fast == 2


def test_only_the_nodes_whose_pointers_changed_are_rewritten(new, driver):
    def step(a, b):
        mixed(a, a, out=a)
        mixed(b, b, out=b)

    a, b = new(), new()
    graphed = check(step, lambda: (a, b))
    driver.calls.clear()
    graphed(a, b)
    graphed(a, new())
    assert (driver.calls["cuGraphExecKernelNodeSetParams"], driver.calls["cuGraphLaunch"]) == (1, 2)
    assert driver.calls["cuLaunchKernelEx"] == 0


@pytest.mark.parametrize("function", ["cuGraphExecKernelNodeSetParams", "cuGraphLaunch"])
def test_a_replay_that_fails_is_reported_and_the_next_is_right(new, driver, function):
    graphed, old = check(lambda x: mixed(mixed(x, x), x), lambda: (new(),)), new()
    graphed(old)
    driver.fail(function, 700, after=function != "cuGraphLaunch")
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        graphed(new())
    assert torch.equal(graphed(old), 13 * old)


def test_threads_and_streams_share_no_temporaries(new, request):
    def step(x):
        for _ in range(6):
            x = mixed(x, x, 1.0)
        return x

    graphed, barrier = check(step, lambda: (new(),)), threading.Barrier(8)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()) if request.config.on_gpu else torch.no_grad(), torch.enable_grad():
            inputs = [new() for _ in range(200 if request.config.on_gpu else 20)]
            barrier.wait()
            outputs = [graphed(x) for x in inputs]
            return torch.equal(torch.stack(outputs), 64 * torch.stack(inputs))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert graphed.recordings == 1


KEPT = []
REFUSALS = {
    "other work with torch": lambda x: mixed(x + 1, x),
    "reads a tensor on the host": lambda x: mixed(x, x, float(x[0].item())),
    "host ": lambda x: mixed(x, x, float(x.tolist()[0])),
    "data_ptr": lambda x: mixed(x, x, float(x.data_ptr() % 64)),
    "untyped_storage": lambda x: mixed(x, x, float(x.untyped_storage().nbytes())),
    "storage offset": lambda x: mixed(x.as_strided((8,), (1,), 4), x),
    "outlives": lambda x: KEPT.append(mixed(x, x)) or x,
    "not contiguous": lambda x: mixed(x[::2].contiguous(), x),
    "converts": lambda x: x.float(),
    "returns a": lambda x: Exception,
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_cannot_be_replayed_runs_plainly(new, reason):
    x = new()
    expected = REFUSALS[reason](x)
    for result in refused(REFUSALS[reason], (x,), reason):
        assert result is expected or torch.equal(result, expected)
    KEPT.clear()


def test_a_function_that_swallows_the_refusal_or_raises(new):
    def swallowing(x):
        try:
            return mixed(x + 1, x)
        except BaseException:
            return x

    refused(swallowing, (new(),), "other work")
    failing = fastlaunch.graph(lambda x: mixed(x, x)[SIZE])
    for _ in range(3):
        with pytest.raises(IndexError):
            failing(new())


def test_arguments_that_cannot_be_keyed_or_are_changed(new):
    refused(lambda x, settings: mixed(x, x), (new(), object()), "type object")
    graphed = fastlaunch.graph(lambda x, log: log.append(1) or mixed(x, x))
    logs = [[] for _ in range(4)]
    for log in logs:
        graphed(new(), log)
    assert logs == [[1]] * 4


def test_foreign_gpu_work_is_noticed_by_the_capture(new):
    x = new()
    handle, caught = fastlaunch.prepare(mix, x, x, x, SIZE, 1.0), []
    fastlaunch._launch.intercept(caught.append)
    handle[(1,)](x, x, x, SIZE, 1.0)
    fastlaunch._launch.intercept(None)
    expected = x * 2**4
    graphed = fastlaunch.graph(
        lambda: fastlaunch._launch.launch_packed(caught[0], triton.runtime.driver.active.get_current_stream(0))
    )
    for _ in range(4):
        graphed()
    assert fastlaunch.stats(graphed).left == {"it does other GPU work": 3} and torch.equal(x, expected)
    refused(lambda: handle[(1,)](x, x, x, SIZE, 1.0, stream=0), (), "another stream")


def test_autograd(new):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return mixed(x.view(torch.int32), x.view(torch.int32), 0.0).view(torch.float32)

    x = new().float().requires_grad_()
    assert all(result.grad_fn for result in refused(Scale.apply, (x,), "autograd"))
    with torch.no_grad():
        graphed = check(Scale.apply, lambda: (x,))
    graphed = fastlaunch.graph(Scale.apply)
    assert [graphed(x.detach()).grad_fn for _ in range(3)] == [None] * 3 and graphed(x).grad_fn


def test_launch_hooks(new, monkeypatch):
    seen, graphed = [], check(lambda x: mixed(x, x), lambda: (new(),), calls=3)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", seen.append)
    refused(graphed.__wrapped__, (new(),), "hooks")
    assert len(seen) == 4


def test_a_stream_that_is_already_capturing(new):
    from fastlaunch.gpu import capture

    x, out = new(), new()
    graphed = fastlaunch.graph(lambda x, out: mixed(x, x, out=out))
    for _ in range(3):
        graphed(x, out)
    with capture.capturing() as captured, fastlaunch._launch.on_stream(captured.stream):
        graphed(x, out)
    assert captured.node_count() == 1 and fastlaunch.stats(graphed).left == {"the stream is already capturing": 1}


def test_recordings_are_bounded_and_can_be_released(new):
    graphed, x = fastlaunch.graph(lambda x, scale: mixed(x, x, scale), max_recordings=3), new()
    for scale in [1, 1, 2, 2, 3, 3, 1, 4, 4, 1, 3, 4]:
        assert torch.equal(graphed(x, float(scale)), (scale + 1) * x)
    assert (graphed.recordings, fastlaunch.stats(graphed).fast) == (3, 4)
    graphed.release()
    assert graphed.recordings == 0


@pytest.mark.parametrize("what", ["arguments", "rotation", "outside"])
def test_keys_that_keep_changing_stop_being_recorded(new, what):
    x, weights, runs = new(), [new()], []
    graphed = fastlaunch.graph(lambda x, n: runs.append(None) or mixed(x, weights[0]), max_recordings=2)
    for step in range(100):
        weights[0] = new() if what == "outside" else weights[0]
        assert torch.equal(
            graphed(x, {"arguments": step, "rotation": step % 5, "outside": 0}[what]), 3 * x + weights[0]
        )
    counts = fastlaunch.stats(graphed)
    assert counts.misses < 10 and counts.left["its arguments or outside tensors keep changing"] > 50


def test_a_graph_holds_no_tensor_and_frees_its_recordings(new, driver):
    graphed, x = fastlaunch.graph(lambda x: mixed(mixed(x, x), x)), new()
    gc.collect()
    driver.calls.clear()
    references = [weakref.ref(graphed(x)) for _ in range(3)] + [weakref.ref(x)]
    del x
    assert not any(reference() is not None for reference in references)
    graphed.release()
    assert driver.calls["cuGraphExecDestroy"] == 1 and driver.calls["cuStreamDestroy"] == driver.calls["cuStreamCreate"]


def test_temporaries_share_memory_when_their_uses_do_not_meet(new, driver):
    def chain(x):
        for _ in range(10):
            x = mixed(x, x, 1.0)
        return x

    check(chain, lambda: (new(),))(new())
    assert len({launch.integer(0) for launch in driver.take()[-10:]}) == 3
