"""Finding a symbol by its name in C++."""

import ctypes
import difflib
import functools
import re
from collections.abc import Iterable
from typing import Any

from fastlaunch.gpu import api

_BRACKETS = {"<": 1, "(": 1, ">": -1, ")": -1}


@functools.cache
def _demangler() -> tuple[Any, Any]:
    """From the C++ runtime, which Triton needs too."""
    function, free = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"], ctypes.CDLL(None)["free"]
    function.restype, function.argtypes = ctypes.c_void_p, [ctypes.c_char_p, *[ctypes.c_void_p] * 3]
    free.restype, free.argtypes = None, [ctypes.c_void_p]
    return function, free


def _demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    function, free = _demangler()
    text = function(symbol.encode(), None, None, None)
    try:
        return ctypes.string_at(text).decode(errors="replace") if text else symbol
    finally:
        free(text)


def _spellings(symbol: str) -> tuple[str, str]:
    """Such as `fill<float>` and `fill<float>(float*, int)`."""
    full = _demangle(symbol).removeprefix("void ").replace("(anonymous namespace)::", "")
    depth = 0
    for at in reversed(range(len(full))) if full.endswith(")") else ():
        depth += _BRACKETS.get(full[at], 0)
        if depth == 0:
            return full[:at], full
    return full, full


def _canonical(name: str) -> str:
    """Without the differences that C++ ignores, as between `f<unsigned, 4>` and `f<unsigned int,4u>`."""
    name = re.sub(r"\b(\d+)[uUlL]+\b", r"\1", name.strip().removeprefix("void ").removeprefix("::"))
    name = re.sub(r"\b(unsigned|long|short)\s+int\b", r"\1", name)
    name = re.sub(r"\bconst\s+((?:(?:unsigned|signed|long)\s+)*[\w:]+)", r"\1 const", name)
    return re.sub(r"\s+", "", name)


def shortest(symbols: Iterable[str]) -> dict[str, str]:
    """The symbols by name. Only an overloaded function's name has its parameters."""
    spelled = {symbol: _spellings(symbol) for symbol in symbols}
    bare = [name for name, _ in spelled.values()]
    return {name if bare.count(name) == 1 else full: symbol for symbol, (name, full) in spelled.items()}


def find(name: str, symbols: Iterable[str], kind: str) -> str:
    """The symbol that the name stands for. `kind` says what is looked for, in errors."""
    known, wanted = shortest(symbols), _canonical(name)
    matches = [shown for shown, symbol in known.items() if wanted in map(_canonical, _spellings(symbol))]
    if len(matches) > 1:
        raise ValueError(f"the {kind} {name!r} is overloaded: name one of {matches}")
    if matches:
        return known[matches[0]]
    stem = re.split(r"[<(]", name)[0].rpartition("::")[2].strip()
    near = dict.fromkeys([*difflib.get_close_matches(name, known, 5), *(shown for shown in known if stem in shown)])
    listed = (
        f"the nearest are {list(near)[:10]}" if near else f"it has {list(known)[:10]}{', and more' * (len(known) > 10)}"
    )
    raise api.error(int(api.cuda.CUresult.CUDA_ERROR_NOT_FOUND), f"the binary has no {kind} {name!r}: {listed}")
