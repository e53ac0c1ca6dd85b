"""How each op is written, given the formulas of its operands. A vector is a column."""

# ruff: noqa: RUF001  (the signs of mathematics are meant)

from __future__ import annotations

import string
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from gradsmith.explain import formulas as f
from gradsmith.explain.formulas import Binding, Formula
from gradsmith.explain.pullback import pullback
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import constant, fill_value, known_zeros, size_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.indexing import Span
from gradsmith.symbolic.sympy_bridge.plain_forms import IDENTITY, band_of, is_zero

_LETTERS = string.ascii_lowercase[8:] + string.ascii_lowercase[:8] + string.ascii_uppercase
_MOST_ENTRIES = 9  # of a constant that is written out
_ONES = Formula(r"\mathbf{1}", "𝟙")
_ONE, _TWO = f.number(1), f.number(2)
_IDENTITY = Formula("I", "I", transpose=Formula("I", "I"))
_IN_LATEX = "sin cos tan sinh cosh tanh arcsin arccos arctan log det max min"
_NAMES = {
    **{name: Formula(rf"\{name}", name) for name in _IN_LATEX.split()},
    "maximum": Formula(r"\max", "max"),
    "minimum": Formula(r"\min", "min"),
    "sigmoid": Formula(r"\sigma", "σ"),
    "sigmoid_grad": Formula(r"\sigma'", "σ′"),
    "tanh_grad": Formula(r"\tanh'", "tanh′"),
    "tanh_double_grad": Formula(r"\tanh''", "tanh″"),
    "silu_grad": Formula(r"\text{silu}'", "silu′"),
    "silu_double_grad": Formula(r"\text{silu}''", "silu″"),
    "gamma": Formula(r"\Gamma", "Γ"),
    "gammaln": Formula(r"\log\Gamma", "log Γ"),
    "psi": Formula(r"\psi", "ψ"),
    "ndtr": Formula(r"\Phi", "Φ"),
    "logsumexp_grad": f.words("softmax"),
    "diagonal": f.operator("diag"),
    "embed_diagonal": f.operator("diag"),
    "cholesky": f.operator("chol"),
    "assign_out_": f.words("assign"),
}
_RELATIONS = {
    "less": (r"\lt", "<"),
    "less_equal": (r"\le", "≤"),
    "greater": (r"\gt", ">"),
    "greater_equal": (r"\ge", "≥"),
    "equal": ("=", "="),
    "not_equal": (r"\ne", "≠"),
    "logical_and": (r"\land", "∧"),
    "logical_or": (r"\lor", "∨"),
}
_ROOTS = (r"\sqrt{#}", "√(#)")
_TEMPLATES = {
    "sqrt": _ROOTS,
    "norm_root": _ROOTS,
    "absolute": (r"\left|#\right|", "|#|"),
    "floor": (r"\left\lfloor #\right\rfloor", "⌊#⌋"),
    "ceil": (r"\left\lceil #\right\rceil", "⌈#⌉"),
    "relu_grad": (r"\left[# \gt 0\right]", "[# > 0]"),
}
# Attributes that are part of what a function means, and so are written as arguments.
_PARAMETERS = ("order", "orders", "alpha", "slope", "at", "transposed")


def _is_scalar(node: Node) -> bool:
    """Whether it is one number, perhaps repeated."""
    while node.op in (ops.broadcast, ew.negative):
        node = node.operands[0]
    return not node.type.shape or node.op is known_zeros or fill_value(node) is not None


def _exp(x: Formula) -> Formula:
    return Formula(f"e^{{{x.latex}}}", f"exp({x.text})", Binding.POWER)


def _diag(x: Formula) -> Formula:
    return f.call(f.operator("diag"), x)


def _diagonal_matrix(vector: Formula) -> Formula:
    return _diag(vector)._replace(transpose=_diag(vector))


def _norm(x: Formula) -> Formula:
    return f.filled(r"\left\|#\right\|", "‖#‖", x)


def _trace(x: Formula) -> Formula:
    return f.call(f.operator("tr"), x)


