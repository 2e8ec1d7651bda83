"""`fastlaunch run`: becomes the program, so that its arguments, exit status and signals are its own."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn


def main(options: argparse.Namespace, fail: Callable[[str], NoReturn]) -> NoReturn:
    program = options.program
    if program in ([], ["-m"]):
        fail("give a script, or -m and a module")
    if program[0] != "-m" and not os.path.exists(program[0]):
        fail(f"no such script: {program[0]}")
    # Every Python process that inherits this path runs the sitecustomize.py in it.
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"FASTLAUNCH": "1", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    if options.report:
        environment["FASTLAUNCH_REPORT"] = "1"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execve(sys.executable, [sys.executable, *program], environment)
