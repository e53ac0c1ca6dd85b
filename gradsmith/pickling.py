"""Pickles of compiled functions, ops and rules: a format version and a cloudpickle payload.

Stored pickles hold, by module and name, each function and class that the reducer below returns, the
types in attributes, and the transformations of their steps. Those must keep working in every later
release: when one moves, `old_names.py` says where to.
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

from gradsmith.api import custom_rules
from gradsmith.capture.convert.source import typed_lines
from gradsmith.compiler.compiled import Compiled, Options, Step
from gradsmith.symbolic.errors import GradsmithError
from gradsmith.symbolic.ir.dims import is_expression, run_time_size
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.leaves import Literal
from gradsmith.symbolic.ir.node import Attrs, Node, make_node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS, Op

FORMAT_VERSION = 2  # differs from 1 only in the modules that it names


def reduce_to_payload(value: Any) -> tuple[Any, ...]:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    python = tuple(sys.version_info[:2]) if pickler.sources else None
    return restore, (FORMAT_VERSION, python, pickler.sources, buffer.getvalue())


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
    return _Unpickler(io.BytesIO(payload)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # SciPy pickles a ufunc under a private module, which differs between its releases.
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("scipy.special._"):
                raise
        return super().find_class("scipy.special", name)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            lines = linecache.getlines(value.co_filename) or typed_lines(value)
            self.sources[value.co_filename] = lines or self.sources.get(value.co_filename, [])
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file name
        if isinstance(value, Compiled) and not value._is_importable():
            steps = [tuple(step) for step in value._steps]
            state = (value._function, steps, value._options._asdict())
            return restore_blank, (type(value),), state, None, None, restore_compiled
        if isinstance(value, custom_rules.UserOp):
            rule = value.vjp_rule and value.vjp_rule._function
            return restore_op, value.definition, rule, None, None, restore_vjp_rule
        if isinstance(value, custom_rules.UserVjpRule):
            return custom_rules.UserVjpRule, (value._function, value._op, False, ())
        if isinstance(value, custom_rules.UserRule):
            return custom_rules.rule, (value._function,)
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


def restore_blank(kind: type) -> Any:
    return object.__new__(kind)


def restore_compiled(compiled: Compiled, state: Any) -> None:
    function, steps, options = state
    type(compiled).__init__(
        compiled, function, tuple(Step(*step) for step in steps), Options(**options)
    )


def restore_op(name: str, fn: Any, differentiable: bool, elementwise: Any, infer: Any) -> Op:
    return custom_rules.define_op(
        name, fn, differentiable=differentiable, elementwise=elementwise, infer=infer
    )


def restore_vjp_rule(op: custom_rules.UserOp, function: Any) -> None:
    custom_rules.vjp_rule(op)(function)


def restore_built_in(name: str) -> Op:
    import gradsmith.rewrite.rules  # noqa: F401  (some ops are declared beside their rules)

    return custom_rules.CLOSED_OVER if name == custom_rules.CLOSED_OVER.name else BUILT_IN_OPS[name]


def restore_node(op: Op, operands: tuple[Node, ...], attrs: Any, kind: Any, origin: Any) -> Node:
    node = make_node(op, operands, Attrs(attrs), kind)
    node.origin = node.origin or origin
    return node


def restore_body(_: Any, parameters: Sequence[Node], outputs: Sequence[Node]) -> Body:
    return Body(parameters, outputs)
