"""What fastlaunch speeds up, or costs, beside launches."""

import statistics
import subprocess
import sys

import pytest

from fastlaunch.bench.comparison import Comparison, Contender, loop


@pytest.mark.parametrize("call", ["triton.cdiv(1000 + i, 128)", "triton.next_power_of_2(1000 + i)"])
def test_helper(call, env, run_comparison):
    import triton

    bursts = [loop(call, {"triton": triton}) for _ in range(2)]
    run_comparison(Comparison(env, {"triton": Contender(bursts[0]), "fastlaunch": Contender(bursts[1], True)}), call)


def test_import_and_install(note):
    program = (
        "import time, triton; start = time.perf_counter(); import fastlaunch; fastlaunch.install(); "
        "print(time.perf_counter() - start)"
    )
    seconds = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]
    note("import fastlaunch; install()", {"fastlaunch": statistics.median(seconds) * 1e6})
