"""Users' own ops, rules and VJPs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.api.order_limits import limited
from gradsmith.capture import call_traced
from gradsmith.capture.outside.kept_values import refusing_writes
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.runtime.values import setting
from gradsmith.capture.tracing import Function, Trace, is_float, is_tracing, is_written, like
from gradsmith.compiler.cache import forget_all
from gradsmith.compiler.closed_over import CLOSED_OVER
from gradsmith.compiler.naming import positional_names
from gradsmith.rewrite.rule import BUILT_IN_RULES, Rule, VjpRule
from gradsmith.rewrite.user_identity import UserIdentity
from gradsmith.solvers import load_solvers
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.leaves import filled_node, known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS, Op
from gradsmith.symbolic.ir.types import DTypeLike, TensorType, TupleType, Type, carries_gradient
from gradsmith.symbolic.ops import control
from gradsmith.symbolic.ops.elementwise import Elementwise, to_float
from gradsmith.symbolic.ops.shape import cast_to, conform
from gradsmith.symbolic.tracer.path_joins import is_numeric, outer_inputs
from gradsmith.symbolic.tracer.registry import OP_OF_UFUNC
from gradsmith.symbolic.tracer.scope import Scope, current_scope
from gradsmith.symbolic.tracer.tensor import (
    Operand,
    Tensor,
    apply,
    as_shape,
    as_tensor,
    contains_tensor,
)
from gradsmith.symbolic.trees import Tree, flatten_tree, leaves_like


class _Pickled:
    """Pickles with the user's functions that it holds."""

    def __reduce__(self) -> tuple[object, ...]:
        from gradsmith.pickling import reduce_to_payload

        return reduce_to_payload(self)


class UserOp(_Pickled, Op):
    """An op made by `define_op`. On plain arrays it just calls its function."""

    definition: tuple[str, Function, bool, bool | None, Function | None]  # as `restore_op` takes it

    def __call__(self, *operands: Any, **keywords: Any) -> Any:
        if keywords:
            raise TypeError(f"the op {self.name} takes arrays by position; bind the rest in fn")
        # While tracing even constant operands wait for run time, since `fn` may read other state.
        waits = is_tracing() and operands and all(map(is_numeric, operands))
        if not (waits or contains_tensor(operands)):
            return self.definition[1](*operands)
        return super().__call__(*operands)

    def _reduce_in_payload(self) -> tuple[object, ...]:
        rule = self.vjp_rule
        vjp = rule._declaration() if isinstance(rule, UserVjpRule) else None
        return restore_op, self.definition, vjp, None, None, restore_vjp_rule


def restore_op(
    name: str, fn: Function, differentiable: bool, elementwise: bool | None, infer: Function | None
) -> UserOp:
    return define_op(name, fn, differentiable=differentiable, elementwise=elementwise, infer=infer)


def restore_vjp_rule(op: UserOp, state: Function | tuple[type, Function, int | None]) -> None:
    kind, function, order = state if isinstance(state, tuple) else (UserVjpRule, state, None)
    op.vjp_rule = kind(function, op, order)


class _UserElementwise(UserOp, Elementwise):
    pass


def define_op(
    name: str,
    fn: Function,
    *,
    differentiable: bool = True,
    elementwise: bool | None = None,
    infer: Function | None = None,
) -> UserOp:
    """An op that calls `fn` at run time. `vjp_rule` gives it a gradient.

    Parameters
    ----------
    name : str
    fn : callable
        Any function of arrays that does not change them.
    differentiable : bool
        False makes its result a constant to derivatives.
    elementwise : bool, optional
        Whether it works element by element. By default, only a ufunc does.
    infer : callable, optional
        From the operands, the result's `(shape, dtype)`, or a list of those. An op that is not
        elementwise needs it.

    Examples
    --------
    >>> cube = gs.define_op("cube", lambda x: x**3, elementwise=True)
    >>> gs.jit(cube)(2.0)
    np.float64(8.0)
    """
    if not isinstance(name, str) or not name or not callable(fn):
        raise TypeError("define_op takes a name and then a function")
    if name in BUILT_IN_OPS:
        raise ValueError(f"{name!r} is a built-in op; choose another name")
    is_ufunc = isinstance(fn, np.ufunc) and fn.signature is None and fn.nout == 1
    options: dict[str, Any] = {"differentiable": bool(differentiable), "built_in": False}
    op: UserOp
    if elementwise or (elementwise is None and is_ufunc):
        resolve = functools.partial(_inferred_dtypes, name, infer) if infer else None
        op = _UserElementwise(
            name, fn, resolve=resolve or (None if is_ufunc else to_float), **options
        )
    elif infer is None:
        raise TypeError(
            f"the op {name} needs infer=, a function from its operands to (shape, dtype); or pass "
            "elementwise=True if it works element by element"
        )
    else:
        op = UserOp(name, functools.partial(_inferred_type, name, infer), fn, **options)
    op.definition = (name, fn, bool(differentiable), elementwise, infer)
    return op


