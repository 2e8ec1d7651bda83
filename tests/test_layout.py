"""The core's files keep to their order, and to their own state."""

import re
from pathlib import Path

import fastlaunch

PACKAGE = Path(fastlaunch.__file__).parent
DEFINITION = re.compile(r"^(?:c?p?def) (?:class |struct |enum |inline )?(?:[\w.*]+ )*?(\w+)(?:\(|:$)", re.MULTILINE)
STATE = re.compile(r"^\s+global (.+)$|^cdef [A-Z]\w+ (\w+)(?:\[\w+\])?$", re.MULTILINE)


def parts():
    """The name and the code of each file, in the order in which the compiler sees them."""
    pieces = re.split(r'^include "(.+)"$', (PACKAGE / "_launch.pyx").read_text(), flags=re.MULTILINE)
    named = [
        (piece, (PACKAGE / piece).read_text()) if at % 2 else ("_launch.pyx", piece) for at, piece in enumerate(pieces)
    ]
    return [(name, re.sub(r'(?s:""".*?""")|"[^"\n]*"|#.*', "", text)) for name, text in named]


def uses(code, name, suffix=r"\b"):
    return re.search(rf"(?<![\w.]){name}{suffix}", code) is not None


def test_every_file_is_included_once():
    included = [name for name, _ in parts() if name != "_launch.pyx"]
    assert sorted(included) == sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.pxi"))


def test_no_file_uses_a_later_one():
    files = parts()
    defined = [(at, name) for at, (_, code) in enumerate(files) for name in DEFINITION.findall(code) if name != "enum"]
    assert {"launch", "Frame", "Pointer", "acquire_frame"} <= {name for _, name in defined}
    forward = [
        (file, name)
        for at, name in defined
        for file, code in files[:at]
        if uses(re.sub(r"def [\w* ]+\(", "", code), name, r"\b" if name[0].isupper() else r"\(")
    ]
    assert forward == []


def test_only_its_owner_touches_a_variable():
    files = parts()
    owned = {
        (file, name)
        for file, code in files
        for found in STATE.findall(code)
        for name in re.findall(r"\w+", " ".join(found))
    }
    assert {"epoch", "cu", "all_frames", "torch", "process"} <= {name for _, name in owned}
    declared = r"(?m)^.*\b(cdef|def) .*$|^    \w+\** \w+(, \w+)*$"  # fields may have the same names
    shared = [
        (file, name)
        for owner, name in owned
        for file, code in files
        if file != owner and uses(re.sub(declared, "", code), name)
    ]
    assert shared == []
