"""Replays with new tensors on every call, beside a torch CUDA graph with the copies that it then needs."""

import pytest

import fastlaunch
from fastlaunch import _launch
from fastlaunch.bench.comparison import Comparison, Contender, loop, run_source

SOURCE = """
@triton.jit
def kernel(out, previous, x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(previous + at, mask=at < n) + tl.load(x + at, mask=at < n), mask=at < n)

def step(a, b, c):
    out = a
    for index in range(kernels):
        previous, out = out, torch.empty_like(a)
        kernel[(1,)](out, previous, (a, b, c)[index % 3], 1024, BLOCK=1024)
    return out
"""


def torch_graph(torch, step, example):
    inputs = [tensor.clone() for tensor in example]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step(*inputs)

    def replay(*given):
        for static, tensor in zip(inputs, given, strict=True):
            static.copy_(tensor)
        graph.replay()
        return output.clone()

    return replay


@pytest.mark.parametrize("clock", ["host", "completion"])
@pytest.mark.parametrize("kernels", [2, 8, 32, 256, 2048])
def test_chain(kernels, clock, env, run_comparison):
    import triton

    torch = env.torch or pytest.skip("needs torch")
    if clock == "completion" and env.driver is not None:
        pytest.skip("needs a GPU")
    pool = [[env.array() * (3 * i + j) for j in range(3)] for i in range(7)]
    scope = {"__name__": "chain", "triton": triton, "tl": triton.language, "torch": torch, "kernels": kernels}
    steps = {"triton": run_source(SOURCE, dict(scope))["step"], "drop-in": run_source(SOURCE, dict(scope))["step"]}
    steps["fastlaunch"] = fastlaunch.graph(steps["drop-in"], strict=True)
    expected = [steps["triton"](*inputs) for inputs in pool]
    if env.driver is None:
        steps["torch graph"] = torch_graph(torch, steps["triton"], pool[0])

    contenders = {}
    wait = "; torch.cuda.synchronize()" * (clock == "completion")
    for name, step in steps.items():
        env.use_fastlaunch(name in ("drop-in", "fastlaunch"))
        results = [step(*inputs) for inputs in pool]
        assert env.driver is not None or all(map(torch.equal, results, expected))
        burst = loop(f"result = step(*pool[i % 7]){wait}", {"step": step, "pool": pool, "torch": torch})
        contenders[name] = Contender(burst, installed=name in ("drop-in", "fastlaunch"))

    fastlaunch.install()
    caught = []
    _launch.intercept(caught.append)
    steps["drop-in"](*pool[0])
    _launch.intercept(None)
    if clock == "host":
        floor = Contender(lambda calls: _launch.launch_packed(caught[0], _launch.get_stream(), calls * kernels))
        contenders = {"floor": floor, **contenders}
    run_comparison(Comparison(env, contenders, calls=max(200 // kernels, 2)), f"{kernels} kernels, {clock} time")


def decoder_block(torch):
    """Liger's norms and activation, cuBLAS, and attention over 64 cached tokens."""
    liger, functional = pytest.importorskip("liger_kernel.transformers"), torch.nn.functional
    sizes = [(1024, 3072), (1024, 1024), (1024, 2816), (1024, 2816), (2816, 1024)]
    qkv, out, gate, up, down = (torch.nn.Linear(*size, bias=False).cuda().bfloat16() for size in sizes)
    first, second = (liger.LigerRMSNorm(1024).cuda().bfloat16() for _ in range(2))
    keys, values = torch.randn(2, 1, 16, 64, 64, device="cuda").bfloat16()
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    def block(x):
        query = qkv(first(x))[..., :1024].view(1, 1, 16, 64).transpose(1, 2)
        x = x + out(functional.scaled_dot_product_attention(query, keys, values).view(1, 1, 1024))
        normal = second(x)
        return x + down(LigerSiLUMulFunction.apply(gate(normal), up(normal)))

    return block


@pytest.mark.parametrize("clock", ["host", "completion"])
def test_decoder_block(clock, gpu, run_comparison):
    torch = gpu.torch
    torch.backends.cuda.enable_cudnn_sdp(False)
    fastlaunch.install()
    with torch.no_grad():
        block, pool = decoder_block(torch), [torch.randn(1, 1, 1024, device="cuda").bfloat16() for _ in range(7)]
        expected = list(map(block, pool))
        steps = {"drop-in": block, "fastlaunch": fastlaunch.graph(block, strict=True)}
        steps["torch graph"] = torch_graph(torch, block, pool[:1])
        contenders, wait = {}, "; torch.cuda.synchronize()" * (clock == "completion")
        for name, step in steps.items():
            assert all(map(torch.equal, map(step, pool), expected))
            burst = loop(f"result = step(pool[i % 7]){wait}", {"step": step, "pool": pool, "torch": torch})
            contenders[name] = Contender(burst, installed=True)
        run_comparison(Comparison(gpu, contenders, calls=20), f"decoder block, {clock} time")


def test_a_function_that_cannot_be_replayed(env, run_comparison):
    import triton

    torch = env.torch or pytest.skip("needs torch")
    scope = {"__name__": "chain", "triton": triton, "tl": triton.language, "torch": torch, "kernels": 8}
    step = run_source(SOURCE, scope)["step"]

    def reads_an_address(a, b, c):
        a.data_ptr()
        return step(a, b, c)

    graphed, inputs = fastlaunch.graph(reads_an_address), [env.array() for _ in range(3)]
    steps = {"drop-in": reads_an_address, "fastlaunch": graphed}
    bursts = {name: loop("step(*inputs)", {"step": step, "inputs": inputs}) for name, step in steps.items()}
    comparison = Comparison(env, {name: Contender(burst, installed=True) for name, burst in bursts.items()}, calls=25)
    run_comparison(comparison, "8 kernels, refused")
    assert fastlaunch.stats(graphed).fast == 0 and "data_ptr" in str(fastlaunch.stats(graphed).left)
