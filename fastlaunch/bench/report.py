"""Benchmark results as a table and as a chart."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]  # name, title, target, and `microseconds` by contender


def heading(machine: Mapping[str, Any]) -> str:
    software = f"Python {machine['python']}, Triton {machine['triton']}, torch {machine['torch'] or 'not used'}"
    if machine["recording_driver"]:
        return f"No GPU: host overhead on the recording driver, which runs nothing ({software})"
    return f"{machine['device']}; results checked ({software})"


def columns(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )


def table(machine: Mapping[str, Any], rows: Sequence[Row]) -> str:
    """On the recording driver the floor is next to nothing, so multiples of it would mean nothing."""
    on_gpu = not machine["recording_driver"]
    names = list(dict.fromkeys(name for row in rows for name in row["microseconds"]))
    lines = [["µs per call" + " (times the floor)" * on_gpu, *names, "speed-up"]]
    for row in rows:
        times = row["microseconds"]
        cells = {name: f"{time:.2f}" for name, time in times.items()}
        if on_gpu and "floor" in times:
            cells |= {
                name: f"{time:.2f} ({time / times['floor']:.2f})" for name, time in times.items() if name != "floor"
            }
        gain = f"{times['triton'] / times['fastlaunch']:.1f}x" if {"triton", "fastlaunch"} <= times.keys() else "-"
        lines.append([row["title"], *(cells.get(name, "-") for name in names), gain])
    return f"{heading(machine)}\n\n{columns(lines)}"


def plot(machine: Mapping[str, Any], rows: Sequence[Row], path: str) -> None:
    from matplotlib.figure import Figure

    bars = {
        "triton": ("Triton", "#9aa0a6"),
        "fastlaunch": ("fastlaunch", "#1a73e8"),
        "floor": ("driver alone", "#202124"),
    }
    figure = Figure(figsize=(10, 1.2 + 0.7 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, (label, colour)) in enumerate(bars.items()):
        times = [row["microseconds"].get(name, float("nan")) for row in rows]
        places = [index + (offset - 1) * 0.28 for index in range(len(rows))]
        axes.bar_label(axes.barh(places, times, 0.26, label=label, color=colour), fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["title"].replace("; ", ";\n", 1) for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("host time per launch, µs (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.suptitle(heading(machine), fontsize=10)
    figure.savefig(path, dpi=110)