def _inferred_type(name: str, infer: Function, *operands: TensorType) -> Type:
    def one(pair: object) -> TensorType:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"infer for {name} must return (shape, dtype), or a list of them")
        return TensorType(as_shape(pair[0]), np.dtype(pair[1]))

    with Scope(isolated=True):
        found = infer(*[Tensor(new_variable("operand", kind)) for kind in operands])
        several = isinstance(found, tuple | list) and found and isinstance(found[-1], tuple | list)
        return TupleType(tuple(map(one, found))) if several else one(found)


def _inferred_dtypes(name: str, infer: Function, *dtypes: DTypeLike) -> tuple[np.dtype, ...]:
    operands = [TensorType((), np.dtype(dtype)) for dtype in dtypes]
    result = _inferred_type(name, infer, *operands)
    if not isinstance(result, TensorType):
        raise TypeError(f"the op {name} has several results, so pass elementwise=False")
    return (*[x.dtype for x in operands], result.dtype)


@functools.cache
def _op_of_ufunc(ufunc: np.ufunc) -> UserOp | None:
    """An op without a gradient, for a ufunc that is not supported."""
    is_elementwise = ufunc.signature is None and ufunc.nout == 1
    return define_op(free_name(ufunc), ufunc) if is_elementwise else None


def free_name(function: Function) -> str:
    """The function's name, changed if a built-in op has it."""
    name = str(getattr(function, "__name__", "function")).strip("<>")
    return f"{name}_custom" if name in BUILT_IN_OPS else name


class UserVjpRule(_Pickled, VjpRule):
    """`order` is the highest order of derivative that may come from it, if there is one."""

    def __init__(self, function: Function, op: Op, order: int | None = None) -> None:
        super().__init__(function, op)
        self._order = order or None  # stored pickles pass ()

    def _run(self, g: Any, out: Any, *operands: Tensor) -> Any:  # type: ignore[override]
        scope = current_scope()
        assert scope is not None
        scope.may_raise = False
        with setting(OP_OF_UFUNC, _op_of_ufunc):
            found = self._traced(g, out, *operands)
        if self._order is None:
            return found
        return [
            None if x is None else limited(x, operands, self._op.name, self._order)
            for x in (found if isinstance(found, tuple | list) else [found])
        ]

    def _traced(self, *args: Any) -> Any:
        """Trace it as any user's function, so that a change to what it reads compiles again."""
        current_recording().fixed_origin(self._function)
        return call_traced(self._function, args, {})

    def _as_written(self) -> VjpRule:
        return UserVjpRule(self._function, self._op)

    def _declaration(self) -> tuple[type, Function, int | None]:
        """What gives a restored op this rule."""
        return UserVjpRule, self._function, self._order

    def _reduce_in_payload(self) -> tuple[object, ...]:
        return UserVjpRule, (self._function, self._op, self._order)


class UserRule(_Pickled, UserIdentity):
    def _reduce_in_payload(self) -> tuple[object, ...]:
        return UserRule, (self._function, self.kind, self._when, self._constant_names)


