"""torch.compile with Inductor."""

import pytest
import triton
import triton.language as tl

import fastlaunch

from oracle import total


@triton.jit
def plain(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 3 * tl.load(x + at, mask=at < n), mask=at < n)


autotuned = triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 512})], [])(plain)
heuristic = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})(plain)


@pytest.fixture
def compiling(gpu):
    gpu._dynamo.reset()
    with gpu._inductor.config.patch(force_disable_caches=True):
        yield gpu


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("kernel", [plain, autotuned, heuristic], ids=["plain", "autotuned", "heuristic"])
def test_functions_that_launch_kernels(compiling, kernel, saved):
    torch, launcher, block = compiling, kernel[(4,)], {"BLOCK": 256} if kernel is plain else {}

    def function(x):
        out = torch.empty_like(x)
        (launcher if saved else kernel[(triton.cdiv(x.numel(), 256),)])(x + 1, out, x.numel(), **block)
        return out

    x = torch.randn(1000, device="cuda")
    assert torch.equal(function(x), 3 * (x + 1))  # so that the kernel is warm when it is traced
    compiled = torch.compile(function, fullgraph=True)
    compiled(x)
    fastlaunch.reset_stats()
    assert torch.equal(compiled(x), 3 * (x + 1)) and total("fast") >= 1


def test_inductors_own_kernels(compiling):
    x = compiling.randn(64, 100, device="cuda")
    with compiling._inductor.config.patch(use_static_cuda_launcher=False):
        compiled = compiling.compile(lambda x: x.sin().softmax(1), fullgraph=True)
        for _ in range(2):
            compiling.testing.assert_close(compiled(x), x.sin().softmax(1))
    assert total("fast") >= 2


def test_a_triton_op(compiling):
    torch = compiling

    @torch.library.triton_op("fastlaunch_tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(autotuned)[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out

    x = torch.randn(1000, device="cuda")
    for function in (triple, torch.compile(lambda x: triple(x), fullgraph=True)):
        for _ in range(2):
            function(x)
        fastlaunch.reset_stats()
        assert torch.equal(function(x), 3 * x) and total("fast") == 1
