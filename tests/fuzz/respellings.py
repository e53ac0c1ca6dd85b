"""The singular cases, spelled in other ways whose derivatives follow from the original's."""

import ast
import inspect
import linecache
import random
import warnings
from typing import NamedTuple

import numpy as np

import gradsmith as gs
from tests.rewrite import hard_cases, singular_cases

_HARD_KINDS = ("masked", "singular", "range", "stabilise", "kink", "degenerate")
CASES = singular_cases.CASES + [case for case in hard_cases.CASES if case[0] in _HARD_KINDS]
_NOT_FLOAT_ARRAYS = ("eigh", "svd", "isnan", "hessian", "kernel")

# A change to one expression `{}`. `flag` is an argument that holds 1.0.
_INNER = {
    "scale": "(4 * ({})) / 4",
    "negation": "-(-({}))",
    "shift": "({}) + 0.0",
    "helper": "helper({})",
    "loop": "in_halves({})",
    "branch": "in_a_branch({}, flag)",
}
_HELPERS = """
def helper(value):
    return value

def in_halves(value):
    total = value / 2
    for _ in range(2):
        total = total + value / 4
    return total

def in_a_branch(value, flag):
    if flag > 0:
        return value
    return 2 * value
"""
# A change round the whole, in which `inner(x)` is the case. None changes value or derivative.
_OUTER = {
    "plain": "return inner(x)",
    "loop": "total = 0.0\nfor _ in range(4):\n    total += inner(x) / 4\nreturn total",
    "branch": "if flag > 0:\n    return inner(x)\nreturn np.sum(x)",
    "vmap": "return np.mean(gs.vmap(inner)(np.stack([x, x])))",
    "rows": "total = 0.0\nfor row in np.stack([x, x]):\n    total += inner(row)\nreturn total / 2",
    "index": "return np.stack([inner(x), np.sum(x)])[0]",
}


class Respelling(NamedTuple):
    source: str
    derivative: object
    args: tuple
    expected: np.ndarray


def _is_float_array(node):
    if isinstance(node, ast.Call):
        return not any(name in ast.unparse(node.func) for name in _NOT_FLOAT_ARRAYS)
    return isinstance(node, ast.BinOp) and any(isinstance(x, ast.Name) for x in ast.walk(node))


def _change_inside(function, rng):
    places = [x for line in function.body for x in ast.walk(line) if _is_float_array(x)]
    for node in places:
        if isinstance(getattr(node, "op", None), ast.Add | ast.Mult) and rng.random() < 0.5:
            node.left, node.right = node.right, node.left
    chosen = rng.sample(places, min(len(places), rng.randint(0, 2)))

    class Changer(ast.NodeTransformer):
        def visit(self, node):
            self.generic_visit(node)
            if node not in chosen:
                return node
            template = rng.choice(list(_INNER.values()))
            return ast.parse(template.format(ast.unparse(node)), mode="eval").body

    return Changer().visit(function)


def respell(seed):
    rng = random.Random(seed)
    kind, case, (x, *rest), order, expected = CASES[seed % len(CASES)]
    (function,) = ast.parse(inspect.getsource(case)).body
    function.decorator_list, function.name = [], "case"
    function.args.args.append(ast.arg("flag"))

    # The case is called at `stretch * (x - shift)`, which must be its own point to the last bit.
    stretch, shift = rng.choice([1.0, 2.0, -1.0, 0.25, 3.0]), rng.choice([0.0, 0.0, 1.0, -2.5])
    if not np.array_equal(stretch * ((x / stretch + shift) - shift), x):
        stretch, shift = 1.0, 0.0
    scale, offset = rng.choice([1.0, -1.0, 0.3, 7.0]), rng.choice([0.0, 1.7])
    names = "".join(f"data{i}, " for i in range(len(rest)))
    moved = "x" if (stretch, shift) == (1, 0) else f"{stretch} * (x - {shift})"
    lines = [
        "def inner(x):",
        f"    return {scale} * case({moved}, {names}flag) + {offset}",
        *rng.choice(list(_OUTER.values())).split("\n"),
    ]
    source = f"{ast.unparse(_change_inside(function, rng))}\n\ndef program(x, {names}flag):\n"
    source += "".join(f"    {line}\n" for line in lines)

    file, text = f"<respelling {seed}>", source + _HELPERS
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = case.__globals__ | {"gs": gs, "__name__": "respelling"}
    exec(compile(text, file, "exec"), namespace)
    derivative = namespace["program"]
    for _ in range(order):
        derivative = gs.grad(derivative, recheck="always" if kind == "cancel" else None)
    args = (x / stretch + shift, *rest, 1.0)
    return Respelling(
        f"# {case.__name__}\n{source}", derivative, args, scale * stretch**order * expected
    )


def verdict(seed):
    """Whether it is "right", "flagged" by a warning or a NaN, or "wrong"; and a report."""
    source, derivative, args, expected = respell(seed)
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        warnings.simplefilter("always", gs.AccuracyWarning)
        found = derivative(*args)
    is_close = np.isclose(found, expected, rtol=1e-9, atol=1e-14 * abs(expected).max())
    has_warned = any(x.category is gs.AccuracyWarning for x in caught)
    report = f"seed {seed} gives {found!r}, not {expected!r}\n{source}"
    if is_close.all():
        return "right", report
    return "flagged" if has_warned or (is_close | np.isnan(found)).all() else "wrong", report