def vjp_rule(op: Function, *, order: int | None = None) -> Callable[[Function], Rule]:
    """A decorator that declares `function(g, out, *operands)` as the VJP of an op or a function.

    Parameters
    ----------
    op : op made by `define_op`, or callable
        The rule returns its operand's cotangent, or a tuple if it has several operands. Traced
        calls of a function, such as a SciPy ufunc or your own, use the rule from then on.
    order : int, optional
        The highest order of derivative for which the rule holds. A higher one is a
        MissingGradientError.

    Examples
    --------
    >>> cube = gs.define_op("cube", lambda x: x**3, elementwise=True)
    >>> _ = gs.vjp_rule(cube)(lambda g, out, x: g * 3 * x**2)
    >>> gs.grad(cube)(2.0)
    np.float64(12.0)
    """
    from gradsmith.api.function_rules import declare_for, require_target

    if order is not None and (type(order) is not int or order < 1):
        raise ValueError(f"order must be a positive int or None, not {order!r}")
    if not isinstance(op, UserOp):
        require_target(op)
        return lambda function: declare_for(op, function, order)
    if not op.differentiable:
        raise ValueError(f"the op {op.name} was defined with differentiable=False")

    def declare(function: Function) -> Rule:
        replaces = op.vjp_rule is not None
        op.vjp_rule = declared = UserVjpRule(function, op, order)
        if replaces:
            forget_all()
        return declared

    return declare


def rule(
    function: Function | None = None,
    *,
    stability: bool = False,
    when: Function | None = None,
    constants: str | Sequence[str] = (),
) -> Any:
    """Declare an identity, which applies where a transformation's `rules=` names it.

    Parameters
    ----------
    function : callable
        From pattern variables, returns the left and the right side, or None where it does not
        hold. Without it, the result is a decorator.
    stability : bool
        The right side replaces the left before differentiation, whatever it costs.
    when : callable, optional
        From the same arguments, whether the rule holds. It may read shapes, dtypes and constants.
    constants : str or sequence of str
        The parameters that match only a constant, which they get as a Python number.

    Examples
    --------
    >>> undo = gs.rule(lambda x: (np.arcsinh(np.sinh(x)), x))
    >>> gs.jit(lambda x: np.arcsinh(np.sinh(x)), rules=[undo]).lower(1.0).graph.op_counts()
    {}
    """
    if function is None:
        return functools.partial(rule, stability=stability, when=when, constants=constants)
    if not callable(function) or not (when is None or callable(when)):
        raise TypeError("rule takes a function, and as when= another of the same arguments")
    names = [constants] if isinstance(constants, str) else constants
    return UserRule(function, "stability" if stability else "algebra", when, names)


def rules() -> list[Rule]:
    """The built-in rules, each with a `name` and a `kind`.

    Examples
    --------
    >>> sorted({rule.kind for rule in gs.rules()})
    ['algebra', 'decomposition', 'stability', 'vjp']
    """
    import gradsmith.rewrite.rules  # noqa: F401

    load_solvers()
    return list(BUILT_IN_RULES.values())


def custom_vjp(f: Function, backward: Function) -> Function:
    """`f`, with `backward` as its VJP.

    Parameters
    ----------
    f : callable
        May not close over a value that is being differentiated.
    backward : callable
        From `(g, out, *args)`, a tuple with each argument's cotangent, or None for no gradient.

    Examples
    --------
    >>> clipped = gs.custom_vjp(lambda x: x, lambda g, out, x: (np.clip(g, -1, 1),))
    >>> gs.grad(lambda x: 5 * clipped(x))(2.0)
    np.float64(1.0)
    """
    if not callable(f) or not callable(backward):
        raise TypeError("custom_vjp takes a function and then its backward function")

    @functools.wraps(f, updated=())
    def run(*args: Tree, **kwargs: Tree) -> Tree:
        if not is_tracing(args, kwargs):
            return f(*args, **kwargs)
        return _trace_custom(f, backward, _by_position(f, backward, args, kwargs))

    return run


def _by_position(
    f: Function, backward: Function, args: Sequence[Tree], kwargs: dict[str, Tree]
) -> Sequence[Tree]:
    """A call's arguments by position, with those of f's defaults that `backward` names too."""
    wanted = len(positional_names(backward)) - 2
    if not kwargs and (len(args) >= wanted or not positional_names(f)):
        return args
    bound = inspect.signature(f).bind(*args, **kwargs)
    names = positional_names(f)
    if not set(kwargs) <= set(names):
        raise TypeError("a function with a custom VJP cannot take keyword-only arguments")
    count = max(len(args), wanted, *[names.index(name) + 1 for name in kwargs])
    bound.apply_defaults()
    return bound.args[:count]


