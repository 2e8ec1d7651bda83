"""`graph(module)`."""

import copy
import functools
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastlaunch
from fastlaunch import python_private
from fastlaunch.graphs import parts

from graphing import DEVICE, assert_same, floats, same_as_plain
from nets import Net, calls, linear


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.attention = Attention()

    def forward(self, x, cache=None):
        return x + self.mlp(x + self.attention(x, cache))


def rotate(x):
    return torch.cat([-x[:, 4:], x[:, :4]], 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x, cache):
        x = self.norm(x)
        if cache is None:
            return x
        keys = cache[self] = torch.cat([cache.get(self, x[:0]), x])
        return (rotate(x) @ keys.T).softmax(1) @ keys


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])
        self.to(DEVICE[0])

    def forward(self, x, cache=None):
        for layer in self.layers:
            x = layer(x, cache)
        return x


@pytest.fixture(autouse=True)
def _parts_are_kept_however_slow(monkeypatch):
    monkeypatch.setattr(parts, "_WORTHWHILE", float("inf"))


def replays(module, *args, calls=4):
    before = fastlaunch.stats(module).fast
    with torch.no_grad():
        results = [module(*args) for _ in range(calls)]
    assert fastlaunch.stats(module).fast > before and module.recordings
    return results[-1]


def test_it_stands_in_for_the_original():
    model, x = Decoder(), floats(1, 8)
    graphed = fastlaunch.graph(model)
    assert isinstance(graphed, Decoder) and repr(graphed) == repr(model)
    assert list(graphed.state_dict()) == list(model.state_dict())
    assert inspect.signature(graphed.forward) == inspect.signature(model.forward)
    assert type(graphed).forward is Decoder.forward
    for edit in (graphed.eval, graphed.double, model.train):
        edit()
        x = x.to(model.layers[0].mlp[0].weight.dtype)
        with torch.no_grad():
            assert_same(replays(graphed, x), model(x))
    graphed.release()
    assert graphed.recordings == 0 and graphed.training and type(model) is Decoder


