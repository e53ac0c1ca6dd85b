"""Identifiers for generated code. Whatever text goes in, only a plain identifier comes out."""

from __future__ import annotations

import inspect
import keyword
import re
import unicodedata
from collections.abc import Iterable, Sequence

from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.trees import Structure

_LONGEST = 60


def identifier(text: object) -> str:
    """A valid name that resembles `text`."""
    # Python reads identifiers in this normal form, so only then are different ones different.
    name = unicodedata.normalize("NFKC", str(text))[:_LONGEST]
    if not name.isidentifier():
        name = re.sub(r"[^0-9A-Za-z_]+", "_", name).strip("_")
        name = name if name.isidentifier() else f"x{name}"
    is_special = name.startswith("__") and name.endswith("__")
    reserved = keyword.iskeyword(name) or is_special or name == "ShapeError"
    return f"{name.strip('_') or 'x'}_" if reserved else name


class Namer:
    """Hands out distinct identifiers."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, text: object) -> str:
        name = stem = identifier(text)
        while name in self.taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}_{self._counts[stem]}"
        self.taken.add(name)
        return name


def path_name(stem: str, path: Sequence[object]) -> str:
    """A name for a leaf inside `stem`. Keys that might print an address are left out."""
    return "_".join([stem, *[str(key) if isinstance(key, str | int) else "item" for key in path]])


def positional_names(function: Function) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def signature_of(names: Iterable[str]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in names])


def argument_names(
    known: Sequence[str], structure: Structure, namer: Namer
) -> tuple[list[str], list[str]]:
    """Names for the positional and then the keyword arguments of a call, and for its leaves."""
    args, kwargs = structure.children
    wanted = [known[i] if i < len(known) else f"arg{i}" for i in range(len(args.children))]
    keywords = [namer.fresh(key) for key in kwargs.keys]
    parameters = [*map(namer.fresh, wanted), *keywords]
    leaves = [
        namer.fresh(path_name(name, path)) if path else name
        for name, child in zip(parameters, (*args.children, *kwargs.children), strict=True)
        for path in child.paths()
    ]
    return parameters, leaves
