"""The modelled time of an op: the work that its generated code does, at fixed prices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradsmith.backends.common.expansion import computed_parts
from gradsmith.backends.numpy.emit_elementwise import SHORT_AXIS, SMALL, has_own_kernel
from gradsmith.backends.numpy.emit_products import LONGEST_SHORT_ROW
from gradsmith.backends.numpy.emit_scalars import ARITHMETIC, COMPARISONS
from gradsmith.backends.numpy.prices import NANOSECONDS
from gradsmith.symbolic.ir.node import Attrs, Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.assumed_sizes import assumed_length, assumed_size
from gradsmith.symbolic.ops.elementwise import masked_divide, masked_multiply, multiply
from gradsmith.symbolic.ops.reductions import Reduction
from gradsmith.symbolic.ops.routines import CallsBack
from gradsmith.symbolic.ops.sequences import correlate

Work = dict[str, float]  # amounts, by their names in the price list

_OPERATORS = {*ARITHMETIC, *COMPARISONS, "accumulate", "negative", "square", "absolute", "cast"}
_OPERATORS |= {"maximum", "minimum", "where", "masked_multiply", "masked_divide"}


def cost(node: Node) -> float:
    """See `Backend.cost`."""
    parts = map(work, computed_parts(node, has_own_kernel))
    return sum([NANOSECONDS[name] * amount for part in parts for name, amount in part.items()])


def _bytes(kinds: Sequence[TensorType]) -> int:
    return sum([assumed_size(kind.shape) * kind.dtype.itemsize for kind in kinds])


def _pass(read: Sequence[TensorType], written: Sequence[TensorType]) -> Work:
    return {"call": 1, "byte read": _bytes(read), "byte written": _bytes(written)}


def _plus(first: Work, second: Work) -> Work:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


def work(node: Node) -> Work:
    """What the code for one op does, from its attributes and types alone."""
    op, kind = node.op, node.type
    name = op.name if op.built_in else ""
    if op.cost == "free":
        return {}
    if op.cost == "statement":
        return {"scalar operator": 1}
    if name == "solver_call" or isinstance(op, CallsBack):
        return {"kernel call": 1000}  # dear enough that a loop stores its results
    if name == "transpose" and node.attrs.axes[-1:] != (kind.ndim - 1,):
        # Often a product takes it as it is; otherwise its reader takes long strides.
        return {"view": 0.5, "strided element": assumed_size(kind.shape) / 8}
    operands = [x.type for x in node.operands if isinstance(x.type, TensorType)]
    if name == "broadcast":
        # Free in itself, but its reader's inner loop starts anew for each row.
        repeats = assumed_size(kind.shape) if operands[0].shape else 0
        return {"view": 0.5 if repeats else 0.05, "broadcast element": repeats}
    if op.is_elementwise:
        return _elementwise(op, operands, node.tensor_type)
    if isinstance(op, Reduction):
        return _reduction(name, operands[0], node.tensor_type, node.attrs.axes)
    if name == "contract":
        return _contraction(operands[0], operands[1], node.tensor_type, node.attrs)
    if name in ("index", "assign_out_", "add_at"):
        return _indexing(name, operands, node.tensor_type)
    if op.cost == "view":
        return {"view": 0.5}  # many need no code
    results = [x for x in getattr(kind, "items", [kind]) if isinstance(x, TensorType)]
    return _kernel(op, operands, results)


def _elementwise(op: Op, operands: Sequence[TensorType], result: TensorType) -> Work:
    name, dtype = op.name if op.built_in else "", operands[-1].dtype
    family = None if result.dtype.kind == "b" or op.cost == "memory" else op.cost
    is_masked = op in (masked_multiply, masked_divide)
    size = assumed_size(result.shape)
    found: Work = {}
    if family is not None:
        width = "float32" if dtype.itemsize <= 4 else "float64"
        found[f"{family}, {width}"] = size * (4 if dtype.kind == "c" else 1)
    if result.size == 1:
        is_operator = name in _OPERATORS or name.startswith("logical")
        return found | {"scalar operator" if is_operator else "scalar call": 2 if is_masked else 1}
    found |= _pass(operands, [result])
    if family is not None:
        found["call"] += 0.1  # so that even on tiny arrays the simpler op wins
    if name == "where":
        found["call"] += 1.5
    if is_masked:
        return _plus(found, {"call": 3, "byte read": 2 * _bytes([result])})
    return found


def _reduction(name: str, operand: TensorType, result: TensorType, axes: Sequence[int]) -> Work:
    size = assumed_size(operand.shape)
    if operand.size == result.size:
        return {"view": 0.5}
    found = _plus(_pass([operand], [result]), {"reduction call": 1})
    row = assumed_size(operand.shape[-1:]) or 1
    if name != "sum" or not result.shape or (operand.ndim - 1 in axes and row > LONGEST_SHORT_ROW):
        found["reduced element"] = size
    if name != "sum" and result.shape:
        found["row"] = size / max(row, SHORT_AXIS // 2)
    return found


def _contraction(x: TensorType, y: TensorType, result: TensorType, attrs: Attrs) -> Work:
    (left, right, out), masked = attrs.subscripts, any(attrs.masks)
    lengths = dict(zip(left + right, x.shape + y.shape, strict=True))

    def size(*wanted: bool) -> int:
        places = {letter: (letter in left, letter in right, letter in out) for letter in lengths}
        return assumed_size([lengths[letter] for letter in lengths if places[letter] == wanted])

    batch, inner = size(True, True, True), size(True, True, False)
    rows, columns = size(True, False, True), size(False, True, True)
    products = batch * inner * rows * columns
    if inner == 1:
        found = _elementwise(masked_multiply if masked else multiply, [result] * 2, result)
        repeated = sum(operand.size != result.size and bool(operand.shape) for operand in (x, y))
        if any(part and part[-1] != out[-1] and out[-1] in part for part in (left, right) if out):
            found["strided element"] = products / 8
        return _plus(found, {"view": 0.5 * repeated, "broadcast element": repeated * products})
    found = _pass([x, y], [result])
    if min(rows, columns) > 1:
        # BLAS works on tiles, and pays for the part of one that it leaves empty.
        padded = batch * inner * (rows + 4) * (columns + 4)
        found["matrix product byte"] = padded * x.dtype.itemsize * (2 if x.dtype.kind == "c" else 1)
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
        return {"call": 3 if name == "add_at" else 1, each: assumed_size(part.shape)}
    if not part.shape:
        return {"scalar operator": {"index": 1, "assign_out_": 1.5, "add_at": 3}[name]}
    if name == "index":
        return {"view": 1}
    found = _pass([part, part] if name == "add_at" else [part], [part]) | {"view": 2}
    return found | {"broadcast element": assumed_size(part.shape) if part.ndim > 1 else 0}


def _kernel(op: Op, operands: Sequence[TensorType], results: Sequence[TensorType]) -> Work:
    found = _pass(operands, results)
    size = max([assumed_size(kind.shape) for kind in (*operands, *results)], default=1)
    if op.cost == "memory":
        return found | {"call": 1 + len(operands) / 3}
    found["kernel call"] = 1
    if op.cost in ("cubic", "substitution"):
        n = min(assumed_length(dim) for dim in operands[0].shape[-2:])
        cubic = assumed_size(operands[0].shape) * n * op.cubic
        if op.cost == "substitution":
            cubic += 2 * assumed_size(operands[-1].shape) * n
        return found | {"kernel call": 3, "LAPACK product": cubic, "kernel element": size}
    if op.cost in ("sort", "fft"):
        return found | {
            "sorting step": size * math.log2(size + 1) * (1 if op.cost == "sort" else 0.4)
        }
    if op is correlate:
        return found | {"einsum element": size * min(assumed_size(x.shape[-1:]) for x in operands)}
    if op.cost == "pass":
        return found
    return found | {"kernel element": size}