def _constant(node: Node) -> Formula:
    array = node.attrs.value.array
    if not array.ndim:
        return f.words(array) if array.dtype == bool else f.number(array.item())
    if array.size > _MOST_ENTRIES or array.ndim > 2:
        return f.words(f"constant {node.type}")
    rows = [[f.number(x) for x in row] for row in array.reshape(len(array), -1).tolist()]
    latex = r" \\ ".join(" & ".join(x.latex for x in row) for row in rows)
    text = "; ".join(" ".join(x.text for x in row) for row in rows)
    return Formula(rf"\begin{{bmatrix}}{latex}\end{{bmatrix}}", f"[{text}]")


def _slice_end(end: Dim, size: Dim) -> object:
    """As it was written: a long axis has no use for the bounds that keep a short one's in range."""
    if isinstance(end, int):
        return "" if end < 0 else end
    at = [dict.fromkeys(end.free_symbols, n) for n in (10**6, 10**7)]
    if len(fixed := {end.subs(long) for long in at}) == 1:
        return _slice_end(int(fixed.pop()), size)
    gaps = {(end - size).subs(long) for long in at}
    return (gaps.pop() or "") if len(gaps) == 1 else end


def _pulled_back(node: Node, parts: Sequence[Formula]) -> Formula:
    """The transposed Jacobian of a result for one operand, applied to the result's cotangent."""
    count, position = len(node.attrs.request.wanted), node.attrs.operand
    result, operand = (parts[i].within(Binding.ATOM) for i in (count, position))
    others = ops.without(node.operands[:count], [position])
    if node.operands[position] in topological_order(others):  # so only one place of it is meant
        place = f.number(position + 1)
        slope = f.filled(r"\partial_{#} #", "∂_# #", place, result, binding=Binding.SCALED)
    else:
        slope = f.fraction(*[f.filled(r"\partial #", "∂#", x) for x in (result, operand)])
    given = f.listed(parts[count + 1 :])._replace(binding=Binding.SUM)
    given = given if parts[count + 2 :] else parts[count + 1]
    if getattr(node.operands[count].type, "shape", None) == ():
        return f.scaled(slope, given)
    return f.matrix_product(f.transposed(slope), given, shows_grouping=True)


