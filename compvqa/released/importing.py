"""Lets the paths in the table of moved modules be imported."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from compvqa.released.moved import MOVED

_HOMES = {f"compvqa.{old}": [f"compvqa.{home}" for home in homes.split()] for old, homes in MOVED.items()}


def serve_moved_modules() -> None:
    sys.meta_path.insert(0, _MovedModules())


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _HOMES:
            return None
        parent = name.rpartition(".")[0]
        # A moved package's alias would find its files again, and load a second copy of each.
        spec = PathFinder.find_spec(name, path) if sys.modules[parent].__name__ == parent else None
        if spec is None or spec.origin is None:  # a folder of stale bytecode is no module
            return ModuleSpec(name, self)
        spec.loader = _StillThere(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        home, *others = _HOMES[module.__name__]
        if others:
            _forward_names(module)
        else:  # the very same module, so that patching it works too
            sys.modules[module.__name__] = import_module(home)


class _StillThere(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward_names(module)


def _forward_names(module: ModuleType) -> None:
    """Look for the names that `module` lacks in its new homes, importing those only then."""
    own, homes = module.__name__, _HOMES[module.__name__]

    def find(name: str) -> Any:
        if name == "__all__":
            names = (*vars(module), *(each for home in homes for each in vars(import_module(home))))
            return [each for each in dict.fromkeys(names) if not each.startswith("_")]
        # `from package import submodule` asks for an attribute first.
        if not name.startswith("__") and not (hasattr(module, "__path__") and find_spec(f"{own}.{name}")):
            for home in map(import_module, homes):
                if hasattr(home, name):
                    return getattr(home, name)
        raise AttributeError(f"module {own!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find