def _trace_custom(f: Function, backward: Function, args: Sequence[Tree]) -> Tree:
    leaves, structure = flatten_tree(tuple(args))
    floats = [i for i, leaf in enumerate(leaves) if is_float(leaf)]

    def arguments(stand_ins: Sequence[Tensor]) -> tuple[Tree, ...]:
        given = dict(zip(floats, stand_ins, strict=True))
        return structure.build(given.get(i, leaf) for i, leaf in enumerate(leaves))

    def forward(stand_ins: list[Tensor]) -> Tree:
        with refusing_writes("a function with a custom VJP", "do that in its caller"):
            result = call_traced(f, arguments(stand_ins), {})
        if any(map(is_written, stand_ins)):
            raise TraceError("a function with a custom VJP cannot write into its arguments")
        return result

    def as_result(nodes: Sequence[Node]) -> Tree:
        tensors = dict(zip(trace.outputs, map(Tensor, nodes), strict=False))
        return trace.structure.build(tensors.get(i, leaf) for i, leaf in enumerate(trace.leaves))

    trace = Trace(forward, [leaves[i] for i in floats])
    writes = trace.scope.writes  # only the run-time checks may be among them
    results = [*trace.outputs.values(), *writes.values()]
    outs, seeds = ([new_variable(name, x.type) for x in results] for name in ("out", "g"))
    with Scope() as scope, refusing_writes("a backward function", "compute only its result"):
        scope.checks_sizes = False  # a backward function has no place for a check
        stand_ins = [
            like(as_tensor(leaves[i]), x) for i, x in zip(floats, trace.variables, strict=True)
        ]
        given = (as_result(seeds), as_result(outs), *arguments(stand_ins))
        found = cotangent_leaves(call_traced(backward, given, {}), args)
        cotangents = [_fitted(found[i], x) for i, x in zip(floats, trace.variables, strict=True)]
    if scope.writes or set(writes) - {scope.effects}:
        raise TraceError(
            "a custom VJP cannot write into outer arrays or draw from an outer generator, and its "
            "backward function cannot assert or raise; pass the values in and return them instead"
        )
    own = [*trace.variables, *outs, *seeds]
    outer = outer_inputs([trace.scope, scope], [*results, *cotangents], own)
    inputs = [*trace.variables, *outer]
    guarded = [CLOSED_OVER.node(x) if carries_gradient(x.type) else x for x in outer]
    attrs = {
        "body": Body.of(inputs, results),
        "backward": Body.of(
            [*inputs, *outs, *seeds],
            [*cotangents, *[filled_node(0, *x.tensor_type) for x in outer]],
        ),
        "types": tuple(x.type for x in results),
    }
    operands = list(map(Tensor, (*trace.operands, *guarded)))
    nodes = [x._node for x in apply(control.custom_vjp, operands, attrs)]
    for storage, node in zip(writes, nodes[len(trace.outputs) :], strict=True):
        storage.rebind(node)
    return trace.build(nodes[: len(trace.outputs)], every=True)


def cotangent_leaves(found: Tree, args: Sequence[Tree]) -> list[Any]:
    """What a backward function returned, with one item for each leaf of the arguments."""
    if not isinstance(found, tuple | list) and len(args) == 1:
        found = (found,)
    if not isinstance(found, tuple | list) or len(found) != len(args):
        raise TraceError(
            f"backward must return a tuple of {len(args)}: one entry an argument, None for no "
            "gradient"
        )
    result: list[Any] = []
    for entry, argument in zip(found, args, strict=True):
        leaves, structure = flatten_tree(argument)
        matched = [None] * len(leaves) if entry is None else leaves_like(structure, entry)
        if matched is None:
            raise TraceError("each entry that backward returns must be nested as its argument is")
        result += matched
    return result


def _fitted(value: Operand | None, argument: Node) -> Node:
    if value is None:
        return known_zeros.node(type=argument.type)
    try:
        return conform(cast_to(value, argument.type.dtype), argument.type.shape)._node
    except ShapeError:
        raise ShapeError(
            f"backward gave shape {as_tensor(value)._type.shape} for an argument of shape "
            f"{argument.type.shape}; sum it over the axes that were broadcast"
        ) from None
