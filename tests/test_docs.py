"""The examples in the docs run. Without a GPU they run on the recording driver, on CPU tensors."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastlaunch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, python, torch, request):
    """Each page's examples follow on from the README's first."""
    source = "\n".join(blocks(PAGES[0], "python")[:1] * (page != PAGES[0]) + blocks(page, "python"))
    if not request.config.on_gpu or "fastlaunch.testing" in source:
        source = "import fastlaunch.testing; fastlaunch.testing.start()\n" + source.replace('"cuda"', '"cpu"')
    python(source + "\nassert any(counts.fast for counts in fastlaunch.stats().values())")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fastlaunch.__all__ if name not in text or not hasattr(fastlaunch, name)] == []


def test_the_ci_recipe_fails_on_a_regression(tmp_path):
    """The regression is ten thousand times a launch, so that no noise can hide it or imitate it."""
    save, compare = (
        shlex.split(line, comments=True) for line in blocks(ROOT / "docs" / "testing.md", "sh")[0].splitlines()
    )
    folder = tmp_path / save[1]
    shutil.copytree(ROOT / "examples" / "ci", folder)
    (tmp_path / "pytest.ini").touch()
    test = folder / "test_launch_time.py"
    quick = test.read_text()
    slow = quick.replace("def launch_code(x, n):", "def launch_code(x, n):\n    __import__('time').sleep(0.05)")

    def run(command, source):
        test.write_text(source)
        return subprocess.run([sys.executable, "-B", "-m", *command], cwd=tmp_path, capture_output=True, text=True)

    assert run(["pytest", "--benchmark-disable"], quick).returncode == 0  # from the root, with the project's tests
    unsaved = run(compare, quick)
    assert unsaved.returncode != 0 and "no saved run" in unsaved.stdout
    assert run(save, quick).returncode == 0
    regressed = run(compare, slow)
    assert regressed.returncode != 0 and "has failed PercentageRegressionCheck" in regressed.stdout + regressed.stderr
    assert run(save, slow).returncode == run(compare, quick).returncode == 0
