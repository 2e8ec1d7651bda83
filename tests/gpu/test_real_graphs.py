"""Graphs, where only a real GPU can tell. The rest of their tests, in tests/graphs, run on a GPU too."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton
import triton.language as tl

import fastlaunch

sys.path.append(str(Path(__file__).parents[2] / "bench"))


@pytest.fixture
def graphing(gpu):
    import graphing

    graphing.DEVICE[0] = "cuda"
    return graphing


def test_another_thread_waits_for_the_device_while_graphs_are_built(gpu, graphing):
    errors, done = [], threading.Event()

    def wait():
        while not done.is_set():
            try:
                gpu.cuda.synchronize()
                gpu.ones(1 << 20, device="cuda").sum().item()
                gpu.cuda.empty_cache()
            except Exception as error:
                errors.append(error)

    fastlaunch.graph(len)
    thread = threading.Thread(target=wait)
    thread.start()
    try:
        for _ in range(15):
            graphing.check(lambda x: (x @ x).relu() @ x, lambda: (graphing.floats(32, 32),))
    finally:
        done.set()
        thread.join()
    assert errors == []


@pytest.mark.parametrize("work", ["event", "stream", "side stream", "cupy", "host", "synchronize"])
def test_work_that_torch_does_not_report_runs_plainly(gpu, graphing, work):
    cupy = pytest.importorskip("cupy") if work == "cupy" else None
    side = gpu.cuda.Stream()

    def program(wrap):
        event, kept = gpu.cuda.Event(), [None]

        def step(x):
            if work == "event":
                event.record()
            elif work == "stream":
                kept[0] = gpu.cuda.current_stream()
            elif work == "side stream":
                side.wait_stream(gpu.cuda.current_stream())
                with gpu.cuda.stream(side):
                    x.add_(1)
                gpu.cuda.current_stream().wait_stream(side)
            elif work == "cupy":
                cupy.asarray(x)[:] += 1
            elif work == "synchronize":
                gpu.cuda.synchronize()
            return x + gpu.ones(64).sum().cuda() if work == "host" else x * 2

        graphed = wrap(step)
        for _ in range(6):
            yield graphed(graphing.floats())
            event.synchronize()
            (kept[0] or side).synchronize()

    graphing.same_as_plain(program, replays="")


@triton.jit
def copy_late(out, x, turns, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    delay = tl.load(x + at).to(tl.float32)
    for _ in range(turns):
        delay = tl.sin(delay)
    tl.store(out + at, tl.where(delay < 2, tl.load(x + at), 0))


@pytest.mark.parametrize("rows", [1, 8, 256])
def test_a_kernel_that_starts_early_sees_what_a_slow_predecessor_writes(gpu, graphing, rows):
    def late(x):
        out = gpu.empty_like(x)
        copy_late[(x.numel() // 1024,)](out, x, 300, 1024)
        return out

    def step(x, weight):
        x = gpu.nn.functional.linear(x, late(late(weight)))
        x = gpu.nn.functional.linear(late(x), weight)
        copy_late[(rows,)](x, late(x + 1), 300, 1024)
        return late(x @ late(weight))

    graphing.check(step, lambda: [graphing.floats(size, 1024).bfloat16() for size in (rows, 1024)], calls=40)


def test_threads_replay_different_recordings_in_one_workspace(gpu, graphing):
    def step(x):
        return graphing.mixed(graphing.mixed(x, x) + 1, x) * 2

    def replay(size):
        inputs = [graphing.new(size) for _ in range(300)]
        return all(map(gpu.equal, list(map(graphed, inputs)), map(step, inputs)))

    graphed, sizes = fastlaunch.graph(step), [32, 64, 96, 128]
    assert all(map(replay, sizes))
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(replay, sizes))
    assert fastlaunch.stats(graphed).fast >= 4 * (600 - 2)


def test_a_capture_that_fails_leaves_random_numbers_working(gpu, graphing):
    def program(wrap):
        failing, working = wrap(lambda x: (x + gpu.rand_like(x) > 9).nonzero()), wrap(lambda x: x + gpu.rand_like(x))
        for _ in range(5):
            yield failing(graphing.floats()), working(graphing.floats()), graphing.floats(3)

    graphing.same_as_plain(program, replays=3)


def test_release_returns_the_memory(gpu, graphing):
    x = graphing.floats(1 << 22)
    step = fastlaunch.graph(lambda x: (x.sin() * x.cos()).sum(), strict=True)
    step(x), step(x), gc.collect(), step.release()
    before = gpu.cuda.memory_reserved()
    assert all(gpu.equal(step(x), step.__wrapped__(x)) for _ in range(4)) and fastlaunch.stats(step).fast == 2
    gpu.cuda.empty_cache()
    assert gpu.cuda.memory_reserved() >= before + 2 * x.nbytes
    step.release()
    assert gpu.cuda.memory_reserved() <= before + (2 << 20)


def test_clearing_cublas_workspaces_harms_no_graph(gpu, graphing):
    step = graphing.check(
        lambda x, w: gpu.addmm(w[0], x, w), lambda: (graphing.floats(1, 8192).half(), graphing.floats(8192, 8).half())
    )
    gpu._C._cuda_clearCublasWorkspaces()
    gpu.cuda.empty_cache()
    x, w = graphing.floats(1, 8192).half(), graphing.floats(8192, 8).half()
    assert gpu.equal(step(x, w), step.__wrapped__(x, w))


@pytest.mark.parametrize("name", ["llama static", "llama dynamic", "fla"])
def test_a_model_decodes_the_plain_logits(gpu, name):
    import models

    model = models.fla() if name == "fla" else models.llama()
    graphed = fastlaunch.graph(model)
    with gpu.no_grad():
        for length in (16, 7, 33):
            logits = []
            for each in (model, graphed):
                cache = models.static_cache(model, 256) if "static" in name else None
                step = models.Request(each, cache, models.prompt(length))
                logits.append(gpu.cat([step() for _ in range(200)]))
            assert gpu.equal(*logits) and logits[0].isfinite().all()
    counts = [found for key, found in fastlaunch.stats().items() if key.startswith(graphed.stats_name)]
    assert sum(found.fast for found in counts) > 500 and (fastlaunch.stats(graphed).fast > 590) == (
        "dynamic" not in name
    ), counts


@pytest.mark.parametrize("name", ["llama", "fla"])
def test_generate_gives_the_plain_tokens(gpu, name):
    import models

    model = getattr(models, name)()
    graphed = fastlaunch.graph(model)
    for sample in (False, True):
        tokens = []
        for each in (model, graphed):
            gpu.manual_seed(1)
            tokens.append(each.generate(models.prompt(), max_new_tokens=60, min_new_tokens=60, do_sample=sample))
        assert gpu.equal(*tokens)
    assert any(found.fast for key, found in fastlaunch.stats().items() if key.startswith(graphed.stats_name))
