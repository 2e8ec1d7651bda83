"""Generated whole programs: launches, operators, views, in-place writes, modules, and outside state that changes."""

import random

import pytest
import torch
from torch import nn

from fastlaunch.bench.comparison import run_source
from fastlaunch.graphs import schedule

from graphing import DEVICE, SIZE, mixed, new, same_as_plain

# Each has SIZE int32 elements, as do the tensors `a` and `b`. `w` is a window of `n` elements.
VALUES = [
    "mixed({a}, {b}, {k}.0)",
    "mixed({a}.clone(), {b}, state.scale)",
    "{a} + {b} * {k}",
    "torch.cat([{a}[{i}:], {b}[:{i}]])",
    "{a}.view(8, 8).T.contiguous().view(-1)",
    "{a}.flip(0).cumsum(0, dtype=torch.int32)",
    "torch.where({a} > {b}, {a}, table['bias'])",
    "(layers[{layer}](({a} % 7).float().view(8, 8)) * 4).int().view(-1)",
    "{a}[({b} % SIZE).long()]",
    "torch.full_like({a}, len(table)) if state.flag else {a}.clone()",
    "{a}.view(2, -1).view(-1)",
    "state.carried",
    "{a}.sort().values",
]
STATEMENTS = [
    "{a}{w}.add_({b}{v}.clone())",
    "{a}{w} = {b}{v} * 2",
    "{a}[{i}::3].fill_({k})",
    "mixed({a}{w}, {b}{v}.clone(), 1.0, out={a}{w})",
    "state.carried = {a} + 1",
    "state.steps += {k}",
    "table['last'] = ({a} - 1, {k})",
    "history[0], history[1] = history[1], {a}.clone()",
    "table['bias'].sub_({a}.clone())",
]
EDITS = [
    lambda scope: setattr(scope["state"], "scale", scope["state"].scale + 1),
    lambda scope: setattr(scope["state"], "flag", not scope["state"].flag),
    lambda scope: setattr(scope["state"], "carried", new()),
    lambda scope: setattr(scope["state"], "steps", 100),
    lambda scope: scope["table"].update(bias=new()),
    lambda scope: scope["table"]["bias"].add_(1),
    lambda scope: scope["layers"].eval(),
    lambda scope: setattr(scope["layers"][0].weight, "data", scope["layers"][0].weight.data.flip(0)),
]
ARGUMENTS = [
    lambda: (new(), new()),
    lambda: tuple(new(2, SIZE)),
    lambda: (base := new(2 * SIZE), (base[:SIZE], base[8 : SIZE + 8]))[1],
    lambda: (new(SIZE + 1)[1:], new()),
    lambda: (new(),) * 2,
]


class State:
    def __init__(self):
        self.scale, self.flag, self.carried, self.steps = 2.0, False, new(), 0


def source_of(choose):
    names, lines = ["x", "y"], []
    for _ in range(choose.randint(3, 30)):
        size = choose.choice([5, 16, 33, SIZE])
        w, v = (f"[{start}:{start + size}]" for start in [choose.randrange(SIZE - size + 1) for _ in range(2)])
        fields = {"a": choose.choice(names), "b": choose.choice(names), "k": choose.randint(1, 3), "w": w, "v": v}
        fields |= {"i": choose.randrange(1, SIZE), "layer": choose.randrange(2)}
        if choose.random() < 0.65:
            name = choose.choice([f"t{len(lines)}", choose.choice(names)])
            lines.append(f"{name} = {choose.choice(VALUES).format(**fields)}")
            names += [name] * (name not in names)
        else:
            lines.append(choose.choice(STATEMENTS).format(**fields))
    lines.append(f"return {names[-1]}, [{choose.choice(names)}[3:9], {{'k': {choose.choice(names)}}}]")
    return "def step(x, y):\n" + "".join(f"    {line}\n" for line in lines)


def check_program(seed):
    def program(wrap):
        choose = random.Random(seed)
        layers = nn.ModuleList([nn.Linear(8, 8), nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8))]).to(DEVICE[0])
        scope = {"state": State(), "table": {"bias": new(), "last": None}, "history": [new(), new()], "layers": layers}
        run_source(
            source_of(choose), scope := {**scope, "torch": torch, "mixed": mixed, "SIZE": SIZE, "__name__": "generated"}
        )
        step, make, state = wrap(scope["step"]), choose.choice(ARGUMENTS), scope["state"]
        with choose.choice([torch.no_grad, torch.inference_mode])():
            for at in range(20):
                if at > 8 and choose.random() < 0.25:
                    choose.choice(EDITS)(scope)
                args = (choose.choice(ARGUMENTS) if at > 8 and choose.random() < 0.15 else make)()
                first, (window, more) = step(*args)
                aliases = [
                    one.untyped_storage().data_ptr() == first.untyped_storage().data_ptr() for one in (*args, window)
                ]
                versions = [tensor._version for tensor in (*args, scope["table"]["bias"]) if not tensor.is_inference()]
                yield first, window, more, args, aliases, versions, first is more["k"], first is state.carried
                yield dict(vars(state)), dict(scope["table"]), list(scope["history"]), dict(layers.state_dict())

    same_as_plain(program)


@pytest.mark.parametrize("batch", range(20))
def test_generated_programs_match_their_plain_runs(batch, request, long):
    for seed in range(batch, 1000 if request.config.on_gpu or long else 60, 20):
        try:
            check_program(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}:\n{source_of(random.Random(seed))}") from error


@pytest.mark.parametrize("seed", range(50))
def test_any_two_conflicting_steps_are_ordered(seed):
    choose = random.Random(seed)
    tasks = [
        schedule.Task(
            *(frozenset(choose.sample(range(25), choose.randint(0, most))) for most in (3, 2)), choose.random() < 0.03
        )
        for _ in range(80)
    ]
    slots, before = schedule.schedule(tasks, choose.randint(2, 8)), []
    for at, (task, slot) in enumerate(zip(tasks, slots, strict=True)):
        direct = {*slot.waits, *(other for other in range(at) if slots[other].lane == slot.lane)}
        before.append(direct.union(*(before[other] for other in direct)))
        for other, earlier in enumerate(tasks[:at]):
            if (
                task.is_barrier
                or earlier.is_barrier
                or task.writes & (earlier.reads | earlier.writes)
                or task.reads & earlier.writes
            ):
                assert other in before[at]
        assert all(last in before[at] for last in slot.clock if last >= 0)
    assert len({slot.lane for slot in slots}) > 1
