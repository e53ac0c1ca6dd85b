"""Formulas, as LaTeX and as text at once, and the ways to join them. They know no graphs."""

# ruff: noqa: RUF001  (the signs of mathematics are meant)

from __future__ import annotations

import enum
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

_PLAIN_NAME = re.compile(r"[A-Za-z]+[0-9]*(_[A-Za-z0-9]+)?")
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# Factors that meet so can stand together in text, and still be read apart.
_CLOSED_END = re.compile(r"(?<![^\Wᵀ¹])[^\W\d]$|[ᵀ¹)]$")
_CLOSED_START = re.compile(r"[^\W\d]([ᵀ⁻]|(?![\w(\[]))|\(")


class Binding(enum.IntEnum):
    """How tightly a formula holds together."""

    RELATION = 0
    SUM = 1
    NEGATION = 2
    ELEMENTWISE = 3
    SCALED = 4  # a product with a scalar, or a quotient
    PRODUCT = 5
    POWER = 6
    ATOM = 7


class Formula(NamedTuple):
    latex: str
    text: str
    binding: Binding = Binding.ATOM
    transpose: Formula | None = None  # where there is a shorter way than a raised T

    def within(self, binding: Binding) -> Formula:
        """In parentheses, unless it binds at least so tightly."""
        return self if self.binding >= binding else filled(r"\left(#\right)", "(#)", self)


def filled(latex: str, text: str, *parts: Formula, binding: Binding = Binding.ATOM) -> Formula:
    """Two templates, with a part in place of each #."""

    def fill(template: str, pieces: list[str]) -> str:
        return "".join(a + b for a, b in zip(template.split("#"), [*pieces, ""], strict=True))

    latex, text = fill(latex, [x.latex for x in parts]), fill(text, [x.text for x in parts])
    return Formula(latex, text, binding)


def listed(parts: Sequence[Formula]) -> Formula:
    return Formula(", ".join(x.latex for x in parts), ", ".join(x.text for x in parts))


def words(anything: object) -> Formula:
    """Any text, in LaTeX that shows it and can be nothing else to MathJax or a browser."""
    shown = re.sub(r"[^\w .,:()\[\]+*/=-]", "?", str(anything)[:200])
    return Formula(r"\_".join(rf"\text{{{part}}}" for part in shown.split("_")), str(anything))


def symbol(name: str) -> Formula:
    """A name as SymPy sets it, with Greek letters and subscripts; a whole word is upright."""
    import sympy

    if not _PLAIN_NAME.fullmatch(name):
        return words(name)
    latex = sympy.latex(sympy.Symbol(name))
    return Formula(re.sub(r"^[A-Za-z]{2,}", r"\\mathrm{\g<0>}", latex), name)


def number(value: complex) -> Formula:
    if value.imag:
        return words(f"{value:.6g}")._replace(binding=Binding.SUM)
    value = float(value.real)
    if value < 0:
        return negated(number(-value))
    if not math.isfinite(value):
        return words("NaN") if math.isnan(value) else Formula(r"\infty", "∞")
    short = Fraction(value).limit_denominator(10000)
    is_decimal = float(f"{value:.6g}") == value and (short.numerator > 1 or "1" in f"{value:.1g}")
    if float(short) == value and short.denominator > 1 and not is_decimal and value < 1000:
        return fraction(number(short.numerator), number(short.denominator))
    digits, _, exponent = f"{value:.6g}".partition("e")
    if exponent:
        return Formula(rf"{digits} \cdot 10^{{{int(exponent)}}}", f"{value:.6g}", Binding.SCALED)
    return Formula(digits, digits)


def call(name: Formula, *arguments: Formula) -> Formula:
    return filled(r"#{\left(# \right)}", "#(#)", name, listed(arguments))


def operator(name: str) -> Formula:
    return Formula(rf"\operatorname{{{name}}}", name)


def infix(a: Formula, latex: str, text: str, b: Formula, binding: Binding) -> Formula:
    right = b.within(Binding(max(binding + 1, Binding.ELEMENTWISE * (binding is Binding.SUM))))
    return filled(f"# {latex} #", f"# {text} #", a.within(binding), right, binding=binding)


def negated(x: Formula) -> Formula:
    return filled("- #", "−#", x.within(Binding.ELEMENTWISE), binding=Binding.NEGATION)


