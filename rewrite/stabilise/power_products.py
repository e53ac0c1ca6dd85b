"""A normal form for products of powers, in which roots and magnitudes that cancel are gone.

`(2 * norm(x) / 3) ** 2` is smooth at 0, and its root is not. Each product that has a root among its
factors is kept as a list of factors with exponents, and is written anew once a root's exponent
makes it smooth. What is divided by is listed apart, so `r / r` stays.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.session import in_own_bodies
from gradsmith.rewrite.stabilise.building import (
    CONTROL,
    Widening,
    filled,
    in_place_of,
    is_backward,
    is_real,
    make,
    number,
    steady_inputs,
    unless_negative,
)
from gradsmith.rewrite.stabilise.demand import exponent_of
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, rebuild, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.shape import concatenate
from gradsmith.symbolic.ops.solving import norm_root
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

_MAGNITUDES = (uf.absolute, uf.hypot, norm_root)
_MOST_FACTORS = 8


class Factor(NamedTuple):
    base: Node
    is_below: bool = False


Product = dict[Factor, float]  # each with its exponent, which is positive


def _is_root(node: Node) -> bool:
    return is_real(node) and (node.op in _MAGNITUDES or 0 < (exponent_of(node) or 0) < 1)


def _raised(x: Node, exponent: float) -> Node:
    return fold(uf.raised(Tensor(x), exponent)._node)


def _smooth(root: Node, exponent: float) -> Node | None:
    """`root ** exponent` without the root, if that has a derivative where the root has none."""
    if not _is_root(root):
        return None
    x = root.operands[0]
    if root.op not in _MAGNITUDES:
        total = exponent * (exponent_of(root) or 0)
        if root.op is uf.cbrt:
            return _raised(x, exponent // 3) if exponent % 3 == 0 else None
        return _raised(unless_negative(x), total) if total >= 1 else None
    if exponent % 2:
        return None
    if root.op is uf.absolute and is_real(x):
        return _raised(x, exponent)
    if root.op is not norm_root:
        parts = root.operands if root.op is uf.hypot else (ew.real.node(x), uf.imag.node(x))
        x = make(ew.add, *[make(ew.square, part) for part in parts])
    return _raised(x, exponent / 2)


def _written(product: Product, like: Node) -> Node:
    """Smooth powers come first. A square is two factors, since it alone may leave the range."""
    powers = {factor: _smooth(factor.base, exponent) for factor, exponent in product.items()}
    result: Node | None = None
    for factor in sorted(product, key=lambda x: (x.is_below, powers[x] is None)):
        base, exponent, power = factor.base, product[factor], powers[factor]
        for part in (
            [power] if power else [base] * 2 if exponent == 2 else [_raised(base, exponent)]
        ):
            if factor.is_below:
                result = make(ew.divide, result or filled(1, like), part)
            else:
                result = make(ew.multiply, result, part) if result else part
    assert result is not None
    return result


def _moved(product: Product, move: Callable[[Node], Node]) -> Product:
    """The product of the same factors, viewed or handed into a body. Roots stay outermost."""
    result: Counter[Factor] = Counter()
    for (base, is_below), exponent in product.items():
        if _is_root(base):
            base = base.op.node(*map(move, base.operands), **dict(base.attrs))
        else:
            base = move(base)
        result[Factor(base, is_below)] += exponent  # type: ignore[assignment]
    return dict(result)


def _viewed(view: Node, x: Node) -> Node:
    if (fill := number(x)) is not None and x.type.dtype == view.type.dtype:
        return filled(fill, view)
    return view.op.node(x, *view.operands[1:], **dict(view.attrs))


def _joined(new: Node, products: Sequence[Product]) -> Product | None:
    """Parts that each have one root of the same kind are that root of the whole, times the rest."""
    roots, rests = [], []
    for product in products:
        root = next((x for x in product if _is_root(x.base) and not x.is_below), None)
        if root is None or product[root] != 1:
            return None
        rest = {x: exponent for x, exponent in product.items() if x != root}
        roots.append(root.base)
        rests.append(_written(rest, root.base) if rest else filled(1, root.base))
    if len({(x.op, x.attrs, x.operands[0].type.dtype) for x in roots}) > 1:
        return None
    join = functools.partial(concatenate.node, axis=new.attrs.axis)
    inside = [join(*parts) for parts in zip(*[x.operands for x in roots], strict=True)]
    whole: Product = {Factor(roots[0].op.node(*inside, **dict(roots[0].attrs))): 1}
    return whole if all(number(x) == 1 for x in rests) else {**whole, Factor(join(*rests)): 1}


def _product_of(node: Node, new: Node, known: Mapping[Node, Product]) -> Product | None:
    first, *rest = [
        known.get(old) or {Factor(x): 1} for old, x in zip(node.operands, new.operands, strict=True)
    ]
    if node.op is concatenate:
        return _joined(new, [first, *rest])
    if node.op.moves >= Moves.VIEW:
        return _moved(first, functools.partial(_viewed, new))
    if node.op is ew.negative:
        rest = [{Factor(filled(-1, new)): 1}]
    elif node.op not in (ew.multiply, ew.divide):
        power = exponent_of(node)
        # Only a whole power may be spread over factors, which may be negative.
        is_lone_root = [*first.values()] == [1] and _is_root(new.operands[0])
        if not power or (power % 1 and not (is_lone_root and power > 1)):
            return None
        return {Factor(x.base, x.is_below ^ (power < 0)): n * abs(power) for x, n in first.items()}
    product = dict(first)
    for (base, is_below), exponent in rest[0].items():
        factor = Factor(base, is_below ^ (node.op is ew.divide))
        product[factor] = product.get(factor, 0) + exponent
    return product if len(product) <= _MOST_FACTORS else None


def _gains(product: Product, parts: Sequence[Product]) -> bool:
    """Whether a root has just reached an exponent that does away with it."""
    return any(
        exponent > max(part.get(Factor(base, side), 0) for part in parts for side in (False, True))
        and _smooth(base, exponent)
        for (base, _), exponent in product.items()
    )


def _normalised(outputs: Sequence[Node], given: Mapping[Node, Product]) -> list[Node]:
    moved: dict[Node, Node] = {}
    known = dict(given)
    for node in topological_order(outputs):
        new = moved[node] = rebuild(node, moved)
        parts = [known[x] for x in node.operands if x in known]
        if node.op in CONTROL:
            moved[node] = _entered(node, new, known)
        elif bodies_of(node):
            moved[node] = in_own_bodies(new, normalise_powers)
        elif not is_real(node) or node.is_constant or is_backward(node):
            continue
        elif parts and node.op is contract:
            moved[node] = _sum_of_squares(node, new, parts[0]) or new
        elif parts and (product := _product_of(node, new, known)):
            known[node] = product
            if not node.op.moves and _gains(product, parts):
                moved[node] = in_place_of(node, _written(product, new))
        elif _is_root(node):
            known[node] = {Factor(new): 1}
    return [moved[node] for node in outputs]


def _sum_of_squares(node: Node, new: Node, product: Product) -> Node | None:
    """`r @ r` is a sum of `r * r`."""
    left, right, _ = node.attrs.subscripts
    squared = {factor: 2 * exponent for factor, exponent in product.items()}
    if left != right or node.operands[0] is not node.operands[1] or not _gains(squared, [product]):
        return None
    like = new.operands[0]
    return in_place_of(
        node, contract.node(_written(squared, like), filled(1, like), **dict(new.attrs))
    )


def _entered(old: Node, new: Node, known: Mapping[Node, Product]) -> Node:
    widening = Widening(new)
    given = {
        widening.parameters[i]: _moved(product, functools.partial(widening.inside, position=i))
        for i in steady_inputs(old)
        if (product := known.get(old.operands[i]))
    }
    outputs = {name: _normalised(body.outputs, given) for name, body in bodies_of(old).items()}
    return widening.rebuilt(outputs)[0]


def normalise_powers(outputs: Sequence[Node]) -> list[Node]:
    """`outputs`, without the roots and magnitudes that a power or a product undoes."""
    if not any(map(_is_root, all_nodes(outputs))):
        return list(outputs)
    with Scope(isolated=True):
        return _normalised(outputs, {})
