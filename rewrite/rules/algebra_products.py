"""Contractions: how they regroup, and what moves into and out of them.

The operands of a contraction commute by a rule, so the other patterns look at the left one only.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, algebra, on_reals
from gradsmith.rewrite.rules.algebra_layout import kept_axes, select
from gradsmith.rewrite.rules.algebra_scales import has_scale, scale, scale_of, scaled
from gradsmith.rewrite.rules.examples import repeated, row_sums, tried_on
from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.ir.leaves import constant
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.contraction import UNMASKED, contract, contract_by
from gradsmith.symbolic.ops.indexing import Span, add_at, whole
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import (
    broadcast,
    diagonal,
    embed_diagonal,
    filled,
    inverse,
    permute,
    spread,
    without,
    zero_cotangent,
)
from gradsmith.symbolic.tracer.tensor import Tensor

Letters = Sequence[Hashable]
Entries = dict[Hashable, Span | int | None]
_LONGEST_SINGLE_DOT = 2**16


class Factor(NamedTuple):
    value: Tensor
    letters: Letters
    masked: bool = False

    @property
    def sizes(self) -> dict[Hashable, Dim]:
        return dict(zip(self.letters, self.value._type.shape, strict=True))

    def laid_out(self, letters: Letters, sizes: dict[Hashable, Dim]) -> Tensor:
        """The value with exactly these axes, repeated along those that it lacks."""
        value = permute(self.value, [self.letters.index(a) for a in letters if a in self.letters])
        added = [axis for axis, letter in enumerate(letters) if letter not in self.letters]
        return spread(value, added, [sizes[letter] for letter in letters])

    def sliced(self, entries: Entries) -> Factor:
        key = tuple(entries.get(letter, Span(0, size)) for letter, size in self.sizes.items())
        return Factor(select(self.value, key), _spanned(self.letters, entries), self.masked)


def _spanned(letters: Letters, entries: Entries) -> Letters:
    """The letters that are left once some are given these entries of a key."""
    return [letter for letter in letters if type(entries.get(letter)) is not int]


def _factors(node: Node) -> tuple[Factor, Factor, Letters]:
    """The two factors of a contraction, and the letters of its result."""
    left, right, out = node.attrs.subscripts
    (a, b), masks = node.operands, node.attrs.masks
    return Factor(Tensor(a), left, masks[0]), Factor(Tensor(b), right, masks[1]), out


def _product(a: Factor, b: Factor, out: Letters) -> Tensor:
    return contract_by(a.value, a.letters, b.value, b.letters, out, (a.masked, b.masked))


def _times(x: Tensor, y: Tensor, masks: tuple[bool, bool]) -> Tensor:
    return ew.masked_multiply(x, y, masks=masks) if any(masks) else x * y


def _never_empty(sizes: dict[Hashable, Dim], letters: Letters) -> bool:
    """A factor may leave only such sums: an empty one is zero even beside an infinite factor."""
    return all(type(sizes[letter]) is int and sizes[letter] for letter in letters)


def _needs_pairwise_sum(total: Node) -> bool:
    """NumPy sums long rows pairwise. In single precision, BLAS would lose digits on them."""
    kind, length = total.operands[0].type, 1
    if np.finfo(kind.dtype).bits >= 64:
        return False
    for axis in reversed(range(kind.ndim)):
        if axis not in total.attrs.axes:
            break
        length *= kind.shape[axis]
    return type(length) is not int or length > _LONGEST_SINGLE_DOT


def _dot(a: Tensor, b: Tensor, masks: tuple[bool, bool] = UNMASKED) -> Tensor:
    return contract_by(a, "ij", b, "jk", "ik", masks)


@tried_on(_dot, "ij", "jk")
@algebra("contract(x, y)", reorders=True)
def contraction_commutes(match: Match, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(match.root)
    return _product(b, a, out)


@algebra("sum(x * y)", "sum(masked_multiply(x, y))", reorders=True)
def sum_of_products_is_a_contraction(match: Match, x: Tensor, y: Tensor) -> Maybe:
    masks = getattr(match.root.operands[0].attrs, "masks", UNMASKED)
    letters = range(x.ndim)
    if x.dtype.kind not in "fc" or _needs_pairwise_sum(match.root):
        return None
    return contract_by(x, letters, y, letters, kept_axes(match.root), masks)


@algebra("sum(square(x))", when=[on_reals], reorders=True)
def sum_of_squares_is_a_contraction(match: Match, x: Tensor) -> Maybe:
    letters = range(x.ndim)
    if _needs_pairwise_sum(match.root):
        return None
    return contract_by(x, letters, x, letters, kept_axes(match.root))


@algebra(
    "sum(square(x) + square(y))",
    "sum(constant * square(x) + square(y))",
    "sum(constant * square(x) + constant * square(y))",
    when=[on_reals],
    reorders=True,
)
def sum_splits_where_nothing_cancels(match: Match, x: Tensor, y: Tensor) -> Maybe:
    if any((scale_of(node) or 0) <= 0 for node in match[constant]):
        return None
    terms, axes = match.root.operands[0].operands, match.root.attrs.axes
    return reduce_sum.over(Tensor(terms[0]), axes) + reduce_sum.over(Tensor(terms[1]), axes)


@tried_on(lambda x, y: contract_by(x, "ij", y, "j", "ji"), "ij", "j")
@algebra("contract(x, y)", reorders=True)
def contraction_without_a_sum_is_a_product(match: Match, x: Tensor, y: Tensor) -> Maybe:
    a, b, out = _factors(match.root)
    sizes = a.sizes | b.sizes
    if len(out) < len(sizes):
        return None
    return _times(a.laid_out(out, sizes), b.laid_out(out, sizes), (a.masked, b.masked))


@tried_on(lambda x, y: _dot(x.T, y), "ji", "jk")
@algebra("contract(transpose(x), y)", reorders=True)
def contraction_absorbs_transpose(match: Match, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(match.root)
    letters = [a.letters[axis] for axis in inverse(match.root.operands[0].attrs.axes)]
    return _product(Factor(x, letters, a.masked), b, out)


@tried_on(lambda x, y: _dot(x, y).T, "ij", "jk")
@algebra("transpose(contract(x, y))", reorders=True)
def transpose_enters_contraction(match: Match, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(match.root.operands[0])
    return _product(a, b, [out[axis] for axis in match.root.attrs.axes])


@tried_on(lambda x, y: _dot(repeated(x), y), "j", "jk")
@tried_on(lambda x, y: _dot(repeated(x, 1), y), "i", (3, 2))
@algebra("contract(broadcast(x), y)", reorders=True)
def contraction_absorbs_broadcast(match: Match, x: Tensor, y: Tensor) -> Maybe:
    """So a factor that is constant along an axis leaves the sum over it."""
    a, b, out = _factors(match.root)
    small = Factor(x, without(a.letters, match[broadcast][0].attrs.axes), a.masked)
    sizes = a.sizes | b.sizes
    left_behind = [letter for letter in a.letters if letter not in (*small.letters, *out)]
    # Terms that cancel in the sum would pass for a discarded value.
    if not _never_empty(sizes, left_behind) or (left_behind and b.masked):
        return None
    varying = [letter for letter in out if letter in (*small.letters, *b.letters)]
    return Factor(_product(small, b, varying), varying).laid_out(out, sizes)


@tried_on(lambda y: _dot(filled(2, y._type), y), "jj")
@algebra("contract(constant, y)", when=[has_scale], reorders=True, one_way=True)
def contraction_with_a_fill_is_a_sum(match: Match, y: Tensor) -> Maybe:
    a, b, out = _factors(match.root)
    summed = [axis for axis, letter in enumerate(b.letters) if letter not in out]
    total = scaled(scale(match), reduce_sum.over(y, summed))
    return Factor(total, without(b.letters, summed)).laid_out(out, a.sizes | b.sizes)


@tried_on(lambda x, y: row_sums(_dot(x, y)), "ij", "jk")
@algebra("sum(contract(x, y))", reorders=True)
def sum_enters_contraction(match: Match, x: Tensor, y: Tensor) -> Maybe:
    a, b, out = _factors(match.root.operands[0])
    axes = match.root.attrs.axes
    if a.masked or b.masked or not _never_empty(a.sizes | b.sizes, [out[axis] for axis in axes]):
        return None
    return _product(a, b, without(out, axes))


@tried_on(lambda x, y: diagonal(_dot(x, y)), "ij", "ji")
@algebra("diagonal(contract(x, y))", reorders=True)
def diagonal_enters_contraction(match: Match, x: Tensor, y: Tensor) -> Maybe:
    a, b, (*batch, row, column) = _factors(match.root.operands[0])
    if any(row in factor.letters and column in factor.letters for factor in (a, b)):
        return None
    a, b = (f._replace(letters=[row if c == column else c for c in f.letters]) for f in (a, b))
    return _product(a, b, [*batch, row])


@tried_on(lambda x, y: _dot(embed_diagonal(x), y, (True, False)), "i", "ik")
@algebra("contract(embed_diagonal(x), y)", reorders=True)
def contraction_skips_discarded_off_diagonals(match: Match, x: Tensor, y: Tensor) -> Maybe:
    a, b, out = _factors(match.root)
    *batch, row, column = a.letters
    if not a.masked or any(row in letters and column in letters for letters in (b.letters, out)):
        return None
    letters, out = ([row if c == column else c for c in part] for part in (b.letters, out))
    return _product(Factor(x, [*batch, row], masked=True), b._replace(letters=letters), out)


@tried_on(lambda x, y: _dot(x, y)[1, 1:], (2, 3), (3, 4))
@algebra("index(contract(x, y))", reorders=True)
def slice_enters_contraction(match: Match, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(match.root.operands[0])
    entries = dict(zip(out, match.root.attrs.key, strict=True))
    return _product(a.sliced(entries), b.sliced(entries), _spanned(out, entries))


def _embedded(x: Tensor) -> Tensor:
    return add_at(zero_cotangent(x._type.with_shape((4, 3))), x, key=(Span(1, 2), 1))


@tried_on(lambda x, y: _dot(_embedded(x), y), (2,), (3, 2))
@algebra("contract(add_at(known_zeros, x), y)", reorders=True)
def contraction_skips_known_zeros(match: Match, x: Tensor, y: Tensor) -> Tensor:
    """The cotangent of a slice meets only the matching slice of the other factor."""
    a, b, out = _factors(match.root)
    entries = dict(zip(a.letters, match[add_at][0].attrs.key, strict=True))
    part = Factor(x, _spanned(a.letters, entries), a.masked)
    result = _product(part, b.sliced(entries), _spanned(out, entries))
    kind = match.root.tensor_type
    key = tuple(entries.get(c, Span(0, size)) for c, size in zip(out, kind.shape, strict=True))
    return result if key == whole(kind.shape) else add_at(zero_cotangent(kind), result, key=key)


@tried_on(lambda x, y, z: _dot(_dot(x, y), z), (5, 4), (4, 3), (3, 2))
@tried_on(lambda x, y, z: _dot(_dot(x, y), z, (False, True)), (5, 4), (4, 3), (3, 2))
@algebra("contract(contract(x, y), z)", reorders=True)
def contractions_regroup(match: Match, x: Tensor, y: Tensor, z: Tensor) -> Maybe:
    """(a b) c is a (b c). Only regroupings that need no more arithmetic are offered."""
    inner, _ = match[contract]
    a, b, middle = _factors(inner)
    ab, c, out = _factors(match.root)
    names = dict(zip(middle, ab.letters, strict=True))
    a, b = (f._replace(letters=[names.get(i, ("inner", i)) for i in f.letters]) for f in (a, b))
    sizes = a.sizes | b.sizes | c.sizes
    # A masked factor at either end stays masked through its products; one in the middle would not.
    if b.masked or a.masked != ab.masked or (a.masked and c.masked):
        return None
    kept = [i for i in dict.fromkeys([*out, *a.letters]) if i in (*b.letters, *c.letters)]
    kept.sort(key=[*b.letters, *c.letters].index)

    def work(left: Letters, right: Letters) -> int:
        return assumed_size(sizes[letter] for letter in {*left, *right})

    before = work(a.letters, b.letters) + work(ab.letters, c.letters)
    after = work(b.letters, c.letters) + work(a.letters, kept)
    if after > before or not _never_empty(sizes, [i for i in sizes if i not in out]):
        return None
    return _product(a, Factor(_product(b, c, kept), kept, c.masked), out)


@tried_on(lambda x, y: _dot(3 * x, y), "ij", "jk")
@algebra("contract(constant * x, y)", when=[has_scale], reorders=True, one_way=True)
def factor_leaves_contraction(match: Match, x: Tensor, y: Tensor) -> Tensor:
    return scaled(scale(match), contract(x, y, **dict(match.root.attrs)))


@tried_on(lambda x, y: 3 * _dot(x, y), "ij", "jk")
@algebra("constant * contract(x, y)", when=[has_scale], reorders=True)
def factor_enters_contraction(match: Match, x: Tensor, y: Tensor) -> Maybe:
    before, after = x._type.size, match.root.type.size
    if not is_static([before, after]) or before >= after:
        return None
    return contract(scaled(scale(match), x), y, **dict(match[contract][0].attrs))


@algebra("sum(constant * x)", when=[has_scale], reorders=True, one_way=True)
def factor_leaves_sum(match: Match, x: Tensor) -> Tensor:
    return scaled(scale(match), reduce_sum.over(x, match.root.attrs.axes))


@tried_on(lambda s, x, y: _dot(repeated(s, 1) * x, y), (2,), (2, 3), (3, 4))
@tried_on(lambda s, x, y: _dot(repeated(s) * x, y), (2,), (3, 2), (2, 4))
@algebra("contract(broadcast(s) * x, y)", reorders=True)
def repeated_factor_leaves_operand(match: Match, s: Tensor, x: Tensor, y: Tensor) -> Maybe:
    """A factor with few axes moves to the result if that has them all, or to the other operand."""
    a, b, out = _factors(match.root)
    sizes = a.sizes | b.sizes
    small = Factor(s, without(a.letters, match[broadcast][0].attrs.axes))
    if a.masked or b.masked or not _never_empty(sizes, [i for i in sizes if i not in out]):
        return None
    if set(small.letters) <= set(out):
        return small.laid_out(out, sizes) * _product(a._replace(value=x), b, out)
    if set(small.letters) <= set(b.letters):
        b = b._replace(value=small.laid_out(b.letters, sizes) * y)
        return _product(a._replace(value=x), b, out)
    return None


@tried_on(lambda a, b, x: ew.accumulate(_dot(a, x), _dot(b, x)), "ij", "ij", "jk")
@algebra("accumulate(contract(a, x), contract(b, x))", reorders=True)
def common_operand_leaves_terms(match: Match, a: Tensor, b: Tensor, x: Tensor) -> Maybe:
    first, second = match.root.operands
    if first.attrs != second.attrs or first.attrs.masks[0]:
        return None
    return contract(ew.accumulate(a, b), x, **dict(first.attrs))
