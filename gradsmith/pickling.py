"""Pickles of compiled functions, ops and rules: a format version and a cloudpickle payload.

Stored pickles hold, by module and name, each function and class that a reducer returns (the one
below, or a `_reduce_in_payload` method), the types in attributes, and transformations. Those must
keep working in every later release: when one moves, `old_names.py` or `_MOVED` says where to.
"""

from __future__ import annotations

import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle

from gradsmith.capture.convert.source import typed_lines
from gradsmith.compiler.closed_over import CLOSED_OVER
from gradsmith.old_names import OLD_OPS
from gradsmith.solvers import load_solvers
from gradsmith.symbolic.errors import GradsmithError, Location
from gradsmith.symbolic.ir.dims import is_expression, run_time_size
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.leaves import Literal
from gradsmith.symbolic.ir.node import Attrs, Node, make_node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS, Op
from gradsmith.symbolic.ir.types import Type
from gradsmith.symbolic.tracer.registry import USERS_RULES

FORMAT_VERSION = 2  # differs from 1 only in the modules that it names
_MOVED = {  # from this module, since format 1
    "restore_blank": "gradsmith.api.compiled",
    "restore_compiled": "gradsmith.api.compiled",
    "restore_op": "gradsmith.api.custom_rules",
    "restore_vjp_rule": "gradsmith.api.custom_rules",
}


def reduce_to_payload(value: object) -> tuple[object, ...]:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    # Nothing refers to the rule of a function that is no op, so those follow the value.
    pending = dict(USERS_RULES)
    while needed := [x for x in pending if id(x) in pickler.seen or _is_importable(x)]:
        pickler.dump([pending.pop(function) for function in needed])
    python = tuple(sys.version_info[:2]) if pickler.sources else None
    return restore, (FORMAT_VERSION, python, pickler.sources, buffer.getvalue())


def _is_importable(function: object) -> bool:
    """Whether pickled code may reach it through a module, without holding it."""
    is_local = "<" in getattr(function, "__qualname__", "")
    return not is_local and getattr(function, "__module__", None) != "__main__"


def restore(version: int, *parts: Any) -> Any:
    if version > FORMAT_VERSION:
        raise GradsmithError(
            f"this pickle has format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade gradsmith"
        )
    python, sources, payload = parts
    if python not in (None, tuple(sys.version_info[:2])):
        raise GradsmithError(
            f"this pickle holds bytecode of Python {python[0]}.{python[1]}; load it there, or keep "
            "the function in an importable module, or use lower(...).save()"
        )
    # Branches and loops are traced from source, which a notebook's cell has only in its process.
    for file, lines in sources.items():
        if lines and not linecache.getlines(file):
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    stream = io.BytesIO(payload)
    unpickler = _Unpickler(stream)
    value = unpickler.load()
    while stream.tell() < len(payload):
        for rule in unpickler.load():
            rule.install()
    return value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module == __name__:
            module = _MOVED.get(name, module)
        # SciPy pickles a ufunc under a private module, which differs between its releases.
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("scipy.special._"):
                raise
        return super().find_class("scipy.special", name)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.sources: dict[str, list[str]] = {}
        self.seen: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        self.seen.add(id(value))
        if isinstance(value, types.CodeType):
            lines = linecache.getlines(value.co_filename) or typed_lines(value)
            self.sources[value.co_filename] = lines or self.sources.get(value.co_filename, [])
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file name
        if hasattr(type(value), "_reduce_in_payload"):
            return value._reduce_in_payload()
        if isinstance(value, Op):
            return restore_built_in, (value.name,)
        if isinstance(value, Node):
            parts = (value.op, value.operands, tuple(value.attrs), value.type, value.origin)
            return restore_node, parts
        if isinstance(value, Body):
            # With its operands listed before each node, pickle need not recurse on the depth.
            return restore_body, (topological_order(value.outputs), value.parameters, value.outputs)
        if isinstance(value, Literal):
            return Literal, (value.array,)
        if is_expression(value) and hasattr(value, "definer"):
            return run_time_size, (value.definer,)
        return super().reducer_override(value)


def restore_built_in(name: str) -> Op | list[Op]:
    """The op of this name, or else the chain of ops that stands for it."""
    import gradsmith.rewrite.rules  # noqa: F401  (some ops are declared beside their rules)

    if name in OLD_OPS:
        return [BUILT_IN_OPS[part] for part in OLD_OPS[name]]
    if name not in BUILT_IN_OPS:
        load_solvers()
    return CLOSED_OVER if name == CLOSED_OVER.name else BUILT_IN_OPS[name]


def restore_node(
    op: Op | list[Op],
    operands: tuple[Node, ...],
    attrs: tuple[tuple[str, object], ...],
    kind: Type,
    origin: Location | None,
) -> Node:
    for part in op if isinstance(op, list) else [op]:
        node = make_node(part, operands, Attrs(attrs), kind)
        operands = (node,)
    node.origin = node.origin or origin
    return node


def restore_body(_: object, parameters: Sequence[Node], outputs: Sequence[Node]) -> Body:
    return Body(parameters, outputs)
