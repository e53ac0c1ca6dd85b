"""Which ops kernels can compute, and how large their work is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from gradsmith.backends.native.functions.formulas import formula_for, is_native_dtype
from gradsmith.symbolic.ir.dims import Dim, Shape, canonical, is_static, product
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ir.types import TapeType, TensorType, TupleType
from gradsmith.symbolic.ops.assumed_sizes import assumed_length
from gradsmith.symbolic.ops.indexing import Span
from gradsmith.symbolic.ops.reductions import Reduction
from gradsmith.symbolic.ops.sequences import Accumulation


def _combining(kind: type[Reduction | Accumulation]) -> dict[str, str]:
    return {name: op.ufunc.__name__ for name, op in BUILT_IN_OPS.items() if isinstance(op, kind)}


COMBINERS = _combining(Reduction) | {"contract": "add", "correlate": "add"}
# Each element is combined with the one before it along an axis.
RUNNING = _combining(Accumulation) | {"recurrence": "add"}
UPDATES = ("add_at", "assign_out_")
LOOPS = ("scan", "while_loop")
CONTROL = (*LOOPS, "cond", "region")
_GENERATED = ("known_zeros", "size_value", "arange")

# See `routines/`. Those on matrices go by the operand that is the square one, or its factors.
_ON_MATRICES = (
    *("factorise", "lu", "unless_singular", "factored_solve", "factored_inverse"),
    *("factored_slogdet", "cofactor_from_inverse", "cholesky", "solve_triangular"),
)
ONLY_IN_LOOPS = ("argsort", "order_statistic", "interp")  # NumPy's are quicker, but for the call
ROUTINES = (*_ON_MATRICES, *ONLY_IN_LOOPS, "searchsorted", "flatnonzero", "others_product")

# Rows of a matrix, beyond which LAPACK is quicker. With so few, no factors are Cholesky's.
LARGEST_INLINE = 32
_LARGEST_FOR_LAPACK = 10_000
_LARGEST_WITH_MINORS = 8
_SHORTEST_GATHERED = 16
_SHORT_SUM = 4  # terms that are written out, not looped over
_SMALL_PRODUCT = 32**3  # multiply-adds
_NARROW = 8  # BLAS gains little on a matrix product with a side this short
_CACHED_BYTES = 200_000


def name_of(node: Node) -> str:
    """The name of a built-in op; a user's op has none."""
    return node.op.name if node.op.built_in else ""


def nominal(dim: Dim) -> int:
    """A likely value for a dimension."""
    if isinstance(dim, int):
        return dim
    guesses = {symbol: assumed_length(symbol) for symbol in dim.free_symbols}
    return max(int(dim.xreplace(guesses)), 2)


def volume(shape: Iterable[Dim]) -> int:
    return math.prod(map(nominal, shape))


def is_array(node: Node) -> bool:
    return isinstance(node.type, TensorType) and bool(node.type.shape)


def is_generated(node: Node) -> bool:
    """Whether the node's elements follow from their positions alone."""
    return name_of(node) in _GENERATED or fill_value(node) is not None


def is_gather(node: Node) -> bool:
    """Whether each element of an update or a join is better computed where it lands.

    It is when one slice covers most of the array.
    """
    if name_of(node) == "concatenate":
        lengths = [part.type.shape[node.attrs.axis] for part in node.operands]
        is_few = len(lengths) <= 3 and all(is_static(part.type.shape) for part in node.operands)
        return is_few and max(lengths) >= max(_SHORTEST_GATHERED, 0.75 * sum(lengths))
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
    return not (isinstance(length, int) and 0 < length <= _SHORT_SUM)


def _sides(node: Node) -> list[int]:
    """The three lengths of a contraction as a matrix product, from the shortest on."""
    sizes = letters_of(node)
    return sorted(
        volume(dim for letter, dim in sizes.items() if letter not in others)
        for others in node.attrs.subscripts  # a side is the letters that one place lacks
    )


def is_matrix_product(node: Node) -> bool:
    """Whether the node is a contraction whose arithmetic, not its memory, takes the time."""
    if name_of(node) != "contract" or volume(domain_of(node)[0]) <= _SMALL_PRODUCT:
        return False
    return _sides(node)[0] > _SHORT_SUM


def suits_blas(node: Node) -> bool:
    """Kernels read the smallest of the three matrices over and over, so it must stay cached."""
    if not is_matrix_product(node) or node.type.dtype.kind != "f":
        return False
    shortest, middle, _ = _sides(node)
    return shortest > _NARROW and shortest * middle * node.type.dtype.itemsize > _CACHED_BYTES


def is_small_matrix(kind: TensorType, most: int = LARGEST_INLINE) -> bool:
    n = kind.shape[-1]
    return isinstance(n, int) and 0 < n <= most and kind.shape[-2] == n and kind.dtype.char in "fd"


def _matrix_of(node: Node) -> TensorType:
    return node.operands[-1 if name_of(node) == "unless_singular" else 0].tensor_type


def is_routine(node: Node) -> bool:
    return name_of(node) in ROUTINES or suits_blas(node)


def needs_library(node: Node) -> bool:
    """Whether BLAS or LAPACK does the work, so that a kernel gains nothing but the call."""
    return suits_blas(node) or (
        name_of(node) in _ON_MATRICES and not is_small_matrix(_matrix_of(node))
    )


def _has_routine(node: Node) -> bool:
    name = name_of(node)
    if name == "cofactor_from_inverse":
        return is_small_matrix(node.tensor_type, _LARGEST_WITH_MINORS)
    if name in _ON_MATRICES:
        return is_small_matrix(_matrix_of(node), _LARGEST_FOR_LAPACK)
    if name == "interp":
        return all(x.type.dtype.char == "d" for x in node.operands)
    return name != "argsort" or is_array(node)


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
    if name in ROUTINES:
        return _has_routine(node)
    if not all(isinstance(x.type, TensorType) for x in (node, *node.operands)):
        return False
    dtype = node.type.dtype
    if name == "check":
        return not any(map(is_array, node.operands))
    if name and node.op.is_elementwise:
        return formula_for(name, [x.type.dtype for x in node.operands], dtype) is not None
    if suits_blas(node):
        return all(x.type.ndim == 2 and is_static(x.type.shape) for x in (node, *node.operands))
    if name in COMBINERS:
        return formula_for(COMBINERS[name], [dtype], dtype) is not None
    if name in RUNNING:
        return formula_for(RUNNING[name], [dtype], dtype) is not None
    if name == "reshape":
        return canonical(node.type.size - node.operands[0].type.size) == 0
    return name in ("constant", *_GENERATED, *UPDATES) or bool(name and node.op.moves)


def largest_work(node: Node) -> int:
    """The most elements that one op inside the node's bodies passes over."""
    works = [0]
    for body in bodies_of(node).values():
        for inner in all_nodes(body.outputs):
            if suits_blas(inner):  # its memory counts, as BLAS has threads of its own
                works.append(volume(inner.type.shape))
            elif is_array(inner) and inner.operands and name_of(inner) != "get":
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
