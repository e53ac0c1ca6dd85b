"""Which ops kernels can compute, and how large their work is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from gradsmith.backends.numba.formulas import formula_for, is_native_dtype
from gradsmith.symbolic.ir.dims import Dim, Shape, canonical, is_static, product
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TapeType, TensorType, TupleType
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.indexing import Span

COMBINERS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "any": "logical_or",
    "all": "logical_and",
    "contract": "add",
    "correlate": "add",
}
# Each element is combined with the one before it along an axis.
RUNNING = {
    "cumsum": "add",
    "cumprod": "multiply",
    "cummax": "maximum",
    "cummin": "minimum",
    "cumlogaddexp": "logaddexp",
    "recurrence": "add",
}
UPDATES = ("add_at", "assign_out_")
LOOPS = ("scan", "while_loop")
CONTROL = (*LOOPS, "cond", "region")
_VIEWS = ("reshape", "transpose", "broadcast", "diagonal", "require_shape", "stop_gradient")
_GENERATED = ("known_zeros", "size_value", "arange")
_OTHERS = (*_VIEWS, *_GENERATED, *UPDATES, "index", "concatenate", "embed_diagonal")

VECTOR_BYTES = 32
_NAMED_SIZE, _RUN_TIME_SIZE = 1000, 32  # what planning assumes
_SHORT_SUM = 4  # terms that are written out, not looped over
_SMALL_PRODUCT = 32**3  # multiply-adds that take no longer than a call of BLAS
_NARROW = 16  # BLAS gains little on a matrix product with two sides this short


def name_of(node: Node) -> str:
    """The name of a built-in op; a user's op has none."""
    return node.op.name if node.op.built_in else ""


def nominal(dim: Dim) -> int:
    """A likely value for a dimension."""
    if isinstance(dim, int):
        return dim
    guesses = {
        s: _RUN_TIME_SIZE if hasattr(s, "definer") else _NAMED_SIZE for s in dim.free_symbols
    }
    return max(int(dim.xreplace(guesses)), 2)


def volume(shape: Iterable[Dim]) -> int:
    return math.prod(map(nominal, shape))


def is_array(node: Node) -> bool:
    return isinstance(node.type, TensorType) and bool(node.type.shape)


def is_generated(node: Node) -> bool:
    """Whether the node's elements follow from their positions alone."""
    return name_of(node) in _GENERATED or fill_value(node) is not None


def is_view(node: Node) -> bool:
    """Whether NumPy gives the node's value without a pass over it."""
    name = name_of(node)
    return name in _VIEWS or (name == "index" and not any(map(is_array, node.operands[1:])))


def is_gather(node: Node) -> bool:
    """Whether an update covers so much that each element is better computed where it lands."""
    key = node.attrs.key
    if not all(isinstance(entry, Span) and entry.step == 1 and is_static(entry) for entry in key):
        return False
    shape = node.type.shape
    return is_static(shape) and 2 * node.operands[1].type.size >= node.type.size > 0


def is_update(node: Node) -> bool:
    return name_of(node) in UPDATES and not is_gather(node)


def letters_of(node: Node) -> dict[int, Dim]:
    """A contraction's letters and their sizes, in the order of its larger operand."""
    letters = node.attrs.subscripts
    pairs = zip((letters.left, letters.right), (x.type.shape for x in node.operands), strict=True)
    ordered = sorted(pairs, key=lambda pair: -volume(pair[1]))
    return {letter: dim for part, shape in ordered for letter, dim in zip(part, shape, strict=True)}


def domain_of(node: Node) -> tuple[Shape, Sequence[int]]:
    """The lengths of the loops that compute a node, and which of those its own axes are."""
    name = name_of(node)
    if name == "contract":
        sizes = letters_of(node)
        return tuple(sizes.values()), [list(sizes).index(i) for i in node.attrs.subscripts.out]
    if name == "correlate":
        return (*node.type.shape, node.operands[1].type.shape[-1]), range(node.type.ndim)
    if name in COMBINERS:
        shape = node.operands[0].type.shape
        return shape, [axis for axis in range(len(shape)) if axis not in node.attrs.axes]
    return node.type.shape, range(node.type.ndim)


