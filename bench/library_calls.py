"""Whole calls into Liger and FLA, on decode-sized inputs. Each function returns a call and its arguments."""

import pytest


def _random(*shape, dtype="bfloat16"):
    import torch

    return torch.randn(*shape, device="cuda", dtype=getattr(torch, dtype))


def liger_rms_norm():
    layer = pytest.importorskip("liger_kernel.transformers.rms_norm").LigerRMSNorm(4096)
    return layer.cuda().bfloat16(), (_random(4, 4096),)


def liger_swiglu():
    function = pytest.importorskip("liger_kernel.ops.swiglu").LigerSiLUMulFunction
    return function.apply, (_random(4, 14336), _random(4, 14336))


def _gated_delta_rule(name, tokens):
    import torch.nn.functional as F

    rule = getattr(pytest.importorskip("fla.ops.gated_delta_rule"), name)
    q, k, v = (F.normalize(_random(1, tokens, 4, 128), dim=-1) for _ in range(3))
    g, beta = F.logsigmoid(_random(1, tokens, 4, dtype="float32")), _random(1, tokens, 4).sigmoid()

    def call(q, k, v, g, beta, state):
        return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)

    return call, (q, k, v, g, beta, _random(1, 4, 128, 128, dtype="float32"))


def fla_recurrent():
    return _gated_delta_rule("fused_recurrent_gated_delta_rule", 1)


def fla_chunked():
    return _gated_delta_rule("chunk_gated_delta_rule", 128)
