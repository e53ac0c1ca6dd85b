"""The modelled time of an op: the work that its generated code does, at fixed prices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradsmith.backends.numpy.builder import guess_size
from gradsmith.backends.numpy.emit_elementwise import SHORT_AXIS, SMALL
from gradsmith.backends.numpy.emit_products import LONGEST_SHORT_ROW
from gradsmith.backends.numpy.emit_scalars import ARITHMETIC, COMPARISONS
from gradsmith.backends.numpy.prices import NANOSECONDS
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.reductions import Reduction

Work = dict[str, float]  # amounts, by their names in the price list

_FREE = {"variable", "parameter", "constant", "known_zeros", "get", "pack", "stop_gradient"}
_VIEWS = {"transpose", "reshape", "diagonal", "require_shape", "unless_singular"}
_STATEMENTS = {"size_value", "cond", "scan", "while_loop", "region", "check"}
_OPERATORS = {*ARITHMETIC, *COMPARISONS, "accumulate", "negative", "square", "absolute", "cast"}
_OPERATORS |= {"maximum", "minimum", "where", "masked_multiply", "masked_divide"}

# Elementwise ops by the one whose arithmetic is about as slow. Those under None wait on memory.
_KIN = {
    None: "add subtract multiply accumulate negative square absolute conjugate real imag cast "
    "floor ceil trunc rint masked_multiply deg2rad rad2deg",
    "divide": "divide masked_divide",
    "maximum": "maximum minimum fmax fmin",
    "sign": "sign copysign",
    "reciprocal": "reciprocal",
    "where": "where round complex",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "log1p": "log1p expm1 logit",
    "sin": "sin cos",
    "tanh": "tanh",
    "power": "power",
    "cosh": "cosh sinh tan exp2 log2 log10 arcsin arccos arctan hypot heaviside remainder fmod "
    "floor_divide ldexp fraction binary_exponent",
    "logaddexp": "logaddexp logaddexp2 arctan2 cbrt arcsinh arccosh arctanh sinc erf erfc ndtr",
}
_FAMILY = {name: family for family, names in _KIN.items() for name in names.split()}
# Multiplications, in units of n³ for an n-by-n matrix, weighted by how well LAPACK does them.
_CUBIC = {"factorise": 1, "lu": 1.5, "cholesky": 1, "factored_inverse": 3, "stack_solve": 1.5}
_CUBIC |= {"stack_inverse": 5, "stack_slogdet": 1.5, "qr": 6, "basis": 6, "eigvalsh": 12}
_CUBIC |= {"eigh": 35, "svdvals": 25, "svd": 70, "pinv": 75, "expm": 20, "cofactor_derivative": 200}
_SUBSTITUTIONS = {"factored_solve", "solve_triangular"}
_SORTS = {"argsort", "argpartition", "partition_order", "searchsorted", "order_statistic"}
_TRANSFORMS = {"fft", "ifft", "rfft", "irfft"}


def cost(node: Node) -> float:
    """See `Backend.cost`."""
    return sum([NANOSECONDS[name] * amount for name, amount in work(node).items()])


def _bytes(kinds: Sequence[TensorType]) -> int:
    return sum([guess_size(kind.shape) * kind.dtype.itemsize for kind in kinds])


def _pass(read: Sequence[TensorType], written: Sequence[TensorType]) -> Work:
    return {"call": 1, "byte read": _bytes(read), "byte written": _bytes(written)}


def _plus(first: Work, second: Work) -> Work:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


def work(node: Node) -> Work:
    """What the code for one op does, from its attributes and types alone."""
    op, kind = node.op, node.type
    name = op.name if op.built_in else ""
    if name in _FREE:
        return {}
    if name in _STATEMENTS:
        return {"scalar operator": 1}
    if name == "transpose" and node.attrs.axes[-1:] != (kind.ndim - 1,):
        # Often a product takes it as it is; otherwise its reader takes long strides.
        return {"view": 0.5, "strided element": guess_size(kind.shape) / 8}
    if name in _VIEWS:
        return {"view": 0.5}  # many need no code
    operands = [x.type for x in node.operands if isinstance(x.type, TensorType)]
    if name == "broadcast":
        # Free in itself, but its reader's inner loop starts anew for each row.
        repeats = guess_size(kind.shape) if operands[0].shape else 0
        return {"view": 0.5 if repeats else 0.05, "broadcast element": repeats}
    if isinstance(op, Elementwise) or name == "cast":
        return _elementwise(name, operands, kind)
    if isinstance(op, Reduction):
        return _reduction(name, operands[0], kind, node.attrs.axes)
    if name == "contract":
        return _contraction(operands[0], operands[1], kind, node.attrs)
    if name in ("index", "assign_out_", "add_at"):
        return _indexing(name, operands, kind)
    results = [x for x in getattr(kind, "items", [kind]) if isinstance(x, TensorType)]
    return _kernel(name, operands, results)


def _elementwise(name: str, operands: Sequence[TensorType], result: TensorType) -> Work:
    dtype = operands[-1].dtype
    is_logic = result.dtype.kind == "b" or (dtype.kind != "f" and name.endswith("shift"))
    family = None if is_logic or name.startswith("bitwise") else _FAMILY.get(name, "special")
    size = guess_size(result.shape)
    found: Work = {}
    if family is not None:
        width = "float32" if dtype.itemsize <= 4 else "float64"
        found[f"{family}, {width}"] = size * (4 if dtype.kind == "c" else 1)
    if result.size == 1:
        is_operator = name in _OPERATORS or name.startswith("logical")
        return found | {"scalar operator" if is_operator else "scalar call": 1 + ("masked" in name)}
    found |= _pass(operands, [result])
    if family is not None:
        found["call"] += 0.1  # so that even on tiny arrays the simpler op wins
    if name == "where":
        found["call"] += 1.5
    if name.startswith("masked"):
        return _plus(found, {"call": 3, "byte read": 2 * _bytes([result])})
    return found


def _reduction(name: str, operand: TensorType, result: TensorType, axes: Sequence[int]) -> Work:
    size = guess_size(operand.shape)
    if operand.size == result.size:
        return {"view": 0.5}
    found = _plus(_pass([operand], [result]), {"reduction call": 1})
    row = guess_size(operand.shape[-1:]) or 1
    if name != "sum" or not result.shape or (operand.ndim - 1 in axes and row > LONGEST_SHORT_ROW):
        found["reduced element"] = size
    if name != "sum" and result.shape:
        found["row"] = size / max(row, SHORT_AXIS // 2)
    return found


def _contraction(x: TensorType, y: TensorType, result: TensorType, attrs: Any) -> Work:
    (left, right, out), masked = attrs.subscripts, any(attrs.masks)
    lengths = dict(zip(left + right, x.shape + y.shape, strict=True))

    def size(*wanted: bool) -> int:
        places = {letter: (letter in left, letter in right, letter in out) for letter in lengths}
        return guess_size([lengths[letter] for letter in lengths if places[letter] == wanted])

    batch, inner = size(True, True, True), size(True, True, False)
    rows, columns = size(True, False, True), size(False, True, True)
    products = batch * inner * rows * columns
    if inner == 1:
        found = _elementwise("masked_multiply" if masked else "multiply", [result] * 2, result)
        repeated = sum(operand.size != result.size and bool(operand.shape) for operand in (x, y))
        if any(part and part[-1] != out[-1] and out[-1] in part for part in (left, right) if out):
            found["strided element"] = products / 8
        return _plus(found, {"view": 0.5 * repeated, "broadcast element": repeated * products})
    found = _pass([x, y], [result])
    if min(rows, columns) > 1:
        # BLAS works on tiles, and pays for the part of one that it leaves empty.
        padded = batch * inner * (rows + 4) * (columns + 4)
        found["matrix product byte"] = padded * x.dtype.itemsize * (1 + (x.dtype.kind == "c"))
    elif rows * columns == 1 and left[-1] != right[-1]:
        found["strided element"] = products
    elif batch > 1:
        found |= {"einsum element": products, "byte read": 0}
    if x.dtype.char not in "fdFD":
        found["einsum element"] = 3 * products
    if batch > 1 or products >= SMALL:
        found |= {"reduction call": 1, "row": min(batch, products / SHORT_AXIS)}
    return _plus(found, {"call": 8, "byte read": _bytes([result])}) if masked else found


def _indexing(name: str, operands: Sequence[TensorType], result: TensorType) -> Work:
    """Updates are taken to run in place."""
    part = result if name == "index" else operands[1]
    indices = operands[1 if name == "index" else 2 :]
    if indices and indices[0].shape:
        each = "scattered element" if name == "add_at" else "gathered element"
        return {"call": 3 if name == "add_at" else 1, each: guess_size(part.shape)}
    if not part.shape:
        return {"scalar operator": {"index": 1, "assign_out_": 1.5, "add_at": 3}[name]}
    if name == "index":
        return {"view": 1}
    found = _pass([part] * (1 + (name == "add_at")), [part]) | {"view": 2}
    return found | {"broadcast element": guess_size(part.shape) * (part.ndim > 1)}


def _kernel(name: str, operands: Sequence[TensorType], results: Sequence[TensorType]) -> Work:
    found = _pass(operands, results)
    size = max([guess_size(kind.shape) for kind in (*operands, *results)], default=1)
    if name in ("concatenate", "arange"):
        return found | {"call": 1 + len(operands) / 3}
    found["kernel call"] = 1
    if name in _CUBIC or name in _SUBSTITUTIONS:
        n = min(guess_size([dim]) for dim in operands[0].shape[-2:])
        cubic = guess_size(operands[0].shape) * n * _CUBIC.get(name, 0)
        if name in _SUBSTITUTIONS or name == "stack_solve":
            cubic += 2 * guess_size(operands[-1].shape) * n
        return found | {"kernel call": 3, "LAPACK product": cubic, "kernel element": size}
    if name in _SORTS or name in _TRANSFORMS:
        return found | {"sorting step": size * math.log2(size + 1) * (1 if name in _SORTS else 0.4)}
    if name == "correlate":
        return found | {"einsum element": size * min(guess_size(x.shape[-1:]) for x in operands)}
    if name in ("embed_diagonal", "factored_slogdet", "argmax", "argmin"):
        return found
    return found | {"kernel element": size}