def scaled(scalar: Formula, x: Formula) -> Formula:
    scalar, x = scalar.within(Binding.SCALED), x.within(Binding.ELEMENTWISE)
    binding = min(x.binding, Binding.SCALED)
    if x.text[:1].isdigit() or scalar.text in ("1", "(−1)"):
        return filled(r"# \cdot #", "# · #", scalar, x, binding=binding)
    if "/" in scalar.text:  # or else the text would put `x` under the line
        scalar = scalar._replace(text=f"({scalar.text})")
    return filled(r"#\,#", "# #", scalar, x, binding=binding)


def elementwise_product(a: Formula, b: Formula) -> Formula:
    a, b = (x if x.binding is Binding.ELEMENTWISE else x.within(Binding.POWER) for x in (a, b))
    return infix(a, r"\odot", "⊙", b, Binding.ELEMENTWISE)


def fraction(a: Formula, b: Formula) -> Formula:
    text = f"{a.within(Binding.SCALED).text}/{b.within(Binding.POWER).text}"
    return Formula(rf"\frac{{{a.latex}}}{{{b.latex}}}", text, Binding.SCALED)


def _side_by_side(a: Formula, b: Formula) -> Formula:
    are_apart = _CLOSED_END.search(a.text) and _CLOSED_START.match(b.text)
    return filled("# #", "##" if are_apart else "# #", a, b, binding=Binding.PRODUCT)


def matrix_product(a: Formula, b: Formula, *, shows_grouping: bool = False) -> Formula:
    a, b = (x.within(Binding.POWER if shows_grouping else Binding.PRODUCT) for x in (a, b))
    if shows_grouping:
        return _side_by_side(a, b)
    turned = _side_by_side(*[transposed(x).within(Binding.PRODUCT) for x in (b, a)])
    return _side_by_side(a, b)._replace(transpose=turned)


def raised(base: Formula, exponent: Formula, *, of_elements: bool = False) -> Formula:
    """A power. One of a matrix's elements has a ring, to tell it from a matrix power."""
    base, digits = base.within(Binding.ATOM), exponent.text.replace("−", "-")
    ring = Formula(r"\circ ", "°") if of_elements else Formula("", "")
    is_whole = re.fullmatch(r"-?\d+", digits)
    text = digits.translate(_SUPERSCRIPTS) if is_whole else "^" + exponent.within(Binding.ATOM).text
    latex = f"{{{base.latex}}}^{{{ring.latex}{exponent.latex}}}"
    return Formula(latex, base.text + ring.text + text, Binding.POWER)


def transposed(x: Formula) -> Formula:
    found = x.transpose or filled(r"{#}^{\top}", "#ᵀ", x.within(Binding.ATOM))
    binding = found.binding if x.transpose else Binding.POWER
    return found._replace(binding=binding, transpose=x._replace(transpose=None))


def inverted(x: Formula) -> Formula:
    if x.binding is Binding.POWER and x.transpose and x.transpose.binding is Binding.ATOM:
        return transposed(inverted(x.transpose))
    x = x.within(Binding.ATOM)
    both = filled(r"{#}^{-\top}", "#⁻ᵀ", x, binding=Binding.POWER)
    return filled("{#}^{-1}", "#⁻¹", x, binding=Binding.POWER)._replace(transpose=both)


def indexed(x: Formula, letters: str) -> Formula:
    if not letters:
        return x.within(Binding.POWER)
    latex, text = f"{{#}}_{{{letters}}}", f"#[{','.join(letters)}]"
    return filled(latex, text, x.within(Binding.ATOM), binding=Binding.POWER)


def summed(term: Formula, over: str, free: str) -> Formula:
    """Index notation: the array, with the axes `free`, of the sums of `term` over some letters."""
    if over:
        latex, text = rf"\sum_{{{over}}} #", f"Σ_{over} #"
        term = filled(latex, text, term.within(Binding.NEGATION), binding=Binding.NEGATION)
    return filled(rf"\left[#\right]_{{{free}}}", f"[#]_{free}", term) if free else term


def aligned(rows: Sequence[tuple[str, str]]) -> str:
    """LaTeX for some lines, whose second parts start one above the other."""
    return r"\begin{aligned}" + r" \\ ".join(f"{a} & {b}" for a, b in rows) + r"\end{aligned}"
