"""Unchanged library calls, with and without install(). Results must be identical, and no warm launch left."""

from unittest import mock

import pytest

import fastlaunch
from fastlaunch.bench.comparison import Comparison, Contender, loop

import library_calls

CALLS = {
    "Liger RMSNorm, 4 x 4096": library_calls.liger_rms_norm,
    "Liger SwiGLU, 4 x 14336": library_calls.liger_swiglu,
    "FLA fused recurrent gated delta rule, one token": library_calls.fla_recurrent,
    "FLA chunked gated delta rule, 128 tokens": library_calls.fla_chunked,
}


@pytest.mark.parametrize("title", CALLS)
def test_library_call(title, gpu, run_comparison):
    import triton

    call, args = CALLS[title]()
    scope = {"call": call, "args": args}
    expected = call(*args)
    fastlaunch.install()
    call(*args)
    fastlaunch.reset_stats()
    gpu.torch.testing.assert_close(call(*args), expected, rtol=0, atol=0)
    counts = fastlaunch.stats().values()
    assert counts and all(kernel.fast == kernel.launches for kernel in counts)
    contenders = {
        "triton": Contender(loop("call(*args)", scope)),
        "fastlaunch": Contender(loop("call(*args)", scope), True),
    }

    skip = mock.patch.object(triton.KernelInterface, "__getitem__", lambda kernel, grid: lambda *args, **kwargs: None)
    contenders["launches skipped"] = Contender(loop("call(*args)", scope), context=lambda: skip)

    if "chunked" in title:
        scope["graphed"] = fastlaunch.graph(call, strict=True)
        for _ in range(3):
            gpu.torch.testing.assert_close(scope["graphed"](*args), expected, rtol=0, atol=0)
        # Other tensors each time, so that the nodes have to be rewritten.
        scope["pool"] = [[tensor.clone() for tensor in args] for _ in range(3)]
        contenders["graph"] = Contender(loop("graphed(*pool[i % 3])", scope), True)
    run_comparison(Comparison(gpu, contenders, calls=200 // sum(kernel.fast for kernel in counts)), title)
