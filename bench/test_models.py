"""Whole models, unchanged. Every contender but torch.compile must give stock's logits bit for bit."""

import functools
import statistics
import time

import pytest

import fastlaunch

import models

WARM_UPS, ROUNDS = 3, 7


def compare(gpu, contenders, calls):
    """Microseconds per call, completion included. A contender is (installed, a function that gives its step)."""
    samples, outputs = {name: [] for name in contenders}, {}
    for _ in range(WARM_UPS + ROUNDS):
        for name, (installed, start) in contenders.items():
            gpu.use_fastlaunch(installed)
            step = start()
            gpu.synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                out = step()
            gpu.synchronize()
            samples[name].append((time.perf_counter() - began) / calls * 1e6)
            outputs[name] = out.clone()
    assert all(gpu.torch.equal(out, outputs["triton"]) for name, out in outputs.items() if name != "reduce-overhead")
    return {name: statistics.median(found[WARM_UPS:]) for name, found in samples.items()}


def decoding(model, make_cache, batch=1):
    def start(model):
        return lambda: models.Request(model, make_cache(), models.prompt(batch=batch))

    graphed = fastlaunch.graph(model)
    return {
        "triton": (False, start(model)),
        "install()": (True, start(model)),
        "fastlaunch": (True, start(graphed)),
    }


def replayed(model):
    prefix = f"{type(model).__module__}.{type(model).__qualname__}"
    return sum(counts.fast for name, counts in fastlaunch.stats().items() if name.startswith(prefix))


DECODERS = {
    "Llama without Liger, StaticCache": (functools.partial(models.llama, liger=False), models.static_cache),
    "Llama, StaticCache": (models.llama, models.static_cache),
    "Llama, DynamicCache": (models.llama, lambda _: None),
    "FLA, its own Cache": (models.fla, lambda _: None),
}


@pytest.mark.parametrize("title", DECODERS)
def test_decoding(title, gpu, note, request):
    build, cache_for = DECODERS[title]
    model, torch = build(), gpu.torch
    make_cache = functools.partial(cache_for, model)
    fastlaunch.reset_stats()
    with torch.no_grad():
        contenders = decoding(model, make_cache)
        if "Dynamic" not in title:
            contenders["torch graph"] = False, models.HandWritten(model, make_cache).request
        if request.config.getoption("compile") and "Dynamic" not in title:
            contenders["reduce-overhead"] = False, compiled_requests(torch, model, make_cache())
        note(title, compare(gpu, contenders, models.TOKENS), per_second=True)
    assert replayed(model) > ROUNDS * models.TOKENS


@pytest.mark.parametrize("name", ["llama", "fla"])
def test_generate(name, gpu, note):
    model, options = getattr(models, name)(), {"max_new_tokens": models.TOKENS, "min_new_tokens": models.TOKENS}

    def start(model):
        return lambda: functools.partial(model.generate, models.prompt(), do_sample=False, **options)

    contenders = {"triton": (False, start(model)), "install()": (True, start(model))}
    times = compare(gpu, {**contenders, "fastlaunch": (True, start(fastlaunch.graph(model)))}, 1)
    note(
        f"{name}.generate(), prompt included",
        {key: found / models.TOKENS for key, found in times.items()},
        per_second=True,
    )


def compiled_requests(torch, model, cache):
    """They share one StaticCache, since the graphs are recorded for its addresses."""
    compiled = torch.compile(model, mode="reduce-overhead")

    def step(**arguments):
        torch.compiler.cudagraph_mark_step_begin()
        out = compiled(**arguments)
        models.clone_replaced_state(out.past_key_values)  # which the next step's graphs would overwrite
        return out

    def start():
        if cache is not None:
            cache.reset()
        return models.Request(model, cache, step=step)

    return start


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("name", ["Qwen2, StaticCache", "Qwen2, DynamicCache", "BERT, 128 tokens", "ResNet-50"])
def test_other_models(name, batch, gpu, note):
    torch = gpu.torch
    model = {"Q": models.qwen, "B": models.bert, "R": models.resnet}[name[0]]()
    if "Qwen2" in name:
        contenders = decoding(model, lambda: models.static_cache(model) if "Static" in name else None, batch)
        del contenders["install()"]
    else:
        is_text = "BERT" in name
        given = (
            models.prompt(128, batch) % 30000 if is_text else torch.randn(batch, 3, 224, 224, device="cuda").bfloat16()
        )

        def start(model):
            return lambda: lambda: model(given.clone())[0]

        contenders = {"triton": (False, start(model)), "fastlaunch": (True, start(fastlaunch.graph(model)))}
    fastlaunch.reset_stats()
    with torch.no_grad():
        note(f"{name}, batch {batch}", compare(gpu, contenders, models.TOKENS), per_second=True)
    assert replayed(model) > ROUNDS * models.TOKENS


@pytest.mark.parametrize("layers", [4, 16, 64])
@pytest.mark.parametrize("title", ["Llama, StaticCache", "FLA, its own Cache"])
def test_costs_of_a_models_graph(title, layers, gpu, note, monkeypatch):
    monkeypatch.setattr(models, "LAYERS", layers)
    build, cache_for = DECODERS[title]
    model, torch = build(), gpu.torch
    fastlaunch.install()

    def seconds(call):
        gpu.synchronize()
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    with torch.no_grad():
        for _ in range(2):  # the first imports and compiles what graphs need
            graphed = fastlaunch.graph(model)
            step = models.Request(graphed, cache_for(model))
            _, recording, building = (seconds(step) for _ in range(3))
        assert graphed.recordings == 1
        replay = functools.partial(graphed, input_ids=step.ids, past_key_values=step.cache, use_cache=True)
        host = statistics.median(seconds(replay) for _ in range(15))
        from fastlaunch.graphs.modules import graph_of

        ((_, kept),) = graph_of(graphed)._kept()
        values = model, step.ids, step.cache, True
        assert kept.fits(values)
        guards = statistics.median(seconds(lambda: [kept.fits(values) for _ in range(10)]) / 10 for _ in range(50))
    times = {"guards": guards, "replay, host": host, "recording": recording, "building": building}
    row = f"{title}, {layers} layers ({kept.kernels} steps)"
    note(row, {name: 1e6 * found for name, found in times.items()}, table="graph_costs")


def test_memory_for_twenty_shapes(gpu, note):
    model, torch = models.bert(), gpu.torch
    gpu.synchronize()
    graphed, lengths = fastlaunch.graph(model, strict=True), range(44, 513, 24)

    def reserved_by(model):
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for length in [*lengths, *lengths]:
            for _ in range(3):
                model(models.prompt(length, 8) % 30000)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() - before

    # On a new stream, so that the cuBLAS workspaces of its graphs count whatever has run before.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        reserved_by(model)
        torch.cuda.reset_peak_memory_stats()
        model(models.prompt(lengths[-1], 8) % 30000)
        peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        kept = reserved_by(graphed)
    assert graphed.recordings == len(lengths) == 20
    before = torch.cuda.memory_reserved()
    graphed.release()
    sizes = {"plain peak": peak, "graphs": kept, "after release()": kept - (before - torch.cuda.memory_reserved())}
    note(
        "BERT at batch 8, in MiB beyond its weights",
        {name: size / 2**20 for name, size in sizes.items()},
        table="graph_memory",
    )