def summed_length(node: Node) -> Dim:
    shape, kept = domain_of(node)
    return product(dim for axis, dim in enumerate(shape) if axis not in kept)


def is_reduction(node: Node) -> bool:
    """Whether the node needs a loop that gathers many elements into one."""
    if name_of(node) not in COMBINERS:
        return False
    length = summed_length(node)
    return not (type(length) is int and 0 < length <= _SHORT_SUM)


def suits_blas(node: Node) -> bool:
    letters, sizes = node.attrs.subscripts, letters_of(node)
    sides = sorted(
        volume(dim for letter, dim in sizes.items() if letter not in others)
        for others in letters  # a side of the matrix product is the letters that one place lacks
    )
    is_large = volume(sizes.values()) > _SMALL_PRODUCT and node.type.dtype.kind == "f"
    return is_large and sides[0] > _SHORT_SUM and sides[1] > _NARROW


def holds_native(kind: Any) -> bool:
    if isinstance(kind, TupleType):
        return all(map(holds_native, kind.items))
    if isinstance(kind, TapeType):
        return kind.element is None or holds_native(kind.element)
    return is_native_dtype(kind.dtype)


def is_native(node: Node) -> bool:
    """Whether a kernel can compute the node, and all that its bodies hold."""
    name = name_of(node)
    if not all(holds_native(x.type) for x in (node, *node.operands)):
        return False
    if name in CONTROL:
        inside = (x for body in bodies_of(node).values() for x in topological_order(body.outputs))
        return not getattr(node.attrs, "errstate", ()) and all(map(is_native, inside))
    if name in ("parameter", "get"):
        return True
    if not all(isinstance(x.type, TensorType) for x in (node, *node.operands)):
        return False
    dtype = node.type.dtype
    if name == "check":
        return not any(map(is_array, node.operands))
    if name == "cast" or (name and isinstance(node.op, Elementwise)):
        return formula_for(name, [x.type.dtype for x in node.operands], dtype) is not None
    if name in COMBINERS:
        is_left = name == "contract" and suits_blas(node)
        return not is_left and formula_for(COMBINERS[name], [dtype], dtype) is not None
    if name in RUNNING:
        return formula_for(RUNNING[name], [dtype], dtype) is not None
    if name == "reshape":
        return canonical(node.type.size - node.operands[0].type.size) == 0
    return name == "constant" or name in _OTHERS


def largest_work(node: Node) -> int:
    """The most elements that one op inside the node's bodies passes over."""
    works = [0]
    for body in bodies_of(node).values():
        for inner in all_nodes(body.outputs):
            if is_array(inner) and inner.operands and name_of(inner) != "get":
                shape = inner.operands[1].type.shape if is_update(inner) else domain_of(inner)[0]
                works.append(volume(shape))
            elif name_of(inner) in COMBINERS:
                works.append(volume(domain_of(inner)[0]))
    return max(works)


def consumed_by(node: Node) -> list[int]:
    """The positions of the arrays that the node would write into, if nothing else needs them."""
    name = name_of(node)
    wanted: Iterable[int] = ()
    if is_update(node):
        wanted = [0]
    elif name in LOOPS:
        wanted = range(1, 1 + node.attrs.carries)
    elif name in CONTROL:
        found = set()
        for body in bodies_of(node).values():
            taken = {x.operands[i] for x in topological_order(body.outputs) for i in consumed_by(x)}
            found |= {i for i, x in enumerate(body.parameters) if x in taken or x in body.outputs}
        wanted = sorted(found)
    return [position for position in wanted if is_array(node.operands[position])]
