"""Contractions: how they regroup, and what moves into and out of them.

The operands of a contraction commute by a rule, so the other patterns look at the left one only.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.rule import Example, Found, algebra
from gradsmith.rewrite.rules.algebra_layout import kept_axes, repeated, select
from gradsmith.rewrite.rules.algebra_scales import scale_of, scaled
from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.ir.leaves import constant
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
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

Maybe = Tensor | None
Letters = Sequence[Hashable]
Entries = dict[Hashable, Any]
_ASSUMED_LENGTH = 100  # of an axis whose length is not known, when comparing orders of work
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


def _rows(x: Tensor) -> Tensor:
    return reduce_sum.over(x, (1,))


@algebra(Example(_dot, "ij", "jk"), reorders=True)
def contraction_commutes(found: Found, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(found.root)
    return _product(b, a, out)


@algebra(
    Example(lambda x, y: _rows(x * y), "ij", "ij"),
    Example(lambda x, y: _rows(_times(x, y, (True, False))), "ij", "ij"),
    reorders=True,
)
def sum_of_products_is_a_contraction(found: Found, x: Tensor, y: Tensor) -> Maybe:
    masks = getattr(found.root.operands[0].attrs, "masks", UNMASKED)
    letters = range(x.ndim)
    if x.dtype.kind not in "fc" or _needs_pairwise_sum(found.root):
        return None
    return contract_by(x, letters, y, letters, kept_axes(found.root), masks)


@algebra(Example(lambda x: _rows(ew.square(x)), "ij"), reorders=True)
def sum_of_squares_is_a_contraction(found: Found, x: Tensor) -> Maybe:
    letters = range(x.ndim)
    if x.dtype.kind != "f" or _needs_pairwise_sum(found.root):
        return None
    return contract_by(x, letters, x, letters, kept_axes(found.root))


@algebra(
    Example(lambda x, y: _rows(ew.square(x) + ew.square(y)), "ij", "ij"),
    Example(lambda x, y: _rows(2 * ew.square(x) + ew.square(y)), "ij", "ij"),
    Example(lambda x, y: _rows(2 * ew.square(x) + 3 * ew.square(y)), "ij", "ij"),
    reorders=True,
)
def sum_splits_where_nothing_cancels(found: Found, x: Tensor, y: Tensor) -> Maybe:
    if x.dtype.kind != "f" or any((scale_of(node) or 0) <= 0 for node in found[constant]):
        return None
    terms, axes = found.root.operands[0].operands, found.root.attrs.axes
    return reduce_sum.over(Tensor(terms[0]), axes) + reduce_sum.over(Tensor(terms[1]), axes)


@algebra(Example(lambda x, y: contract_by(x, "ij", y, "j", "ji"), "ij", "j"), reorders=True)
def contraction_without_a_sum_is_a_product(found: Found, x: Tensor, y: Tensor) -> Maybe:
    a, b, out = _factors(found.root)
    sizes = a.sizes | b.sizes
    if len(out) < len(sizes):
        return None
    return _times(a.laid_out(out, sizes), b.laid_out(out, sizes), (a.masked, b.masked))


@algebra(Example(lambda x, y: _dot(x.T, y), "ji", "jk"), reorders=True)
def contraction_absorbs_transpose(found: Found, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(found.root)
    letters = [a.letters[axis] for axis in inverse(found.root.operands[0].attrs.axes)]
    return _product(Factor(x, letters, a.masked), b, out)


@algebra(Example(lambda x, y: _dot(x, y).T, "ij", "jk"), reorders=True)
def transpose_enters_contraction(found: Found, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(found.root.operands[0])
    return _product(a, b, [out[axis] for axis in found.root.attrs.axes])


@algebra(
    Example(lambda x, y: _dot(repeated(x), y), "j", "jk"),
    Example(lambda x, y: _dot(repeated(x, 1), y), "i", (3, 2)),
    reorders=True,
)
def contraction_absorbs_broadcast(found: Found, x: Tensor, y: Tensor) -> Maybe:
    """So a factor that is constant along an axis leaves the sum over it."""
    a, b, out = _factors(found.root)
    small = Factor(x, without(a.letters, found[broadcast][0].attrs.axes), a.masked)
    sizes = a.sizes | b.sizes
    left_behind = [letter for letter in a.letters if letter not in (*small.letters, *out)]
    # Terms that cancel in the sum would pass for a discarded value.
    if not _never_empty(sizes, left_behind) or (left_behind and b.masked):
        return None
    varying = [letter for letter in out if letter in (*small.letters, *b.letters)]
    return Factor(_product(small, b, varying), varying).laid_out(out, sizes)


@algebra(Example(lambda y: _dot(filled(2, y._type), y), "jj"), reorders=True, one_way=True)
def contraction_with_a_fill_is_a_sum(found: Found, y: Tensor) -> Maybe:
    factor = scale_of(*found[constant])
    if factor is None:
        return None
    a, b, out = _factors(found.root)
    summed = [axis for axis, letter in enumerate(b.letters) if letter not in out]
    total = scaled(factor, reduce_sum.over(y, summed))
    return Factor(total, without(b.letters, summed)).laid_out(out, a.sizes | b.sizes)


@algebra(Example(lambda x, y: _rows(_dot(x, y)), "ij", "jk"), reorders=True)
def sum_enters_contraction(found: Found, x: Tensor, y: Tensor) -> Maybe:
    a, b, out = _factors(found.root.operands[0])
    axes = found.root.attrs.axes
    if a.masked or b.masked or not _never_empty(a.sizes | b.sizes, [out[axis] for axis in axes]):
        return None
    return _product(a, b, without(out, axes))


@algebra(Example(lambda x, y: diagonal(_dot(x, y)), "ij", "ji"), reorders=True)
def diagonal_enters_contraction(found: Found, x: Tensor, y: Tensor) -> Maybe:
    a, b, (*batch, row, column) = _factors(found.root.operands[0])
    if any(row in factor.letters and column in factor.letters for factor in (a, b)):
        return None
    a, b = (f._replace(letters=[row if c == column else c for c in f.letters]) for f in (a, b))
    return _product(a, b, [*batch, row])


@algebra(Example(lambda x, y: _dot(embed_diagonal(x), y, (True, False)), "i", "ik"), reorders=True)
def contraction_skips_discarded_off_diagonals(found: Found, x: Tensor, y: Tensor) -> Maybe:
    a, b, out = _factors(found.root)
    *batch, row, column = a.letters
    if not a.masked or any(row in letters and column in letters for letters in (b.letters, out)):
        return None
    letters, out = ([row if c == column else c for c in part] for part in (b.letters, out))
    return _product(Factor(x, [*batch, row], masked=True), b._replace(letters=letters), out)


@algebra(Example(lambda x, y: _dot(x, y)[1, 1:], (2, 3), (3, 4)), reorders=True)
def slice_enters_contraction(found: Found, x: Tensor, y: Tensor) -> Tensor:
    a, b, out = _factors(found.root.operands[0])
    entries = dict(zip(out, found.root.attrs.key, strict=True))
    return _product(a.sliced(entries), b.sliced(entries), _spanned(out, entries))


def _embedded(x: Tensor) -> Tensor:
    return add_at(zero_cotangent(x._type.with_shape((4, 3))), x, key=(Span(1, 2), 1))


@algebra(Example(lambda x, y: _dot(_embedded(x), y), (2,), (3, 2)), reorders=True)
def contraction_skips_known_zeros(found: Found, x: Tensor, y: Tensor) -> Tensor:
    """The cotangent of a slice meets only the matching slice of the other factor."""
    a, b, out = _factors(found.root)
    entries = dict(zip(a.letters, found[add_at][0].attrs.key, strict=True))
    part = Factor(x, _spanned(a.letters, entries), a.masked)
    result = _product(part, b.sliced(entries), _spanned(out, entries))
    kind = found.root.type
    key = tuple(entries.get(c, Span(0, size)) for c, size in zip(out, kind.shape, strict=True))
    return result if key == whole(kind.shape) else add_at(zero_cotangent(kind), result, key=key)


def _work(sizes: dict[Hashable, Dim], left: Letters, right: Letters) -> int:
    lengths = [sizes[letter] for letter in {*left, *right}]
    return math.prod(length if type(length) is int else _ASSUMED_LENGTH for length in lengths)


@algebra(
    Example(lambda x, y, z: _dot(_dot(x, y), z), (5, 4), (4, 3), (3, 2)),
    Example(lambda x, y, z: _dot(_dot(x, y), z, (False, True)), (5, 4), (4, 3), (3, 2)),
    reorders=True,
)
def contractions_regroup(found: Found, x: Tensor, y: Tensor, z: Tensor) -> Maybe:
    """(a b) c is a (b c). Only regroupings that need no more arithmetic are offered."""
    inner, _ = found[contract]
    a, b, middle = _factors(inner)
    ab, c, out = _factors(found.root)
    names = dict(zip(middle, ab.letters, strict=True))
    a, b = (f._replace(letters=[names.get(i, ("inner", i)) for i in f.letters]) for f in (a, b))
    sizes = a.sizes | b.sizes | c.sizes
    # A masked factor at either end stays masked through its products; one in the middle would not.
    if b.masked or a.masked != ab.masked or (a.masked and c.masked):
        return None
    kept = [i for i in dict.fromkeys([*out, *a.letters]) if i in (*b.letters, *c.letters)]
    kept.sort(key=[*b.letters, *c.letters].index)
    before = _work(sizes, a.letters, b.letters) + _work(sizes, ab.letters, c.letters)
    after = _work(sizes, b.letters, c.letters) + _work(sizes, a.letters, kept)
    if after > before or not _never_empty(sizes, [i for i in sizes if i not in out]):
        return None
    return _product(a, Factor(_product(b, c, kept), kept, c.masked), out)


@algebra(Example(lambda x, y: _dot(3 * x, y), "ij", "jk"), reorders=True, one_way=True)
def factor_leaves_contraction(found: Found, x: Tensor, y: Tensor) -> Maybe:
    factor = scale_of(*found[constant])
    return None if factor is None else scaled(factor, contract(x, y, **dict(found.root.attrs)))


@algebra(Example(lambda x, y: 3 * _dot(x, y), "ij", "jk"), reorders=True)
def factor_enters_contraction(found: Found, x: Tensor, y: Tensor) -> Maybe:
    factor, attrs = scale_of(*found[constant]), dict(found[contract][0].attrs)
    sizes = x._type.size, found.root.type.size
    if factor is None or not is_static(sizes) or sizes[0] >= sizes[1]:
        return None
    return contract(scaled(factor, x), y, **attrs)


@algebra(Example(lambda x: _rows(3 * x), "ij"), reorders=True, one_way=True)
def factor_leaves_sum(found: Found, x: Tensor) -> Maybe:
    factor = scale_of(*found[constant])
    return None if factor is None else scaled(factor, reduce_sum.over(x, found.root.attrs.axes))


@algebra(
    Example(lambda s, x, y: _dot(repeated(s, 1) * x, y), (2,), (2, 3), (3, 4)),
    Example(lambda s, x, y: _dot(repeated(s) * x, y), (2,), (3, 2), (2, 4)),
    reorders=True,
)
def repeated_factor_leaves_operand(found: Found, s: Tensor, x: Tensor, y: Tensor) -> Maybe:
    """A factor with few axes moves to the result if that has them all, or to the other operand."""
    a, b, out = _factors(found.root)
    sizes = a.sizes | b.sizes
    small = Factor(s, without(a.letters, found[broadcast][0].attrs.axes))
    if a.masked or b.masked or not _never_empty(sizes, [i for i in sizes if i not in out]):
        return None
    if set(small.letters) <= set(out):
        return small.laid_out(out, sizes) * _product(a._replace(value=x), b, out)
    if set(small.letters) <= set(b.letters):
        return _product(
            a._replace(value=x), b._replace(value=small.laid_out(b.letters, sizes) * y), out
        )
    return None


@algebra(
    Example(lambda a, b, x: ew.accumulate(_dot(a, x), _dot(b, x)), "ij", "ij", "jk"), reorders=True
)
def common_operand_leaves_terms(found: Found, a: Tensor, b: Tensor, x: Tensor) -> Maybe:
    first, second = found.root.operands
    if first.attrs != second.attrs or first.attrs.masks[0]:
        return None
    return contract(ew.accumulate(a, b), x, **dict(first.attrs))
