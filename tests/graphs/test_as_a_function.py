"""A graph in the place of its function."""

import inspect

import pytest
import torch

from graphing import floats, same_as_plain
from nets import Net, calls, needs_script


@pytest.mark.parametrize(
    "tool", ["export", "fx", pytest.param("script", marks=needs_script), "compile", "getfullargspec"]
)
def test_a_module_with_a_decorated_forward_works_with(tool):
    use = {
        "export": lambda model: calls(torch.export.export(model, (floats(2, 8),)).module()),
        "fx": lambda model: calls(torch.fx.symbolic_trace(model)),
        "script": lambda model: calls(torch.jit.script(model)),
        "compile": lambda model: calls(torch.compile(model, backend="eager")),
        "getfullargspec": lambda model: inspect.getfullargspec(model.forward).args,
    }[tool]

    def program(wrap):
        class Model(Net):
            @wrap
            def forward(self, x):
                return self.linear(x)

        torch._dynamo.reset()
        yield use(Model())

    same_as_plain(program, replays=0)


def test_a_graph_has_the_attributes_of_its_function():
    def program(wrap):
        def scaled(x):
            return x * scaled.factor

        scaled.factor = 2
        scaled = wrap(scaled)
        yield calls(scaled)

    same_as_plain(program, replays=2)


def test_an_attribute_that_a_decorated_function_keeps_on_itself_is_followed():
    def program(wrap):
        @wrap
        def scaled(x):
            scaled.count += 1
            return x * scaled.factor

        scaled.count, scaled.factor = 0, 2
        calls(scaled)
        scaled.factor = 3
        yield calls(scaled), scaled.count

    same_as_plain(program, replays=5)


def test_a_graph_of_a_static_method_takes_no_self():
    def program(wrap):
        class Ops:
            @wrap
            @staticmethod
            def double(x):
                return x * 2

        yield calls(Ops().double)

    same_as_plain(program, replays=2)


def test_a_scheduler_takes_an_optimizer_whose_step_is_a_graph():
    def program(wrap):
        optimizer = torch.optim.SGD(Net().parameters(), 0.1)
        optimizer.step = wrap(optimizer.step)
        yield torch.optim.lr_scheduler.StepLR(optimizer, 2).get_last_lr()

    same_as_plain(program, replays=0)


@pytest.mark.parametrize("where", ["outermost", "called", "method"])
def test_a_graph_can_be_compiled(where):
    def program(wrap):
        class Ops:
            @wrap
            def double(self, x):
                return x * 2

        torch._dynamo.reset()
        double, ops = wrap(lambda x: x * 2), Ops()
        function = {"outermost": double, "called": lambda x: double(x) + 1, "method": lambda x: ops.double(x) + 1}
        yield calls(torch.compile(function[where], backend="eager"))

    same_as_plain(program, replays=0)
