"""`cg`, `gmres` and their kin. SciPy's own routine iterates, on compiled products.

The derivative is that of the exact solution: one more solve, with the transposed operator.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.autodiff.sweep import Pullback
from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, Pair, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.solvers.body_derivatives import applied
from gradsmith.solvers.callbacks import (
    Arguments,
    Callback,
    call_solver,
    keep_checks,
    overloads_solver,
)
from gradsmith.solvers.doubts import doubted, located
from gradsmith.solvers.sparse.operators import Operator
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ir.graph import Body, substitute
from gradsmith.symbolic.ir.leaves import filled_node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, Array, Function, TensorType, TupleType
from gradsmith.symbolic.numpy_api.arguments import refuse_unless
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.callbacks import Path
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, conform, filled, stop_gradient
from gradsmith.symbolic.scipy_api.numpy_matrix import dense_operand
from gradsmith.symbolic.scipy_api.scipy_sparse import require_same_sizes
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_shape, snapshot

_METHODS = ("cg", "cgs", "bicg", "bicgstab", "gmres", "lgmres", "gcrotmk", "minres", "qmr", "tfqmr")
_LOOSEST = 1e-5  # of the relative tolerances for a derivative: SciPy's default


def krylov_iteration(
    vectors: Sequence[Array], maps: dict, method: str, options: dict, is_adjoint: bool
) -> tuple[Array, int]:
    """An adjoint solve converges or is NaN."""
    import scipy.sparse.linalg

    b, start, log_tolerances, most = vectors
    rtol, atol = np.exp(log_tolerances)

    def operator(name: str) -> Any:
        def rmatvec(x: Array) -> Array:
            return maps[f"{name}_transposed"](x.ravel().conj()).conj()

        return scipy.sparse.linalg.LinearOperator(
            (len(b),) * 2, lambda x: maps[name](x.ravel().astype(b.dtype)), rmatvec, dtype=b.dtype
        )

    def run(name: str, side: Array, **keywords: object) -> tuple[Array, int]:
        if "preconditioner" in maps:
            keywords["M"] = operator("preconditioner")
        solver = getattr(scipy.sparse.linalg, name)
        return solver(operator("matrix"), side, rtol=rtol, **keywords)

    if not is_adjoint:
        options = options | ({} if method == "minres" else {"atol": atol})
        options |= {"maxiter": int(most)} if most >= 0 else {}
        return run(method, b, x0=start if start.any() else None, **options)
    size = np.linalg.norm(b)  # SciPy's tests for a breakdown are absolute
    if not 0 < size < np.inf:
        return b * size, 0
    x, info = run(method, b / size, maxiter=max(int(most), 10 * len(b)), **options)
    if info or not np.isfinite(x).all():
        x, info = run("lgmres", b / size)
    return x * (np.nan if info else size), info


def _by_gmres(*operands: Array, matrix: Function, closed: int, **_: object) -> tuple[Array, int]:
    maps = {"matrix": lambda x: matrix(*operands[:closed], x)[0]}
    return krylov_iteration(operands[closed:], maps, "gmres", {}, False)


# Takes (*closed, b, x0, logs of rtol and atol, maxiter or -1) and gives (x, info). The bodies
# `matrix` and, if there is one, `preconditioner` take (*closed, x), and are linear in x. Any
# output after the first is a chain of checks.
krylov_solve = Op(
    "krylov_solve",
    lambda *operands, closed, **_: TupleType((operands[closed], INT)),
    reference=_by_gmres,
)


def _transposed(body: Body) -> Body:
    *closed, x = body.parameters
    pullback = Pullback(body, [*[False] * len(closed), True], {0: False})
    found = substitute(pullback.cotangents([len(closed)]), {x: filled_node(0, *x.tensor_type)})
    return Body.of([*closed, pullback.seeds[0]], found)


def _solved(
    method: str, maps: dict[str, Callback], vectors: Sequence[Tensor], options: Arguments
) -> Pair:
    closed = list(dict.fromkeys(x for callback in maps.values() for x in callback.closed))
    bodies = {
        name: Body.of([*closed, *f.arguments], [*f.results, *f.checks]) for name, f in maps.items()
    }
    (warning,) = located(f"{method} did not converge, so the derivative of its result is NaN")
    operands = *map(Tensor, closed), *vectors
    attrs = {"closed": len(closed), "method": method, "options": tuple(sorted(options.items()))}
    attrs |= {"is_adjoint": False, "warning": warning, **bodies}
    if any(f.checks for f in maps.values()):
        _iterated(*operands, **attrs)  # only so that a `try` around it attempts the solve
    x, info = krylov_solve(*operands, **attrs)
    keep_checks(maps.values(), info)
    return x, info


def _limits(rtol: Operand, atol: Operand, maxiter: Operand) -> Pair:
    tolerances = np.maximum(cast_to([rtol, atol], float), np.finfo(float).tiny)
    return np.log(stop_gradient(tolerances)), cast_to(maxiter, np.int64)


def _example(p: Tensor, b: Tensor) -> Pair:
    def matrix(x: Tensor) -> Tensor:
        return 3 * x + p / (1 + abs(p)) * x[::-1]

    functions = {"matrix": matrix, "preconditioner": lambda x: x / 3}
    maps = {name: Callback.traced(function, b._type) for name, function in functions.items()}
    return _solved("gmres", maps, [b, filled(0, b._type), *_limits(1e-13, 0, -1)], {})


_EXAMPLES = [Example(_example, (3,), (3,), dtype=dtype) for dtype in (float, complex)]


@tried_on_each(_EXAMPLES)
@vjp_rule(krylov_solve)
def krylov_solve_vjp(
    g: Pair, out: Pair, *operands: Tensor, request: Request, **attrs: Any
) -> Cotangents:
    (*closed, b, _, log_tolerances, most), (x, info), matrix = operands, out, attrs["matrix"]
    limits = log_tolerances, most
    if not attrs["is_adjoint"]:  # an absolute tolerance says nothing of the cotangent's scale
        (rtol, atol), size = np.exp(log_tolerances), np.linalg.norm(stop_gradient(b))
        relative = np.maximum(rtol, atol / ew.where(size > 0, size, 1))
        limits = _limits(np.clip(relative, 10 * float(np.finfo(b.dtype).eps), _LOOSEST), 0, most)
    turned = {"matrix": _transposed(matrix)}
    if "preconditioner" in attrs:
        with contextlib.suppress(MissingGradientError):  # as it is, it only converges more slowly
            turned["preconditioner"] = _transposed(attrs["preconditioner"])
    vectors = g[0], filled(0, b._type), *limits
    back, _ = krylov_solve(*closed, *vectors, **attrs | turned | {"is_adjoint": True})
    if not attrs["is_adjoint"]:
        failed = broadcast_to(cast_to(info != 0, int), b._type.shape)
        back = doubted(back, failed, messages=(attrs["warning"],))
        back = back * ew.where(info == 0, np.ones((), b.dtype), np.nan)

    pullback = Pullback(matrix, [*request.wanted[: len(closed)], False], {0: request.masked[0]})
    reached = sorted(pullback.reached)
    body = Body.of([*matrix.parameters, pullback.seeds[0]], pullback.cotangents(reached))
    cotangents = applied(body, [*closed, x, -back], [closed[i]._type for i in reached])
    found = dict(zip(reached, cotangents, strict=True))
    return [*map(found.get, range(len(closed))), back, None, None, None]


@tried_on_each(_EXAMPLES)
@decomposition(krylov_solve, keeps_derivatives=False)
def krylov_solve_by_scipy(*operands: Tensor, **attrs: Any) -> Pair:
    return _iterated(*operands, **attrs)


def _iterated(*operands: Tensor, **attrs: Any) -> Pair:
    closed, vectors = operands[: attrs["closed"]], operands[attrs["closed"] :]
    bodies = {name: body for name, body in attrs.items() if isinstance(body, Body)}
    if attrs["method"] in ("bicg", "qmr"):
        bodies |= {f"{name}_transposed": _transposed(body) for name, body in bodies.items()}
    *parameters, x = attrs["matrix"].parameters
    maps = {
        name: Callback([x], body.outputs[:1], parameters, body.outputs[1:])
        for name, body in bodies.items()
    }
    arguments = vectors, maps, attrs["method"], dict(attrs["options"]), attrs["is_adjoint"]
    standing_for = dict(zip(parameters, closed, strict=True))
    fields: dict[Path, TensorType] = {(0,): vectors[0]._type, (1,): INT}
    x, info = call_solver(krylov_iteration, arguments, {}, fields, standing_for).values()
    return x, info


def _vector(value: Any, operator: Operator, dtype: np.dtype) -> Tensor:
    x = cast_to(dense_operand(value), dtype)
    return conform(x[:, 0] if x._type.shape[1:] == (1,) else x, as_shape(operator.shape[:1]))


@overloads_solver(*[f"scipy.sparse.linalg.{method}" for method in _METHODS])
def iterative_solver(name: str, given: Arguments) -> Pair:
    method = name.rpartition(".")[2]
    given = {key: value for key, value in given.items() if value is not None}
    for key in ("callback", "M1", "M2", "outer_v", "CU"):
        refuse_unless(key not in given, f"{method} with {key}=")
    given.pop("callback_type", None)
    operators = {"matrix": Operator.of(given.pop("A"))}
    matrix, b = operators["matrix"], dense_operand(given.pop("b"))
    require_same_sizes(as_shape(matrix.shape[:1]), as_shape(matrix.shape[1:]))
    if "M" in given:
        operators["preconditioner"] = Operator.of(given.pop("M"))
    dtype = np.result_type(*[x.dtype if x.dtype.kind in "fc" else float for x in (matrix, b)])
    b, shift = _vector(b, matrix, dtype), given.pop("shift", None)

    def traced(key: str) -> Callback:
        def product(x: Tensor) -> Tensor:
            y = cast_to(operators[key].matvec(x), dtype)
            return y if shift is None or key != "matrix" else y - cast_to(shift, dtype) * x

        return Callback.traced(product, b._type)

    start = given.pop("x0", filled(0, b._type))
    if isinstance(start, str):  # "Mb"
        start = operators["preconditioner"].matvec(b) if "preconditioner" in operators else b
    limits = [given.pop(*pair) for pair in (("rtol", 1e-5), ("atol", 0.0), ("maxiter", -1))]
    vectors = [b, stop_gradient(_vector(start, matrix, dtype)), *_limits(*limits)]
    options = {key: x if isinstance(x, str) else np.asarray(x).item() for key, x in given.items()}
    x, info = _solved(method, {key: traced(key) for key in operators}, vectors, options)
    return x, snapshot(info, Form.PYTHON)
