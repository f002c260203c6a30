"""Importing every module of a package, so that a new block, operator or family needs no entry in a list."""

import importlib
import pkgutil
from types import ModuleType


def import_submodules(package: str) -> list[ModuleType]:
    """Imports and returns the modules directly inside a package, in the order of their names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    return [importlib.import_module(module.name) for module in found]
