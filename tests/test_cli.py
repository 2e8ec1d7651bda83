"""The `fastlaunch` command."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fastlaunch.testing

RUN = ["-m", "fastlaunch", "run"]
LAUNCH = """
import fastlaunch.testing
fastlaunch.testing.start()
from samples import *

def work(sizes):
    kernel = triton.jit(add)
    for n in sizes:
        kernel[(1,)](X, Y, OUT, n)
    return fastlaunch.stats(kernel).fast
"""


def command(*args, **options):
    return subprocess.run(
        [sys.executable, "-m", "fastlaunch", *args],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent,
        **options,
    )


def test_bench_writes_json_and_a_chart(tmp_path):
    result = command("bench", "--json", "--bursts", "3", "--plot", tmp_path / "chart.png", check=True)
    found = json.loads(result.stdout)
    assert found["machine"]["recording_driver"] != fastlaunch.testing.has_gpu() and "[1/6]" in result.stderr
    assert len(found["cases"]) >= 5 and all(case["microseconds"]["fastlaunch"] > 0 for case in found["cases"])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_doctor_says_whether_a_launch_works():
    result, has_gpu = command("doctor"), fastlaunch.testing.has_gpu()
    assert result.returncode == (not has_gpu) and "triton:" in result.stdout
    assert ("right result, on the fast path" if has_gpu else "not active: there is no NVIDIA driver") in result.stdout


def test_doctor_names_packages_that_overwrite_triton(tmp_path, monkeypatch):
    assert "clash" not in command("doctor").stdout
    record = tmp_path / "fbtriton-3.7.4.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: fbtriton\nVersion: 3.7.4\n")
    (record / "top_level.txt").write_text("triton\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert "fbtriton and triton each install the package 'triton'" in command("doctor").stdout


@pytest.mark.parametrize(("package", "words"), [("cuda", "cuda.bindings"), ("triton", "Triton cannot be imported")])
def test_doctor_reports_a_broken_dependency(tmp_path, monkeypatch, package, words):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("raise ImportError('broken')" * (package == "triton"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    result = command("doctor")
    assert result.returncode == 1 and words in result.stdout and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["jump"],
        ["bench", "--fast"],
        ["bench", "--bursts", "0"],
        ["bench", "--plot", "chart.txt"],
        ["bench", "--plot", "nowhere/chart.png"],
        ["run"],
        ["run", "-m"],
        ["run", "missing.py"],
        ["run", "--now", "x.py"],
        ["run", "-m", "missing_module"],
        ["doctor", "now"],
    ],
    ids=" ".join,
)
def test_a_wrong_command_line_gets_one_line(args):
    result = command(*args)
    assert result.returncode != 0 and result.stdout == "" and len(result.stderr.splitlines()) == 1


def test_run_passes_arguments_and_the_exit_status_and_imports_nothing(python):
    source = "import sys; print(sys.argv[1:], __name__, 'triton' in sys.modules); sys.exit(7)"
    result = python(source, "--report", "--", "-m", "a b", before=RUN, check=False)
    assert (result.returncode, result.stdout) == (7, "['--report', '--', '-m', 'a b'] __main__ False\n")
    assert command("run", "-m", "json.tool", "--compact", input='{"a": 1}').stdout == '{"a":1}\n'


def test_run_passes_signals(tmp_path):
    (tmp_path / "wait.py").write_text("import time; print(flush=True); time.sleep(60)")
    with subprocess.Popen([sys.executable, *RUN, tmp_path / "wait.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_run_keeps_the_programs_own_sitecustomize(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 5")
    python("import sitecustomize; assert sitecustomize.MARK == 5", before=RUN, PYTHONPATH=str(tmp_path / "site"))


@pytest.mark.parametrize(
    "first",
    ["import fastlaunch; fastlaunch.prepare", "import triton.language", "import fastlaunch; fastlaunch.install()"],
)
def test_run_installs_whatever_is_imported_first(python, first):
    python(f"{first}\n{LAUNCH}\nassert work([5, 5]) == 1", before=RUN)


def test_the_report_covers_forked_and_spawned_workers(python):
    main = """
if __name__ == "__main__":
    import multiprocessing
    work([32, 32, 32, 33])
    for method, count in [("fork", 5), ("spawn", 10)]:
        worker = multiprocessing.get_context(method).Process(target=work, args=([5] * count,))
        worker.start()
        worker.join()
"""
    report = python(LAUNCH + main, before=[*RUN, "--report"]).stderr
    assert report.count("fastlaunch report") == 3 and "another variant for n: divisible by 16, then not\n" in report
    for line in ("4 launches, 50.0% fast", "5 launches, 80.0% fast", "10 launches, 90.0% fast"):
        assert f"samples.add: {line}" in report


def test_the_report_gives_times_and_the_obstacles_of_graphs(python, torch):
    main = """
import torch
kernel, x = triton.jit(add), torch.ones(5, device="cuda" if fastlaunch.testing.has_gpu() else "cpu")

def whole(x):
    kernel[(1,)](x, x, x, 5)

def broken(x):
    x.data_ptr()

for step in map(fastlaunch.graph, (whole, broken)):
    for _ in range(20):
        step(x)
for _ in range(300):
    kernel[(1,)](x, x, x, 5)
"""
    report = python(LAUNCH + main, before=[*RUN, "--report"]).stderr
    assert re.search(r"%\) went to \d+ launches", report) and re.search(r"about .* saved on launches", report)
    assert "graph of __main__.whole: 20 calls, 16 replayed, with 16 kernels" in report
    assert re.search(r"none replayed\n +first obstacle: it calls data_ptr\(\) \(.*program.py:\d+\)", report)


@pytest.mark.parametrize(("value", "active"), [("", False), ("1", True)])
def test_the_vllm_plugin_needs_the_environment_variable(python, value, active):
    source = f"""
        import importlib.metadata, fastlaunch.testing
        fastlaunch.testing.start()
        importlib.metadata.entry_points(group="vllm.general_plugins")["fastlaunch"].load()()
        assert fastlaunch.status().active == {active}
    """
    python(source, FASTLAUNCH=value)


def test_run_leaves_a_programs_own_module_named_triton_alone(python, tmp_path):
    (tmp_path / "triton.py").write_text("ANSWER = 42\n")
    source = "import triton; print(triton.ANSWER)"
    assert python(source).stdout == python(source, before=RUN).stdout == "42\n"


def test_install_under_run_does_not_hang_while_another_thread_imports_triton(python):
    source = """
        import faulthandler, sys, threading, time
        import fastlaunch

        faulthandler.dump_traceback_later(60, exit=True)
        thread = threading.Thread(target=__import__, args=["triton"])
        thread.start()
        while "triton" not in sys.modules:
            time.sleep(0.001)
        fastlaunch.install()
        thread.join()
    """
    python(source, before=RUN)
