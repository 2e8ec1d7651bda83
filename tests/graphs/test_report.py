"""Reasons, and what `fastlaunch run --report` says of graphs."""

import copy
import functools
import re

import torch

import fastlaunch

from graphing import floats
from nets import Box, Net


def reasons(function, arguments):
    step = fastlaunch.graph(function)
    fastlaunch.reset_stats()
    for x in arguments:
        step(x)
    return " ".join(fastlaunch.stats(step).left)


def test_the_reason_names_record_function():
    def step(x):
        with torch.profiler.record_function("step"):
            return x + 1

    found = reasons(step, [floats()] * 5)
    assert not found or "record_function" in found or "profiler" in found, found


def test_a_reason_has_no_pybind_abi_tag():
    assert "pybind11_detail" not in reasons(lambda x: torch.vmap(torch.sin)(x), [floats()] * 5)


def test_the_reason_for_changing_shapes_names_the_argument_and_the_line():
    found = reasons(functools.partial(lambda weight, x: x + weight, floats(1)), map(floats, range(1, 200)))
    assert re.search(r"keep changing: x \(.*test_report.py:\d+\)", found), found


def test_the_reason_names_the_library_function_that_reaches_native_code():
    box, optimizer = Box(), torch.optim.SGD(Net().parameters(), 0.1)
    assert "copy.copy" in reasons(lambda x: copy.copy(box), [floats()] * 5)
    assert "torch.optim" in reasons(lambda x: optimizer.step(), [floats()] * 5)


def report(python, main):
    start = "import fastlaunch.testing\nfastlaunch.testing.start()\nimport os, tempfile, torch, triton\n"
    return python(start + main, before=["-m", "fastlaunch", "run", "--report"]).stderr


def test_the_report_survives_a_deleted_working_directory(python):
    main = """
step = fastlaunch.graph(lambda x: x.item())
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for _ in range(9):
        step(torch.ones(1))
"""
    assert "fastlaunch report" in report(python, main)


def test_the_report_says_why_none_of_many_calls_was_replayed(python):
    main = """
step = fastlaunch.graph(lambda x: x + 1)
for size in range(1, 60):
    step(torch.ones(size))
"""
    assert "none replayed\n    first obstacle" in report(python, main)
