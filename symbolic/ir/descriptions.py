"""Names that say what a node holds, made from its op and the names of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradsmith.symbolic.ir.leaves import constant, fill_value, known_zeros, parameter
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves

LONGEST = 24

# Ops that are named as another is.
_LIKE = {
    "accumulate": "add",
    "masked_multiply": "multiply",
    "gated_multiply": "multiply",
    "gated_contract": "contract",
    "masked_divide": "divide",
    "gated_divide": "divide",
    "constant_power": "power",
    "absolute": "abs",
    "negative": "minus",
    "logical_not": "not",
    "reciprocal": "inverse",
    "inv": "inverse",
    "factored_inverse": "inverse",
    "factored_slogdet": "slogdet",
    "factored_solve": "solve",
    "sparse_factored_solve": "solve",
    "sparse_solve": "solve",
    "sparse_matmul": "contract",
    "sparse_factorise": "factorise",
    "pick": "index",
}
# Ops whose result is, to a reader, still their first operand.
UNCHANGED = frozenset([
    "cast", "broadcast", "boundary", "derivative", "pin", "unless_singular", "shifted", "anchored",
    "add_at", "assign_out_", "add_block", "write_block", "read_block",
])  # fmt: skip
# For each binary op: the word between two names, and a noun for when those are too long.
_BINARY = {
    "add": ("plus", "sum"),
    "subtract": ("minus", "difference"),
    "multiply": ("times", "product"),
    "divide": ("over", "ratio"),
    "contract": ("dot", "product"),
    "power": ("to", "power"),
    "floor_divide": ("div", "quotient"),
    "remainder": ("mod", "remainder"),
    "less": ("below", "test"),
    "less_equal": ("at_most", "test"),
    "greater": ("above", "test"),
    "greater_equal": ("at_least", "test"),
    "equal": ("equals", "test"),
    "not_equal": ("is_not", "test"),
    "logical_and": ("and", "test"),
    "logical_or": ("or", "test"),
}
_WITH_A_NUMBER = {
    "add": "shifted",
    "subtract": "shifted",
    "multiply": "scaled",
    "divide": "scaled",
    "maximum": "clipped",
    "minimum": "clipped",
}
_SUFFIXES = {"square": "squared", "transpose": "T", "factorise": "factorised"}
_NOUNS = {
    "where": "choice",
    "index": "part",
    "concatenate": "stack",
    "flatnonzero": "positions",
    "solve": "solution",
}
ITEMS = {
    "factorise": ("factors", "pivots"),
    "slogdet": ("sign", "logdet"),
    "eigh": ("eigenvalues", "eigenvectors"),
    "eig": ("eigenvalues", "eigenvectors"),
    "qr": ("Q", "R"),
    "svd": ("U", "singular_values", "Vh"),
}


def op_name(node: Node) -> str:
    return _LIKE.get(node.op.name, node.op.name)


def _number_name(node: Node) -> str | None:
    """A word for a constant that is one number; "" if there is no short one."""
    while node.op.name == "broadcast":
        node = node.operands[0]
    fill = 0 if node.op is known_zeros else fill_value(node)
    words: dict[object, str] = {0: "zero", 1: "one", 0.5: "half", 2: "two"}
    return None if fill is None else words.get(fill, "")


def leaf_name(node: Node) -> str:
    if node.op is parameter:
        return "argument"
    if node.op is constant or node.op is known_zeros:
        word = _number_name(node)
        if word and getattr(node.type, "dtype", None) == "bool":
            return "true" if word == "one" else "false"
        is_array = bool(getattr(node.type, "shape", ()))
        return f"{word}s" if word in ("zero", "one") and is_array else word or "constant"
    return {"arange": "positions", "size_value": "size"}.get(node.op.name, node.op.name)


def by_role(node: Node, reader: Node | None, goal: str) -> str:
    """A name from the part that the node plays for its reader, on the way to the value `goal`."""
    op, own = op_name(reader) if reader else "", op_name(node)
    operands = [_bare(x) for x in reader.operands] if reader else []
    prefix = "" if goal == "value" else f"{goal}_"
    if getattr(node.type, "dtype", None) == "bool":
        return f"{prefix}mask"
    if op in ("index", "add_at", "assign_out_") and getattr(node.type, "dtype", None) == "int64":
        return f"{prefix}indices"
    if own == "subtract" and (op == "square" or operands == [node, node]):
        return f"{prefix}residual"
    if reader and reader.op.name == node.op.name == "accumulate":
        return f"{goal}_so_far"
    if op == "exp":
        return f"{prefix}exponent"
    if op == "divide":
        return f"{prefix}{'numerator' if operands[0] is node else 'denominator'}"
    if op in ("add", "subtract", "sum", "add_at"):
        return f"{goal}_term"
    if op in ("multiply", "contract"):
        return f"{goal}_factor"
    return f"{_BINARY[own][1] if own in _BINARY else _NOUNS.get(own, own)}_in_{goal}"


def is_transparent(node: Node) -> bool:
    """Whether the node is, to a reader, still its first operand."""
    return node.op.name in UNCHANGED or node.op.moves >= Moves.RESHAPE


def _bare(node: Node) -> Node:
    while node.op.name in ("broadcast", "cast") or node.op.moves >= Moves.RESHAPE:
        node = node.operands[0]
    return node


def spelt_out(node: Node, name_of: Callable[[Node], str]) -> str:
    """The op with its operands' names; "" if that would say nothing."""
    op, operands = op_name(node), node.operands
    numbers = [_number_name(x) for x in operands]
    names = [name_of(x) for x, word in zip(operands, numbers, strict=True) if word is None]
    if not names:
        return ""
    x = names[0]
    if op == "index":
        return _selection_name(node, names)
    if op == "where":
        return f"masked_{names[1]}" if len(names) == 2 else ""
    if op == "solve":
        return f"{x.removesuffix('_factors')}_inv_{names[-1]}"
    if op in _SUFFIXES or (op == "multiply" and operands[0] is operands[-1]):
        return f"{x}_{_SUFFIXES.get(op, 'squared')}"
    if len(operands) == 2 and len(names) == 1:
        return _with_a_number(node, op, x, numbers)
    if op in _BINARY and len(names) == 2:
        return _idiom(op, *names) or f"_{_BINARY[op][0]}_".join(names)
    if op == "concatenate":
        return "_and_".join(dict.fromkeys(names)) + "_joined"
    if op in ("maximum", "minimum"):
        return f"{op[:3]}_{'_'.join(names)}"
    if op.endswith("_grad"):
        return f"{op.removesuffix('_grad')}_slope_{x}"
    return f"{op}_{x.removeprefix('clipped_').removesuffix('_factors')}"


