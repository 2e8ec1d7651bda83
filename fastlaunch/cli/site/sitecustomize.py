"""On the path of programs under `fastlaunch run`. Installs fastlaunch once the program has imported Triton.

Waiting costs other Python processes nothing, and lets the program set Triton's environment variables first.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class InstallAfterTriton:
    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "triton" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_install(module: Any) -> None:
            execute(module)
            if importlib.util.find_spec("fastlaunch") is not None:  # the worker may be another Python
                importlib.import_module("fastlaunch.cli.workers").start()

        spec.loader.exec_module = execute_then_install
        return spec


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


sys.meta_path.insert(0, InstallAfterTriton())
_run_the_hidden_sitecustomize()