@pytest.mark.parametrize("how", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_have_graphs_of_their_own(how):
    model, x = Decoder(), floats(1, 8)
    model.layers[0] = fastlaunch.graph(model.layers[0])
    graphed = fastlaunch.graph(model)
    expected, twin = replays(graphed, x), how(graphed)
    assert twin.recordings == 0 and vars(twin) is not vars(graphed)
    assert_same(replays(twin, x), expected)
    assert_same(replays(twin.layers[0], x), replays(model.layers[0], x))


def test_hooks_and_a_replaced_forward():
    def program(wrap):
        model, seen = wrap(Decoder()), []
        model.register_forward_hook(lambda module, _, out: seen.append(module is model) or out + len(seen))
        with torch.no_grad():
            for at in range(10):
                if at == 5:
                    inner = model.forward
                    model.forward = lambda x, inner=inner: inner(x) * 2
                yield model(floats(1, 8)), list(seen)

    same_as_plain(program, replays=6)


def test_the_largest_parts_are_replayed_where_the_whole_cannot_be():
    def program(wrap):
        model = Decoder()
        graphed, cache = wrap(model), {}
        with torch.no_grad():
            for _ in range(40):
                yield graphed(floats(1, 8), cache), [list(vars(module)) for module in model.modules()]

    same_as_plain(program, replays="changing")
    counts = {name.partition("Decoder.")[2]: found for name, found in fastlaunch.stats().items()}
    replayed = {name for name, found in counts.items() if found.fast} - {"layers.*.attention: rotate()"}
    assert replayed == {"layers.*.mlp", "layers.*.attention.norm"}
    assert python_private.INLINES_CALLS or counts["layers.*.attention: rotate()"].fast
    assert counts["layers.*"].launches < 20 and counts["layers.*.mlp"].fast > 40


@torch.no_grad()
def test_a_part_that_is_no_faster_is_dropped(monkeypatch):
    monkeypatch.setattr(parts, "_WORTHWHILE", 0.0)
    graphed, cache = fastlaunch.graph(Decoder()), {}
    for _ in range(40):
        graphed(floats(1, 8), cache)
    counts = fastlaunch.stats(f"{graphed.stats_name}.layers.*.mlp")
    assert graphed.recordings == 0 and counts.fast < 12 and "replaying it is no faster" in counts.left


@torch.no_grad()
def test_ever_new_lengths_cost_a_bounded_number_of_recordings():
    graphed = fastlaunch.graph(Decoder())
    for length in range(1, 200):
        for _ in range(2):
            graphed(floats(length, 8))
    recorded = graphed.recordings
    assert 0 < recorded <= 64 + 3 * len(list(graphed.modules()))
    for length in range(200, 300):
        graphed(floats(length, 8))
    assert graphed.recordings <= recorded


def test_a_training_step_gives_the_plain_weights():
    def program(wrap):
        model = wrap(Decoder())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(6):
            model(floats(4, 8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                yield model(floats(4, 8)), dict(model.state_dict())

    same_as_plain(program, replays=4)


def test_it_can_be_compiled():
    model, x, graphs = Decoder(), floats(1, 8), []
    compiled = torch.compile(fastlaunch.graph(model), backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for _ in range(4):
            assert_same(compiled(x), model(x))
    assert len(graphs) == 1


def test_dropping_the_model_frees_its_weights_at_once():
    graphed, cache = fastlaunch.graph(Decoder()), {}
    replays(graphed, floats(1, 8))
    with torch.no_grad():
        for _ in range(30):
            graphed(floats(1, 8), cache)
    gc.collect()
    weights = [weakref.ref(weight) for weight in graphed.parameters()]
    del graphed, cache
    assert [weight() for weight in weights] == [None] * len(weights)


@pytest.mark.parametrize("cache", ["StaticCache", "DynamicCache"])
@torch.no_grad()
def test_a_transformers_model_decodes_the_same_tokens(cache):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4
    )

    def program(wrap):
        model = wrap(transformers.LlamaForCausalLM(config).to(DEVICE[0]).eval())
        for length in (3, 5):
            ids = torch.arange(length, device=DEVICE[0])[None]
            past = transformers.StaticCache(config, 40) if cache == "StaticCache" else transformers.DynamicCache()
            for _ in range(25):
                out = model(input_ids=ids, past_key_values=past)
                ids = out.logits[:, -1:].argmax(-1)
                yield out.logits, type(out), list(out), out.past_key_values is past, int(past.get_seq_length())
            yield model.generate(ids, max_new_tokens=8, do_sample=True)

    same_as_plain(program, replays=True if cache == "StaticCache" else "keeps changing")
    assert any(counts.fast for counts in fastlaunch.stats().values())


def in_parts(wrap, child, use):
    class Model(nn.Module):
        def forward(self, x):
            x.sum().item()
            self.child(x)
            return use(self.child, x)

    model = Model()
    model.child = child
    return calls(wrap(model), 8)


def test_a_data_parallel_replica_of_a_part_uses_its_own_weights():
    def use(child, x):
        replica = child._replicate_for_data_parallel()  # as nn.DataParallel does for each GPU
        replica.weight, replica.bias = child.weight * 2, child.bias
        return replica(x)

    same_as_plain(lambda wrap: in_parts(wrap, linear(), use), replays="on the host")
    assert any(counts.fast for name, counts in fastlaunch.stats().items() if name.endswith(".child"))


@pytest.mark.parametrize("child", ["LSTM", "weight_norm"])
def test_a_copy_of_a_part_made_during_a_call_uses_its_own_weights(child):
    def use(child, x):
        twin = copy.deepcopy(child)
        for parameter in twin.parameters():
            parameter.mul_(2)
        return twin(x)

    def make():
        return nn.LSTM(8, 8, device=DEVICE[0]) if child == "LSTM" else parametrizations.weight_norm(linear())

    same_as_plain(lambda wrap: in_parts(wrap, make(), use), replays="on the host")
    assert any(counts.fast for name, counts in fastlaunch.stats().items() if name.endswith(".child"))


@pytest.mark.parametrize("how", ["fullgraph", "export"])
def test_a_stand_in_can_be_traced_whole_by_dynamo(how):
    def program(wrap):
        torch._dynamo.reset()
        model = wrap(Net())
        if how == "export":
            yield calls(torch.export.export(model, (floats(2, 8),), strict=True).module())
        else:
            yield calls(torch.compile(model, backend="eager", fullgraph=True))

    same_as_plain(program, replays=0)


def test_a_deep_copy_of_a_stand_in_whose_forward_was_wrapped_twice_uses_its_own_weights():
    def program(wrap):
        model = wrap(Net())
        for _ in range(2):
            model.forward = functools.partial(lambda inner, x: inner(x) + 1, model.forward)
        twin = copy.deepcopy(model)
        twin.linear.bias.data.add_(1)
        yield calls(twin)

    same_as_plain(program, replays=2)


def test_a_replaced_forward_is_still_a_bound_method():
    def program(wrap):
        model = wrap(Net())
        model.forward = types.MethodType(Net.forward, model)
        yield model.forward.__self__ is model, callable(model.forward.__func__)

    same_as_plain(program, replays=0)


def test_a_stand_in_takes_the_overrides_of_a_class_assigned_to_it():
    class Frozen(Net):
        def train(self, mode=True):
            return super().train(False)

    def program(wrap):
        model = wrap(Net())
        model.__class__ = Frozen  # as fully_shard does
        yield model.train().training

    same_as_plain(program, replays=0)


@pytest.mark.parametrize("name", ["release", "recordings", "_graphs"])
def test_a_stand_in_does_not_hide_a_parameter(name):
    def program(wrap):
        model = Net()
        setattr(model, name, nn.Parameter(floats()))
        yield getattr(wrap(model), name) is getattr(model, name)

    same_as_plain(program, replays=0)


def test_a_subclass_of_a_stand_ins_type_can_be_instantiated():
    same_as_plain(lambda wrap: calls(type("Derived", (type(wrap(Net())),), {})()), replays=0)