class Notation:
    """`written` has the formulas so far, some of which are names.

    `is_literal` shows how products are grouped, and `of_entries` says that the formulas are those
    of single entries.
    """

    def __init__(
        self,
        written: Mapping[Node, Formula],
        named: Container[Node],
        *,
        is_literal: bool,
        of_entries: bool = False,
    ) -> None:
        self._written, self._named, self._of_entries = written, named, of_entries
        self._is_literal = is_literal

    def of(self, node: Node) -> Formula:
        op, name = node.op, node.op.name
        parts = [self._written[x] for x in node.operands]
        if band_of(node) == IDENTITY:
            return _IDENTITY
        if op is constant:
            return _constant(node)
        if op is known_zeros:
            return f.number(0)
        if op is size_value:
            size = node.attrs.size
            return f.symbol(str(size)) if getattr(size, "is_Atom", True) else f.words(f"({size})")
        if op is pullback:
            return _pulled_back(node, parts)
        if op.built_in:
            if name in _TEMPLATES:
                return f.filled(*_TEMPLATES[name], *parts)
            if name in _RELATIONS:
                return f.infix(
                    parts[0].within(Binding.SUM), *_RELATIONS[name], parts[1], Binding.RELATION
                )
            write = self._WRITERS.get(name)
            if write and (found := write(self, node, parts)):
                return found
        return self._call(node, parts)

    def _call(self, node: Node, parts: Sequence[Formula]) -> Formula:
        op, attrs = node.op, dict(node.attrs)
        name = _NAMES.get(op.name) if op.built_in else None
        name = name or f.words(getattr(attrs.get("of"), "__name__", op.name))
        if not op.is_elementwise:
            parts = list(map(self._array, node.operands))
        more = [f.words(f"{key}={attrs[key]}") for key in _PARAMETERS if key in attrs]
        axes = attrs.get("axes", (attrs["axis"],) if "axis" in attrs else ())
        if (
            isinstance(axes, tuple)
            and axes
            and len(getattr(node.operands[0].type, "shape", ())) > 1
        ):
            more.append(f.words(f"axis={axes[0] if len(axes) == 1 else axes}"))
        if "key" in attrs:
            count = len(parts) - attrs["key"].count(None)
            parts, more = parts[:count], [f.filled("[#]", "[#]", self._key(node, parts[count:]))]
        return f.call(name, *parts, *more)

    def _array(self, node: Node) -> Formula:
        """An operand whose shape matters, so that a repeated number must show as an array."""
        formula, ndim = self._written[node], len(getattr(node.type, "shape", ()))
        if not ndim or not _is_scalar(node) or is_zero(node):
            return formula
        ones = f.matrix_product(_ONES, f.transposed(_ONES)) if ndim == 2 else _ONES
        return ones if formula == _ONE else f.scaled(formula, ones)

    def _entry(self, node: Node, letters: str) -> Formula:
        """One entry, with the indices taken as far in as they go."""
        if _is_scalar(node):
            return self._written[node]
        if node not in self._named and not band_of(node):
            if node.op is ops.broadcast:
                return self._entry(node.operands[0], "".join(ops.without(letters, node.attrs.axes)))
            if node.op.is_elementwise and not any(map(band_of, node.operands)):
                entries = {x: self._entry(x, letters) for x in node.operands}
                return Notation(entries, (), is_literal=False, of_entries=True).of(node)
        return f.indexed(self._written[node], letters)

    def _times(self, a: Formula, b: Formula) -> Formula:
        return f.matrix_product(a, b, shows_grouping=self._is_literal)

    # ---- one method an op, named after it; None leaves the op to be written as a call

    def _add(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.infix(parts[0], "+", "+", parts[1], Binding.SUM)

    def _subtract(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.infix(parts[0], "-", "−", parts[1], Binding.SUM)

    def _negative(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.negated(parts[0])

    def _multiply(self, node: Node, parts: Sequence[Formula]) -> Formula:
        a, b = parts
        if _is_scalar(node.operands[0]) or self._of_entries:
            return f.scaled(a, b)
        return f.scaled(b, a) if _is_scalar(node.operands[1]) else f.elementwise_product(a, b)

    def _divide(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.fraction(*parts)

    def _reciprocal(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.fraction(_ONE, parts[0])

    def _power(self, node: Node, parts: Sequence[Formula]) -> Formula:
        exponent = parts[1] if parts[1:] else f.number(getattr(node.attrs, "exponent", 2))
        is_matrix = node.type.ndim > 1 and not (_is_scalar(node.operands[0]) or self._of_entries)
        return f.raised(parts[0], exponent, of_elements=is_matrix)

    def _exp(self, node: Node, parts: Sequence[Formula]) -> Formula:
        is_long = node.type.ndim > 1 or len(parts[0].text) > 20
        return f.call(Formula(r"\exp", "exp"), parts[0]) if is_long else _exp(parts[0])

    def _one_minus_square(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return self._subtract(node, [_ONE, self._power(node, parts)])

    def _tail(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return self._exp(node, [f.negated(f.filled(*_TEMPLATES["absolute"], *parts))])

    def _exp_share(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return self._over_exp_sum(node, [self._exp(node, parts), *parts])

    def _over_exp_sum(self, node: Node, parts: Sequence[Formula]) -> Formula:
        y, x, c, k = parts
        growth = self._exp(node, [x])
        return f.fraction(y, self._add(node, [c, growth if k == _ONE else f.scaled(k, growth)]))

    def _over_growth(self, node: Node, parts: Sequence[Formula]) -> Formula:
        (y, x), name = parts, node.attrs.of
        growth = self._exp(node, [x])
        known = {"exp": growth, "one_minus_exp": self._subtract(node, [_ONE, growth])}
        return f.fraction(y, known.get(name) or f.call(_NAMES.get(name, f.words(name)), x))

    def _share_of_larger(self, node: Node, parts: Sequence[Formula]) -> Formula:
        """Heaviside's step, which is 1/2 at a tie."""
        gap = parts[0] if is_zero(node.operands[1]) else self._subtract(node, parts)
        return f.call(f.operator("H"), gap)

    def _sigmoid_derivative(self, node: Node, parts: Sequence[Formula]) -> Formula:
        order = f.number(node.attrs.order)
        return f.call(f.filled(r"\sigma^{(#)}", "σ^(#)", order), *parts)

    def _first(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return parts[0]

    def _cast(self, node: Node, parts: Sequence[Formula]) -> Formula:
        kinds = node.operands[0].type.dtype.kind, node.type.dtype.kind
        if kinds[0] == "b":
            return f.filled(r"\left[#\right]", "[#]", parts[0])
        keeps_value = np.can_cast(node.operands[0].type.dtype, node.type.dtype, "same_kind")
        return parts[0] if keeps_value else f.call(f.words(node.type.dtype), parts[0])

    def _where(self, node: Node, parts: Sequence[Formula]) -> Formula:
        band = band_of(node.operands[0])
        if band and band.below != band.above and is_zero(node.operands[2]):
            name = f.operator("tril" if band.below else "triu")
            offset = [] if band.on else [f.number(-1 if band.below else 1)]
            return f.call(name, self._array(node.operands[1]), *offset)
        latex = r"\begin{cases}# & \text{if } # \\ # & \text{otherwise}\end{cases}"
        condition, a, b = parts
        return f.filled(latex, "# if # else #", a, condition, b, binding=Binding.RELATION)

    def _in_indices(self, node: Node, letters: str, over: str, free: str) -> Formula:
        return f.summed(self._entry(node.operands[0], letters), over, free)

    def _transpose(self, node: Node, parts: Sequence[Formula]) -> Formula:
        if node.type.ndim == 2 or _is_scalar(node.operands[0]):
            return f.transposed(self._array(node.operands[0]))
        free = "".join(_LETTERS[axis] for axis in node.attrs.axes)
        return self._in_indices(node, _LETTERS[: node.type.ndim], "", free)

    def _broadcast(self, node: Node, parts: Sequence[Formula]) -> Formula:
        axes, letters = node.attrs.axes, _LETTERS[: node.type.ndim]
        if _is_scalar(node):
            return parts[0]
        if node.type.ndim > 2:
            return self._in_indices(node, "".join(ops.without(letters, axes)), "", letters)
        column, row = (_ONES, parts[0]) if axes == (0,) else (parts[0], _ONES)
        return self._times(column, f.transposed(row))

    def _reshape(self, node: Node, parts: Sequence[Formula]) -> Formula:
        shapes, x = (node.operands[0].type.shape, node.type.shape), self._array(node.operands[0])
        lengths = [[size for size in shape if size != 1] for shape in shapes]
        if lengths[0] != lengths[1] or len(lengths[0]) > 1 or max(map(len, shapes)) > 2:
            return f.call(f.words("reshape"), x, f.words(node.type.shape))
        are_rows = [len(shape) == 2 and shape[1] != 1 for shape in shapes]
        return f.transposed(x) if are_rows[0] != are_rows[1] else x

    def _sum(self, node: Node, parts: Sequence[Formula]) -> Formula:
        (source,), axes = node.operands, node.attrs.axes
        x, letters = self._array(source), _LETTERS[: source.type.ndim]
        if source.type.ndim == 2 and node.type.ndim == 1:
            return self._times(f.transposed(x) if axes == (0,) else x, _ONES)
        if source in self._named:
            pass
        elif not node.type.ndim and source.op is ops.diagonal and source.type.ndim == 1:
            return _trace(self._array(source.operands[0]))
        elif not node.type.ndim and source.op is ew.square and source.type.dtype.kind == "f":
            return f.raised(_norm(self._array(*source.operands)), _TWO)
        elif not node.type.ndim and source.op is ew.multiply and not self._is_literal:
            for mask, other in (source.operands, source.operands[::-1]):
                if band_of(mask) == IDENTITY:
                    return _trace(self._array(other))
        over = "".join(letters[axis] for axis in axes)
        return self._in_indices(node, letters, over, "".join(ops.without(letters, axes)))

    def _contract(self, node: Node, parts: Sequence[Formula]) -> Formula:
        left, right, out = ("".join(_LETTERS[i] for i in part) for part in node.attrs.subscripts)
        a, b = map(self._array, node.operands)
        if left and right and max(map(len, (left, right, out))) <= 2:
            found = self._matrix_form(a, left, b, right, out)
            if found or (found := self._matrix_form(b, right, a, left, out)):
                return found
        if not (left and right) and out == left + right:
            return f.scaled(*((b, a) if left else (a, b)))
        over = "".join(letter for letter in left if letter not in out)
        return f.summed(f.scaled(*map(self._entry, node.operands, (left, right))), over, out)

    def _matrix_form(
        self, a: Formula, left: str, b: Formula, right: str, out: str
    ) -> Formula | None:
        """The contraction as matrix algebra that starts with `a`, if there is such a form."""

        def turned(x: Formula, have: str, wanted: str) -> Formula:
            return x if have == wanted else f.transposed(x)

        over = "".join(letter for letter in left if letter not in out)
        if set(left) == set(right) == set(out):
            return f.elementwise_product(turned(a, left, out), turned(b, right, out))
        if len(over) == 2:
            return _trace(self._times(turned(a, left, right[::-1]), b))
        if not out:
            return self._times(f.transposed(a), b)
        if out[0] not in left:
            return None
        if set(left) == set(right):
            return _diag(self._times(turned(a, left, out + over), turned(b, right, over + out)))
        if over:
            return self._times(turned(a, left, out[0] + over), turned(b, right, over + out[1:]))
        if len(left) == len(right) == 1:
            return self._times(a, f.transposed(b))
        if len(left) == 1:
            return self._times(_diagonal_matrix(a), turned(b, right, out))
        return self._times(turned(a, left, out), _diagonal_matrix(b)) if right == out[1] else None

    def _inv(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.inverted(self._array(node.operands[0]))

    def _solve(self, node: Node, parts: Sequence[Formula]) -> Formula | None:
        (matrix, _), attrs = node.operands, dict(node.attrs)
        a, b = map(self._array, node.operands)
        if attrs.get("unit"):
            return None
        if "lower" in attrs and not (attrs["lower"] and matrix.op.name == "cholesky"):
            a = f.call(f.operator("tril" if attrs["lower"] else "triu"), a)
        return self._times(f.transposed(f.inverted(a)) if attrs["transposed"] else f.inverted(a), b)

    def _cofactor(self, node: Node, parts: Sequence[Formula]) -> Formula | None:
        return None if parts[1:] else f.transposed(f.call(f.operator("adj"), parts[0]))

    def _get(self, node: Node, parts: Sequence[Formula]) -> Formula:
        (source,), item = node.operands, node.attrs.item
        if source.op.built_in and source.op.name == "slogdet":
            det = f.call(_NAMES["det"], self._array(source.operands[0]))
            size = f.filled(r"\log\left|#\right|", "log|#|", det, binding=Binding.POWER)
            return size if item else f.call(f.words("sign"), det)
        return f.filled("{#}_{#}", "#[#]", parts[0].within(Binding.ATOM), f.number(item))

    def _pack(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.filled(r"\left(#\right)", "(#)", f.listed(parts))

    def _arange(self, node: Node, parts: Sequence[Formula]) -> Formula:
        return f.words(f"arange({node.attrs.length})")

    def _key(self, node: Node, indices: Sequence[Formula]) -> Formula:
        remaining, entries = iter(indices), []
        for entry, size in zip(node.attrs.key, node.operands[0].type.shape, strict=False):
            if not isinstance(entry, Span):
                entries.append(next(remaining) if entry is None else f.words(entry))
            elif entry == Span(0, size):
                entries.append(f.words(":"))
            else:
                ends = entry.start, entry.start + entry.length * entry.step
                start, stop = (_slice_end(end, size) for end in ends)
                entries.append(f.words(f"{start}:{stop}" + f":{entry.step}" * (entry.step != 1)))
        return f.listed(entries)

    def _index(self, node: Node, parts: Sequence[Formula]) -> Formula:
        array = self._array(node.operands[0]).within(Binding.ATOM)
        return f.filled("{#}_{#}", "#[#]", array, self._key(node, parts[1:]))

    _WRITERS: Mapping[str, Callable[[Notation, Node, Sequence[Formula]], Formula | None]] = {
        **dict.fromkeys(["power", "square", "constant_power"], _power),
        **dict.fromkeys(["solve", "solve_triangular"], _solve),
        **dict.fromkeys(["require_shape", "pin_grad"], _first),
        **{
            write.__name__[1:]: write
            for write in (
                *(_add, _subtract, _negative, _multiply, _divide, _reciprocal, _exp, _cast, _where),
                *(
                    _one_minus_square,
                    _tail,
                    _exp_share,
                    _over_exp_sum,
                    _over_growth,
                    _share_of_larger,
                ),
                *(_transpose, _broadcast, _reshape, _sum, _contract, _inv, _cofactor),
                *(_get, _pack, _arange, _index, _sigmoid_derivative),
            )
        },
    }
