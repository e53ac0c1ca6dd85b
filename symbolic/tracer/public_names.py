"""The name by which users know a library's function, for error messages.

`__module__` and `__qualname__` tell where a function was defined, which is often private, and
SciPy's ufuncs have neither. So the name is looked up among the public modules that are loaded.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator

import numpy as np


def public_name(function: object) -> str:
    """Such as "scipy.special.wofz", "scipy.stats.chi2.logpdf" or "numpy.ndarray.tofile"."""
    if isinstance(function, functools.partial):
        return public_name(function.func)
    name = getattr(function, "__name__", None)
    exported = _path_to(function)
    if exported or not isinstance(name, str):
        return exported or _instance_name(function)
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, types.ModuleType):
        return f"{_instance_name(owner)}.{name}"
    if hasattr(function, "__objclass__"):
        return f"{public_name(function.__objclass__)}.{name}"
    own_name = getattr(function, "__qualname__", name).rpartition("<locals>.")[2]
    outer, _, inner = own_name.partition(".")
    home = sys.modules.get(getattr(function, "__module__", ""))
    if inner and isinstance(kind := getattr(home, outer, None), type):  # a static method
        return f"{public_name(kind)}.{inner}"
    package = _package(function)
    if _is_internal(function):
        return f"the internal routine {own_name.lstrip('_')}"
    return f"{package}.{own_name}" if _is_public(package) else own_name


def is_exported(function: object) -> bool:
    return _path_to(function) is not None


def is_internal(function: object) -> bool:
    """Whether it is a function that its library keeps to itself, and so may check no argument."""
    is_bound = not isinstance(getattr(function, "__self__", None), types.ModuleType | None)
    return not is_bound and _is_internal(function) and not is_exported(function)


def _is_internal(function: object) -> bool:
    """Whether a function that no public module exports has a private name or home."""
    module = str(getattr(function, "__module__", None)).partition(".")[2]
    has_private_name = isinstance(function, np.ufunc) and function.__name__.startswith("_")
    return has_private_name or (bool(module) and not _is_public(module))


def _instance_name(instance: object) -> str:
    if isinstance(instance, type):
        return public_name(instance)
    if type(instance).__name__.endswith("_frozen"):  # a SciPy distribution with its parameters
        kind = type(getattr(instance, "dist", None) or getattr(instance, "_dist", instance))
        if family := _exported(instance, lambda value: type(value) is kind):
            return f"{family}(...)"
    candidates: list[object] = list(type(instance).__mro__[:-1])
    if isinstance(instance, np.ufunc) or _package(instance):  # not a plain value such as ""
        candidates.insert(0, instance)
    return next(filter(None, map(_path_to, candidates)), type(instance).__name__)


def _path_to(value: object) -> str | None:
    return _exported(value, lambda member: member is value)


def _package(value: object) -> str:
    """The top-level package that the value says it is from; empty if it does not say."""
    module = getattr(value, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_public(path: str) -> bool:
    return all(part and not part.startswith("_") for part in path.split("."))


def _exported(value: object, matches: Callable[[object], bool]) -> str | None:
    """The best public path to a match: a declared one, then under its own name, then the shortest.

    Other packages than its own only import it. Compiled ones may not know their own package.
    """
    own_name, home = getattr(value, "__name__", None), getattr(value, "__module__", None)
    for package in (_package(value).lstrip("_"), "numpy", "scipy"):
        found = [
            (name not in listed, name != own_name, module.count("."), module != home, module, name)
            for module, members, listed in _public_modules(package)
            for name, member in members
            if matches(member) and _is_public(name)
        ]
        if found:
            return ".".join(min(found)[-2:]).removeprefix("builtins.")
    return None


def _public_modules(package: str) -> Iterator[tuple[str, list[tuple[str, object]], list[str]]]:
    """The name, the members and the `__all__` of each."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and _is_public(name):
            members = getattr(module, "__dict__", {})
            yield name, list(members.items()), members.get("__all__", [])