def _idiom(op: str, x: str, y: str) -> str:
    """What people call a few common forms."""
    idioms = {
        ("subtract", f"max_{x}"): f"shifted_{x}",
        ("subtract", f"clipped_max_{x}"): f"shifted_{x}",
        ("subtract", f"mean_{x}"): f"centred_{x}",
        ("add", x): f"{x}_sum",
        ("subtract", x): f"{x}_differences",
        ("divide", f"sum_{x}"): f"normalised_{x}",
        ("equal", "positions"): "eye" if x == y else "",
    }
    if op == "divide" and x.startswith("exp_") and y == f"one_plus_{x}":
        return f"sigmoid_{x.removeprefix('exp_')}"
    if op in ("add", "subtract") and x == f"{y.removeprefix('scaled_')}_sum":
        return x
    return idioms.get((op, y), "")


def _selection_name(node: Node, names: Sequence[str]) -> str:
    key = getattr(node.attrs, "key", ())
    if names[1:]:
        return f"{names[0]}_{'at_' * (len(names[1]) > 1)}{'_'.join(names[1:])}"
    positions = [str(entry) if entry >= 0 else "last" for entry in key if type(entry) is int]
    return "_".join([names[0], *(positions or ["slice"])])


def _with_a_number(node: Node, op: str, x: str, numbers: Sequence[str | None]) -> str:
    is_first = numbers[0] is not None
    word = numbers[0 if is_first else 1]
    total = node.operands[0]
    if op == "divide" and total.op.name == "sum" and x.startswith("sum_"):
        lengths = [total.operands[0].type.shape[axis] for axis in total.attrs.axes]
        if fill_value(node.operands[1]) == math.prod(lengths):
            return f"mean_{x.removeprefix('sum_')}"
    if op == "multiply" and word in ("half", "two"):
        return f"{'half' if word == 'half' else 'twice'}_{x}"
    if word and op in _BINARY and op != "multiply":
        return f"_{_BINARY[op][0]}_".join([word, x] if is_first else [x, word])
    if is_first and op in ("subtract", "divide"):
        return f"{'shifted_minus' if op == 'subtract' else 'scaled_inverse'}_{x}"
    if op in _WITH_A_NUMBER:
        return f"{_WITH_A_NUMBER[op]}_{x.removeprefix(_WITH_A_NUMBER[op] + '_')}"
    return f"{x}_{_BINARY[op][1]}" if op in _BINARY else f"{op}_{x}"
