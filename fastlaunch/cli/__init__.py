"""The `fastlaunch` command."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="fastlaunch", description="The fastest way to launch a Triton kernel from Python.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("fastlaunch"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="{bench,run,doctor}")

    bench = commands.add_parser("bench", help="compare launch latency with stock Triton's on this machine")
    bench.add_argument("--json", action="store_true", help="write JSON to standard output instead of a table")
    bench.add_argument("--plot", metavar="FILE", help="also draw a chart (.png, .svg or .pdf)")
    bench.add_argument("--all", action="store_true", help="time every case, which takes a few minutes")
    bench.add_argument("--hip", action="store_true", help="time the AMD path on the recording HIP runtime")
    bench.add_argument("--bursts", type=_positive, default=50, metavar="N", help="bursts per contender (default 50)")

    usage = "fastlaunch run [--report] (script.py | -m module) [args ...]"
    run = commands.add_parser("run", usage=usage, help="run a Python program, and its workers, with fastlaunch")
    run.add_argument("--report", action="store_true", help="at exit, print how each kernel was launched")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    commands.add_parser("doctor", help="show versions and devices, and try a launch")

    argv = list(sys.argv[1:] if argv is None else argv)
    # What follows the script or `-m` is the program's own, to the letter: argparse would drop a `--`.
    starts = (at for at, word in enumerate(argv[1:], 1) if word == "-m" or not word.startswith("-"))
    end = next(starts, len(argv)) if argv[:1] == ["run"] else len(argv)
    options = parser.parse_args(argv[:end])
    options.program = argv[end:]
    command = importlib.import_module(f"fastlaunch.cli.{options.command}")
    try:
        return int(command.main(options, commands.choices[options.command].error))
    except KeyboardInterrupt:
        return 130
