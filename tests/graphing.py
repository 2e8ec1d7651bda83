"""The plain call is the oracle of graphs."""

import copy

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map_only

import fastlaunch

SIZE = 64
DEVICE = ["cpu"]


@triton.jit(do_not_specialize=["n"])
def mix(out, x, y, n, scale):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at, mask=at < n) * scale.to(tl.int32) + tl.load(y + at, mask=at < n), mask=at < n)


def mixed(x, y, scale=3.0, out=None):
    out = torch.empty_like(x) if out is None else out
    mix[(1,)](out, x, y, x.numel(), scale)
    return out


def new(*shape):
    """An int32 tensor that kernels can use."""
    return torch.randint(-99, 99, shape or (SIZE,), dtype=torch.int32, device=DEVICE[0])


def floats(*shape):
    return torch.randn(shape or (SIZE,), device=DEVICE[0])


def assert_same(found, expected):
    """Bit for bit."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
        assert (found.requires_grad, found.is_inference()) == (expected.requires_grad, expected.is_inference())
    elif isinstance(expected, dict):
        assert type(found) is type(expected) and list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected) and len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(found) is type(expected) and found == expected


def same_as_plain(program, replays=True):
    """`program(wrap)` makes all that it uses, and yields what can be seen. None of that may depend on `wrap`.

    `replays` says whether any call must be replayed, or how many; a string is the reason why none is.
    """
    graphs, seen = [], []

    def as_graph(function, **options):
        graphs.append(fastlaunch.graph(function, **options))
        return graphs[-1]

    for wrap in (lambda function, **_: function, as_graph):
        torch.manual_seed(0)
        fastlaunch.reset_stats()
        seen.append([tree_map_only(torch.Tensor, lambda t: t.detach().clone(), found) for found in program(wrap)])
    assert seen[0]
    assert_same(seen[1], seen[0])
    counts = {graph.stats_name: fastlaunch.stats(graph) for graph in graphs}.values()
    fast = sum(count.fast for count in counts)
    if isinstance(replays, str):
        assert fast == 0 and any(replays in reason for count in counts for reason in count.left), counts
    elif replays is not None:
        assert fast > 0 if replays is True else fast == replays, counts


def check(function, make_args, calls=5, **options):
    """Each call of the graph has the effect of one plain call, and the later ones are replays."""
    graphed = fastlaunch.graph(function, strict=True, **options)
    before = fastlaunch.stats(graphed).fast
    for _ in range(calls):
        args = make_args()
        twins = copy.deepcopy(args)
        assert_same(graphed(*args), function(*twins))
        assert_same(args, twins)
    assert fastlaunch.stats(graphed).fast - before == calls - 2
    return graphed


def refused(function, args, reason):
    """The function runs plainly with that reason. Under `strict`, a call soon raises instead."""
    graphed, strict = fastlaunch.graph(function), fastlaunch.graph(function, strict=True)
    fastlaunch.reset_stats()
    results = [graphed(*args) for _ in range(6)]
    counts = fastlaunch.stats(graphed)
    assert counts.fast == 0 and counts.launches == 6 and counts.left, counts
    assert all(reason in found for found in counts.left), counts
    with pytest.raises(fastlaunch.NotReplayable, match=reason):
        for _ in range(6):
            strict(*args)
    return results
