"""VJP rules for functions that are no ops: their traced calls become ops that call them."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.api.compiled import Compiled
from gradsmith.api.custom_rules import (
    UserOp,
    UserVjpRule,
    _by_position,
    cotangent_leaves,
    define_op,
    free_name,
)
from gradsmith.capture import call_traced
from gradsmith.capture.outside.libraries import package_of
from gradsmith.capture.outside.objects import is_constant
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.tracing import COMPILATION, Compilation, is_float
from gradsmith.compiler.cache import forget_all
from gradsmith.rewrite.rule import VjpRule
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in
from gradsmith.symbolic.trees import LEAF, Structure, Tree, flatten_tree

Pair = tuple[tuple[int | None, ...], np.dtype]  # None stands for a length that varies
_MADE_UP_LENGTHS = (5, 7)


class FunctionRule(UserVjpRule):
    """The VJP rule of `target`. Each call of it but an elementwise ufunc's has an op of its own."""

    def __init__(self, function: Function, target: Function, order: int | None) -> None:
        is_ufunc = isinstance(target, np.ufunc) and target.signature is None
        self._is_elementwise = is_ufunc and target.nout == 1  # type: ignore[attr-defined]
        op = define_op(free_name(target), target, elementwise=True)
        super().__init__(function, op, order)
        op.vjp_rule = self
        self._target, self._declared_at = target, time.time_ns()
        self._ops: dict[tuple[_Call, object, Structure, object], UserOp] = {}

    def install(self) -> None:
        """Have traced calls of the function use this rule, unless a later one stands."""
        present: Any = registry.USERS_RULES.get(self._target)
        if present is None or present._declared_at < self._declared_at:
            registry.USERS_RULES[self._target] = self
            forget_all()

    def _operand_names(self) -> list[str]:
        """None, if some call's operands were not just its arguments."""
        is_direct = all(call.is_direct for call, *_ in self._ops)
        return super()._operand_names() if is_direct else []

    def _governs(self, op: Op) -> bool:
        return op is self._op or op in self._ops.values()

    def _apply(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        """A traced call of the function."""
        if isinstance(self._target, np.ufunc) and kwargs:
            raise TraceError(f"{self._op.name} has a VJP rule of yours, so it takes no keywords")
        if self._is_elementwise:
            return self._op(*args)
        leaves, structure = flatten_tree(
            tuple(_by_position(self._target, self._function, args, kwargs))
        )
        compile_ints_in(leaves)  # they may decide the result's shape
        call = _Call.of(self._target, leaves, structure)
        operands = [as_tensor(leaves[i]) for i in call.positions]
        layout, types = _result_types(call, operands, self._op.name)
        key = (call, tuple(map(type, call.fixed)), layout, types)
        if key not in self._ops:
            self._ops[key] = self._op_for(call, layout, types)
        found = self._ops[key](*operands)
        return found if layout == LEAF else layout.build(found)

    def _op_for(self, call: _Call, layout: Structure, types: Sequence[Pair]) -> UserOp:
        # A saved module can import the function itself, but nothing that adapts it.
        is_flat = layout == LEAF or (layout.kind is tuple and set(layout.children) == {LEAF})
        kernel = self._target if call.is_direct and is_flat else functools.partial(_flat, call)
        infer = functools.partial(_inferred, types, layout == LEAF)
        op = define_op(self._op.name, kernel, elementwise=False, infer=infer)
        adapted = _Backward(self._function, call, layout)
        op.vjp_rule = _CallRule(adapted, op, self._order)
        return op

    def _reduce_in_payload(self) -> tuple[object, ...]:
        parts = self._function, self._target, self._order
        return FunctionRule, parts, {"_declared_at": self._declared_at}


@dataclasses.dataclass(frozen=True)
class _Call:
    """The function on a call's operands, which stand at `positions` among its arguments' leaves."""

    function: Function
    structure: Structure
    fixed: tuple[object, ...]  # the leaves, with None for each operand
    positions: tuple[int, ...]
    weak: tuple[int, ...]  # Python floats, which as NumPy's would widen a float32 beside them

    @classmethod
    def of(cls, function: Function, leaves: Sequence[Any], structure: Structure) -> _Call:
        operands = {
            i: as_tensor(x)
            for i, x in enumerate(leaves)
            if isinstance(x, Tensor | np.ndarray) or is_float(x)
        }
        fixed = tuple(None if i in operands else x for i, x in enumerate(leaves))
        for leaf in fixed:
            if not is_constant(leaf):
                raise TraceError(
                    "a function with a VJP rule takes arrays, numbers and text, not a "
                    f"{type(leaf).__name__}; use gs.custom_vjp"
                )
        is_narrow = any(is_float(x) and np.finfo(x.dtype).bits < 64 for x in operands.values())
        weak = [i for i, x in operands.items() if is_narrow and x._form is Form.PYTHON]
        return cls(function, structure, fixed, tuple(operands), tuple(weak))

    @property
    def is_direct(self) -> bool:
        is_flat = set(self.structure.children) == {LEAF}
        return is_flat and len(self.positions) == len(self.fixed) and not self.weak

    def arguments(self, operands: Sequence[object]) -> tuple[Tree, ...]:
        given = dict(zip(self.positions, operands, strict=True))
        return self.structure.build(given.get(i, x) for i, x in enumerate(self.fixed))

    def __call__(self, *values: Any) -> Tree:
        pairs = zip(self.positions, values, strict=True)
        return self.function(
            *self.arguments([np.asarray(x).item() if i in self.weak else x for i, x in pairs])
        )


def _flat(call: _Call, *values: object) -> object:
    leaves, structure = flatten_tree(call(*values))
    return leaves[0] if structure == LEAF else tuple(leaves)


def _inferred(types: Sequence[Pair], is_single: bool, *operands: Tensor) -> object:
    varying = next((n for x in operands for n in x._type.shape if not is_static((n,))), None)
    found = [(tuple(varying if n is None else n for n in shape), dtype) for shape, dtype in types]
    return found[0] if is_single else found


def _result_types(
    call: _Call, operands: Sequence[Tensor], name: str
) -> tuple[Structure, tuple[Pair, ...]]:
    """How the results nest, and their types. The compiled code checks those on every call."""
    is_fixed = all(is_static(x._type.shape) for x in operands)
    tries = []
    for length in _MADE_UP_LENGTHS[: 1 if is_fixed else None]:
        leaves, layout = flatten_tree(_tried(call, operands, length, name))
        tries.append(list(map(np.asarray, leaves)))
        if not leaves or any(x.dtype.kind not in "biufc" for x in tries[-1]):
            raise TraceError(f"{name} has a VJP rule, so it must return numbers or arrays")
    types = []
    for one, other in zip(tries[0], tries[-1], strict=True):
        lengths = list(zip(one.shape, other.shape, strict=True))
        if any(m != n and (m, n) != _MADE_UP_LENGTHS for m, n in lengths):
            raise TraceError(
                f"the shape of what {name} gives follows from a length known only at run time; "
                "make it an op with gs.define_op and infer="
            )
        types.append((tuple(m if m == n else None for m, n in lengths), one.dtype))
    return layout, tuple(types)


def _tried(call: _Call, operands: Sequence[Tensor], length: int, name: str) -> Tree:
    """The result on the present values; or, as in a loop or a rule, on made-up ones."""
    failure = None
    for values in _examples(operands, length):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # In a new context nothing is being traced, so it may call compiled functions.
                return contextvars.Context().run(call, *[np.array(x)[()] for x in values])
        except Exception as error:  # a user's function may refuse in any way
            failure = failure or error
    raise TraceError(
        f"{name} was called to learn its result's shape, and raised {failure!r}; if it takes only "
        "some values, make it an op with gs.define_op and infer="
    ) from failure


def _present(x: Tensor) -> Any:
    if not is_static(x._type.shape):
        return None
    if x._node.is_constant:
        return evaluate([x._node])[0]
    return (COMPILATION.get() or Compilation()).present_value(x._node)


def _examples(operands: Sequence[Tensor], length: int) -> Iterator[list[Any]]:
    present = list(map(_present, operands))
    if all(value is not None for value in present):
        yield present
    random = np.random.default_rng(0)
    for low, high in ((0.1, 0.9), (1.2, 3.0)):
        draw = functools.partial(random.uniform, low, high)
        pairs = zip(operands, present, strict=True)
        yield [_made_up(x, length, draw) if value is None else value for x, value in pairs]


def _made_up(like: Tensor, length: int, draw: Function) -> np.ndarray:
    """Increasing positive numbers; if they are square matrices, positive definite ones."""
    shape = tuple(n if is_static((n,)) else length for n in like._type.shape)
    values = np.sort(draw(shape), axis=None).reshape(shape)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        values = values @ values.swapaxes(-1, -2) + np.eye(shape[-1])
    return values.astype(like.dtype)


class _Backward:
    """The user's rule, which gets the call's arguments, as that of an op on the call's operands."""

    def __init__(self, function: Function, call: _Call, layout: Structure) -> None:
        self.function, self.call, self.layout = function, call, layout
        self.__name__ = function.__name__

    def __call__(self, g: Any, out: Any, *operands: Tensor) -> list[Any]:
        if self.layout != LEAF:
            g, out = self.layout.build(g), self.layout.build(out)
        args = self.call.arguments(operands)
        current_recording().fixed_origin(self.function)
        given = call_traced(self.function, (g, out, *args), {})
        entries = [given] if isinstance(given, Tensor) else given
        if isinstance(entries, tuple | list) and len(entries) == len(args):
            entries = list(map(_nested_as, args, entries))
        found = cotangent_leaves(entries, args)
        pairs = zip(self.call.positions, operands, strict=True)
        return [None if found[i] is None else _summed_to(as_tensor(found[i]), x) for i, x in pairs]


class _CallRule(UserVjpRule):
    def _traced(self, *args: Any) -> Any:
        return self._function(*args)

    def _declaration(self) -> tuple[type, Function, int | None]:
        return _CallRule, self._function, self._order


def _nested_as(argument: Any, cotangent: Tree) -> Tree:
    """An array may be the cotangent of a list of numbers, which the function took for an array."""
    if type(argument) in (list, tuple) and isinstance(cotangent, Tensor):
        return type(argument)(_nested_as(x, cotangent[i]) for i, x in enumerate(argument))
    return cotangent


def _summed_to(cotangent: Tensor, operand: Tensor) -> Tensor:
    """Summed over the axes along which the function broadcast the operand."""
    extra = cotangent.ndim - operand.ndim
    if extra < 0:
        return cotangent
    pairs = enumerate(zip(operand._type.shape, cotangent._type.shape[extra:], strict=True))
    stretched = tuple(i for i, (own, given) in pairs if own == 1 and given != 1)
    total = np.sum(cotangent, tuple(range(extra))) if extra else cotangent
    return np.sum(total, stretched, keepdims=True) if stretched else total


def require_target(target: object) -> None:
    """Refuse what has calls that a rule could not take over, as `x * y` calls `np.multiply`."""
    is_ours = package_of(target) == "gradsmith" and not hasattr(target, "__wrapped__")
    is_numpys = str(registry.name_of(target)).startswith(("numpy.", "operator."))
    if is_ours or is_numpys or isinstance(target, type | Compiled) or not callable(target):
        raise TypeError(
            f"vjp_rule takes an op made by gs.define_op or a function that is no op yet, not "
            f"{target!r}; to change a gradient that exists, use gs.custom_vjp"
        )


def declare_for(target: Function, function: Function, order: int | None) -> VjpRule:
    rule = FunctionRule(function, target, order)
    rule.install()
    return rule
