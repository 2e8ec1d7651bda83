"""Arguments, results, kinds of launch, and the limits of a graph."""

import collections
import copy
import dataclasses
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import fastlaunch
from fastlaunch.gpu import capture, release

from graphing import SIZE, assert_same, check, floats, mix, mixed, new, refused, same_as_plain
from samples import copy_tile, copy_with_device_descriptor


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_call_has_one_effect(mode):
    def step(x, total):
        mixed(x.reshape(8, 8).contiguous().view(-1).data, total.to(torch.int32), 1.0, out=total)

    with mode():
        graphed, x, total = fastlaunch.graph(step, strict=True), new(), new().zero_()
        for count in range(1, 6):
            assert graphed(x, total) is None and torch.equal(total, count * x)
    assert (fastlaunch.stats(graphed).fast, fastlaunch.stats(graphed).kernels, fastlaunch.stats(mix).launches) == (
        3,
        3,
        2,
    )


def test_results_are_fresh_and_keep_their_structure_and_aliasing():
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


def test_everything_that_a_recording_depends_on_is_in_its_key():
    def step(x, y, scale=1.0, flags=()):
        flat = x.as_strided((x.numel(),), (1,))
        return mixed(flat, y, scale + len(flags) + 2 * (x is y) + x.stride(0) + x.dim())

    base, graphed = new(4 * SIZE), fastlaunch.graph(step, max_recordings=64)
    x, y = base[:SIZE], base[2 * SIZE : 3 * SIZE]
    calls = [(x, y), (x[:32], y), (x.view(8, 8), y), (x.view(8, 8).T, y), (base[1 : SIZE + 1], y), (x, x), (x, x[:])]
    calls += [
        (x, base[4 : SIZE + 4]),
        (x, base[8 : SIZE + 8]),
        (x, y, 2.0),
        (x, y, 2.0, [1]),
        (x, y, 2.0, {"a": 1, "b": x}),
    ]
    for args in [args for args in calls for _ in range(3)] + calls:
        assert torch.equal(graphed(*args), step(*args))
    assert 2 * len(calls) <= fastlaunch.stats(graphed).fast


def test_an_argument_is_told_from_the_same_tensor_used_outside():
    weight = new()
    graphed = fastlaunch.graph(lambda x: mixed(x, weight, 3.0 + (x is weight)), strict=True)
    for x in (weight, weight, weight, new(), new(), weight, new()):
        assert torch.equal(graphed(x), (3 + (x is weight)) * x + weight)
    assert fastlaunch.stats(graphed).fast == 4


@pytest.mark.parametrize("change", ["contents", "moved", "freed", "reshaped"])
@pytest.mark.parametrize("subclass", [False, True])
def test_outside_tensors_are_live_and_checked(change, subclass):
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
    assert fastlaunch.stats(graphed).misses == 2 + (change == "reshaped")


def test_prepared_launches_and_no_install():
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


def test_a_method_and_a_graph_inside_a_graph():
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


def test_descriptors_and_scratch_are_pointed_at_the_new_tensors(request):
    tile, device_side = triton.jit(copy_tile), triton.jit(copy_with_device_descriptor)

    def step(x, given):
        out, middle = torch.empty_like(x), torch.empty_like(x)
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
        launches = [launch for launch in request.getfixturevalue("driver").take() if launch.name.startswith("copy")]
        copy_in, first, second = launches[-3:]
        addresses = [int.from_bytes(launch.params[at][:8], "little") for launch in (first, second) for at in (0, 5)]
        assert addresses == [copy_in.integer(1) + 4096, out.data_ptr(), other.data_ptr(), out.data_ptr() + 8192]
    assert fastlaunch.stats(graphed).fast == 2


def test_only_the_nodes_whose_pointers_changed_are_rewritten(driver):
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
def test_a_replay_that_fails_is_reported_and_the_next_is_right(driver, function):
    graphed, old = check(lambda x: mixed(mixed(x, x), x), lambda: (new(),)), new()
    graphed(old)
    driver.fail(function, 700, after=function != "cuGraphLaunch")
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        graphed(new())
    assert torch.equal(graphed(old), 13 * old)


def test_threads_and_streams_share_no_temporaries(request):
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


@dataclasses.dataclass
class Settings:
    scale: float
    weight: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Output:
    value: torch.Tensor
    settings: Settings
    more: dict


