"""When objects are freed, and when the collector runs."""

import functools
import gc
import os
import weakref

import torch
from torch.nn.utils import parametrizations

import fastlaunch
from fastlaunch.graphs import lifetimes

from graphing import DEVICE, floats, same_as_plain
from nets import Box, Net, calls, linear


def test_the_collector_runs_in_a_call_that_has_been_refused():
    def evaluate(x):
        x.sum().item()
        alive = weakref.WeakSet()
        for _ in range(20_000):
            box = Box()
            box.cycle = box
            alive.add(box)
        return len(alive) < 10_000

    same_as_plain(lambda wrap: calls(wrap(evaluate), 3), replays=0)


def test_a_worker_forked_in_the_call_that_records_has_its_collector():
    def evaluate(x):
        return list(
            torch.utils.data.DataLoader(
                [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: gc.get_threshold()[0]
            )
        )

    same_as_plain(lambda wrap: calls(wrap(evaluate), 3), replays=0)


def test_a_tensor_that_a_refused_call_drops_is_freed_at_once():
    def program(wrap):
        def reload(x):
            x.sum().item()
            old, box.cache = weakref.ref(box.cache), None
            return old() is None

        box, step = Box(), wrap(reload)
        for _ in range(3):
            box.cache = floats()
            yield step(floats())

    same_as_plain(program, replays=0)


def test_a_module_with_a_decorated_forward_and_a_cached_method_is_freed():
    for wrap in (lambda function: function, fastlaunch.graph):

        class Model(Net):
            def table(self, size):
                return torch.ones(size, device=DEVICE[0])

            @wrap
            def forward(self, x):
                return self.linear(x) + self.table(8)

        model = Model()
        model.table = functools.lru_cache(model.table)
        calls(model)
        reference = weakref.ref(model.linear.bias)
        assert wrap is not fastlaunch.graph or fastlaunch.stats(model.forward).fast
        del model
        gc.collect()
        assert reference() is None, wrap


def test_a_parametrized_model_that_was_an_argument_is_freed():
    for wrap in (lambda function: function, fastlaunch.graph):
        run, model = wrap(lambda model, x: model(x)), parametrizations.weight_norm(linear())
        calls(functools.partial(run, model))
        reference = weakref.ref(model.bias)
        assert wrap is not fastlaunch.graph or fastlaunch.stats(run).fast
        del model
        gc.collect()
        assert reference() is None, wrap


def test_a_parametrized_argument_is_replayed_again_after_a_collection():
    def program(wrap):
        run, model = wrap(lambda model, x: model(x)), parametrizations.weight_norm(linear())
        for _ in range(2):
            gc.collect()
            yield calls(functools.partial(run, model))

    same_as_plain(program, replays=5)


def test_a_fork_while_the_collector_is_paused_resumes_it_in_the_child():
    with lifetimes.collector_paused():
        if not (child := os.fork()):
            os._exit(gc.get_threshold()[0] == 0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_call_that_drops_an_object_with_a_finalizer_is_not_replayed():
    def program(wrap):
        class Block:
            def __del__(self):
                pool.free = 1

        def release(x, blocks):
            blocks.clear()
            return x * pool.free

        pool, step, results = Box(), wrap(release), []
        for _ in range(8):
            pool.free = 0
            results.append(step(floats(), [Block()]))
        yield results[4:]  # the calls that record free it late

    same_as_plain(program, replays="has a finalizer, __del__")