def test_mutable_arguments_and_dataclass_results():
    def program(wrap):
        step = wrap(lambda x, s: Output(mixed(x, s.weight, s.scale), s, collections.OrderedDict(half=x // 2, n={3})))
        for scale in (1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 1.0):
            settings = Settings(scale, new())
            out = step(new(), settings)
            yield type(out), out.value, out.more, out.settings is settings

    same_as_plain(program, replays=4)


def test_a_list_and_a_dict_that_the_call_changes():
    def step(x, log, table):
        log.append(mixed(x, x))
        table["last"] = log[-1][3:]
        del table["old"]

    def program(wrap):
        graphed = wrap(step)
        for _ in range(5):
            log, table = [1], {"old": 2, "kept": 3}
            graphed(new(), log, table)
            yield log, table, table["last"].data_ptr() - log[1].data_ptr()

    same_as_plain(program, replays=3)


OPERATORS = {
    "matmul": lambda x, w: torch.nn.functional.linear(x, w, w[0]).relu() @ w,
    "attention": lambda x, w: torch.nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "convolution": lambda x, w: torch.nn.functional.conv2d(x.view(1, 4, 8, 8), w[:9].view(4, 4, 3, 3), padding=1),
    "indexing": lambda x, w: (x[w.argmax(1)], x.gather(1, w.argsort(1)), x[2:, ::3].T.contiguous()),
    "casts": lambda x, w: (x.half().double(), x.to(torch.int8), torch.view_as_complex(x.view(16, 8, 2)).conj() * 2),
    "in place": lambda x, w: x.mul_(w).index_copy_(0, w.argsort(1)[0], w).__setitem__(3, 1.5),
    "out": lambda x, w: torch.add(w, 1, out=x)[1],
    "foreach": lambda x, w: torch._foreach_mul_([x, w], 0.5) and None,
    "several results": lambda x, w: (
        torch.max(x, 1),
        *(x + w).chunk(3),
        x.var_mean(0) if hasattr(x, "var_mean") else 0,
    ),
    "constants": lambda x, w: x + torch.tensor([float(at) for at in range(16)], device=x.device),
    "statistics": lambda x, w: torch.nn.functional.batch_norm(x, w[0], w[1].abs_(), training=True),
    "empty": lambda x, w: (torch.cat([x[:0], w]), x[:0] + 1),
    "strided write": lambda x, w: x[:, 1].add_(w[:, 0]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATORS)
def test_torch_operators(name, mode):
    with mode():
        check(OPERATORS[name], lambda: (floats(16, 16), floats(16, 16)))


def test_random_numbers_follow_the_plain_stream():
    def program(wrap):
        step = wrap(lambda x: torch.nn.functional.dropout(x, 0.5) + torch.rand_like(x))
        for at in range(8):
            if at == 6:
                torch.manual_seed(5)
            yield step(floats()), floats(3)

    if threading.active_count() > 1 + sum(thread.daemon for thread in threading.enumerate()):
        pytest.skip("another thread is running")
    same_as_plain(program, replays=6)


def test_a_custom_operator_in_python_is_followed():
    settings = {"scale": 2.0}

    @torch.library.custom_op("graph_tests::scaled", mutates_args=["total"])
    def scaled(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        total.add_(x)
        return mixed(x, x, settings["scale"])

    def program(wrap):
        step, total = wrap(lambda x, total: scaled(x, total) + torch.ops.graph_tests.scaled(x, total)), new()
        for settings["scale"] in [2.0] * 5 + [5.0] * 3:
            yield step(new(), total), total, total._version

    same_as_plain(program)


def test_an_address_that_is_only_tested_for_alignment():
    limits = Settings(16, None)
    step = fastlaunch.graph(lambda x: mixed(x, x, float(x.data_ptr() % limits.scale == 0)), strict=True)
    for start in (0, 0, 4, 1, 1, 5, 8):
        x = new()[start : start + 8]
        assert torch.equal(step(x), x * (start % 4 == 0) + x)
    assert fastlaunch.stats(step).fast == 4


def test_views_that_go_beyond_an_argument():
    def program(wrap):
        step = wrap(lambda x: (x.as_strided((8,), (1,), 4) + 1, x.as_strided((12,), (1,)) * 2, x.storage_offset()))
        for start in (8, 8, 8, 8, 16, 16, 16):
            yield step(new()[start : start + 8])

    same_as_plain(program)


def test_a_kernel_that_goes_beyond_its_tensor():
    def step(x):
        for _ in range(12):
            mix[(1,)](x, x, x, 32, 1.0)

    def program(wrap):
        graphed = wrap(step)
        for _ in range(5):
            base = new()
            graphed(base[:4])
            yield base

    same_as_plain(program, replays=3)


def test_arguments_that_come_to_overlap():
    def program(wrap):
        step = wrap(lambda x, y: (x.add_(1), y * 2)[1])
        for start in (32, 32, 32, 32, 4, 0, 4, 4, 32):
            base = new()
            yield step(base[:16], base[start : start + 16]), base

    same_as_plain(program)


REFUSALS = {
    "on the host.*item": lambda x: mixed(x, x, float(x[0].item())),
    "on the host.*tolist": lambda x: mixed(x, x, float(x.tolist()[0])),
    "on the host.*bool": lambda x: x + 1 if x[0] else x,
    "nonzero reads": lambda x: x.nonzero(),
    "__getitem__ reads": lambda x: x[x > 0],
    "select reads": lambda x: torch.select(x, 0, x[0].abs() % 4),
    "bound of a slice": lambda x: x[: x[0].abs() % 4] + 1,
    "data_ptr": lambda x: mixed(x, x, float(x.data_ptr() % 64)),
    "calls data_ptr": lambda x: mixed(x, x, float(x.data_ptr() == 0)),
    "untyped_storage": lambda x: mixed(x, x, float(x.untyped_storage().nbytes())),
    "in place": lambda x: (x + 1).unsqueeze_(0),
    "cannot be made again": lambda x: iter([x]) and (lambda: x) and x.__iter__(),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_cannot_be_replayed_runs_plainly_and_says_where(reason):
    x, function = new(), REFUSALS[reason]
    graphed, strict = fastlaunch.graph(function), fastlaunch.graph(function, strict=True)
    for _ in range(5):
        assert_same(*(list(out) if "again" in reason else out for out in (graphed(x), function(x))))
    assert fastlaunch.stats(graphed).fast == 0
    with pytest.raises(fastlaunch.NotReplayable, match=reason) as caught:
        for _ in range(3):
            strict(x)
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value) or "again" in reason


def test_strict_raises_only_before_a_call_has_done_anything():
    total = new().zero_()
    step = fastlaunch.graph(lambda: total.add_(1)[0].item(), strict=True)
    assert [step(), step()] == [1, 2]
    with pytest.raises(fastlaunch.NotReplayable, match="host"):
        step()
    assert total[0] == 2


def test_a_function_that_raises():
    total = new().zero_()
    failing = fastlaunch.graph(lambda: total.add_(1)[SIZE])
    for count in range(1, 7):
        with pytest.raises(IndexError):
            failing()
        assert total[0] == count and torch._C._len_torch_function_stack() == 0


def test_launches_that_cannot_be_seen_or_are_elsewhere():
    x = new()
    handle, caught = fastlaunch.prepare(mix, x, x, x, SIZE, 1.0), []
    fastlaunch._launch.intercept(caught.append)
    handle[(1,)](x, x, x, SIZE, 1.0)
    fastlaunch._launch.intercept(None)
    expected, extension = x * 2**4, fastlaunch._launch.launch_packed
    graphed = fastlaunch.graph(lambda: extension(caught[0], 0))
    for _ in range(4):
        graphed()
    assert "native" in str(fastlaunch.stats(graphed).left) and torch.equal(x, expected)
    other = capture.new_stream()
    refused(lambda: handle[(1,)](x, x, x, 0, 1.0, stream=other), (), "another stream")


def test_autograd():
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


def test_launch_hooks(monkeypatch):
    seen, graphed = [], check(lambda x: mixed(x, x), lambda: (new(),), calls=3)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", seen.append)
    refused(graphed.__wrapped__, (new(),), "hooks")
    assert len(seen) == 7


def test_a_stream_that_is_already_capturing():
    x, out = new(), new()
    graphed, stream = fastlaunch.graph(lambda x, out: mixed(x, x, out=out)), capture.new_stream()
    for _ in range(3):
        graphed(x, out)
    capture.begin(stream)
    with fastlaunch._launch.on_stream(stream):
        graphed(x, out)
    assert capture.last_node(stream)
    capture.abandon(stream)
    assert fastlaunch.stats(graphed).left == {"the stream is already capturing": 1}


def test_recordings_are_bounded_and_can_be_released():
    graphed, x = fastlaunch.graph(lambda x, scale: mixed(x, x, scale), max_recordings=3), new()
    for scale in [1, 1, 2, 2, 3, 3, 1, 4, 4, 1, 3, 4]:
        assert torch.equal(graphed(x, float(scale)), (scale + 1) * x)
    assert (graphed.recordings, fastlaunch.stats(graphed).fast) == (3, 4)
    graphed.release()
    assert graphed.recordings == 0


@pytest.mark.parametrize("what", ["arguments", "rotation", "outside"])
def test_what_keeps_changing_stops_being_recorded(what):
    x, scales = new(), [0.0]
    graphed = fastlaunch.graph(lambda x, n: mixed(x, x, scales[0]), max_recordings=2)
    for step in range(100):
        scales[0] = float(step) if what == "outside" else 0.0
        assert torch.equal(
            graphed(x, {"arguments": step, "rotation": step % 5, "outside": 0}[what]), x * (1 + int(scales[0]))
        )
    counts = fastlaunch.stats(graphed)
    assert counts.misses < 12 and sum(count for reason, count in counts.left.items() if "changing" in reason) > 50


def test_a_graph_holds_nothing_of_the_users():
    class Model:
        def __init__(self):
            self.table = {"weight": [new()]}

    models = {"current": Model()}
    graphed, x = fastlaunch.graph(lambda x: mixed(x + models["current"].table["weight"][0], x)), new()
    gc.collect()
    gc.disable()
    try:
        references = [weakref.ref(graphed(x)) for _ in range(4)] + [weakref.ref(x)]
        references += [weakref.ref(models["current"]), weakref.ref(models["current"].table["weight"][0])]
        del x, models["current"]
        assert [reference() for reference in references] == [None] * 7 and fastlaunch.stats(graphed).fast == 2
    finally:
        gc.enable()


def test_release_destroys_the_cuda_graphs(driver):
    gc.collect()
    release.flush()
    graphed = check(lambda x: mixed(mixed(x, x), x), lambda: (new(),))
    driver.calls.clear()
    graphed.release()
    assert driver.calls["cuGraphExecDestroy"] == 1


def test_temporaries_share_memory_when_their_uses_do_not_meet(driver):
    def chain(x):
        for _ in range(10):
            x = mixed(x, x, 1.0)
        return x

    check(chain, lambda: (new(),))(new())
    assert len({launch.integer(0) for launch in driver.take()[-10:]}) == 3


def test_a_long_chain_has_only_its_ends_rewritten(driver):
    def chain(x, y):
        for _ in range(100):
            x = mixed(x, y, 1.0)
        return x

    graphed, kept = check(chain, lambda: (new(), new())), [new() for _ in range(9)]
    driver.calls.clear()
    graphed(*kept[-2:])
    assert 0 < driver.calls["cuGraphExecKernelNodeSetParams"] <= 3


def test_independent_kernels_run_side_by_side(driver):
    def fan(x):
        return [mixed(mixed(mixed(x, x), x), x, float(scale)) for scale in range(4)]

    graphed, x, orders = check(fan, lambda: (new(),)), new(), set()
    for _ in range(20):
        driver.take()
        graphed(x)
        orders.add(tuple(launch.params[4] for launch in driver.take() if launch.name == "mix"))
    assert len(orders) > 10


def test_running_out_of_memory_while_building_leaves_plain_calls(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("fastlaunch.graphs.build.Builder._capture_operator", out_of_memory)
    x = new()
    assert all(torch.equal(out, 4 * x + 1) for out in refused(lambda x: mixed(x, x) + 1, (x,), "memory"))
    monkeypatch.undo()
    check(lambda x: mixed(x, x) + 1, lambda: (new(),))


def test_a_default_device():
    def program(wrap):
        step, x = wrap(lambda x: x + torch.ones(SIZE)), floats()
        with torch.device(x.device):
            for _ in range(4):
                yield step(x)

    same_as_plain(program, replays=2)
