"""Every supported call at edge values, against the library: values, shapes, dtypes and errors.

Seed 0 makes each call as written, in float64. Other seeds draw a dtype or a shape for each call,
and pass its arguments by position or by keyword; 14 seeds in a row give every call each of them.
Each compilation runs on many sets of operands.
"""

import ast
import inspect
import itertools
import re
import runpy
import warnings
import zlib
from typing import NamedTuple

import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import scipy.spatial.distance
import scipy.special
import scipy.stats

import gradsmith as gs
from gradsmith.solvers import load_solvers
from gradsmith.symbolic.tracer import registry
from tests.fuzz.edge_values import OPERANDS, REGIMES, VARIANTS, Variant, samples
from tests.fuzz.library_calls import CALLS, NO_ANSWER, NOT_COMPARED, PICKS_A_FACTORISATION, REGROUPS

SAMPLES = 24
PRELUDE = """
import numpy as np, scipy

def after(write, target, *arguments):
    target = target.copy()
    write(target, *arguments)
    return target

# Signs of vectors, and bases of repeated values, are arbitrary; these products are not.
def rebuilt(values, vectors):
    return values, (vectors * values[..., None, :]) @ vectors.conj().mT

def product(left, *rest):
    *values, right = rest
    rank = min(left.shape[-1], right.shape[-2])
    scaled = left[..., :rank] * values[0][..., None, :] if values else left[..., :rank]
    return scaled @ right[..., :rank, :], values, left.shape, right.shape
"""


def calls_of(family):
    calls = []
    for row in CALLS[family].strip().splitlines():
        parts = [part.split("|") for part in re.split(r"[{}]", row.strip())]
        for text in map("".join, itertools.product(*parts)):
            calls += map(ast.unparse, ast.parse(f"[{text}]").body[0].value.elts)
    return list(dict.fromkeys(calls))


def respelled(call, by_keyword):
    """The call with all that the library's signature allows passed by keyword, or by position."""
    tree = ast.parse(call).body[0].value
    try:
        signature = inspect.signature(eval(ast.unparse(tree.func), {"np": np, "scipy": scipy}))
        given = signature.bind(*tree.args, **{k.arg: k.value for k in tree.keywords}).arguments
    except (AttributeError, NameError, TypeError, ValueError):  # a method, or no signature
        return call
    parameters = signature.parameters.values()
    if any(p.name in given for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)):
        return call
    tree.args = []
    movable = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    for i, p in enumerate(movable):
        is_needed = any(later.name in given for later in movable[i:])
        has_text = p.name in given or isinstance(p.default, bool | int | float | str | None)
        if not (is_needed and has_text) or (by_keyword and p.kind is not p.POSITIONAL_ONLY):
            break
        tree.args.append(given.pop(p.name, ast.Constant(p.default)))
    tree.keywords = [ast.keyword(name, value) for name, value in given.items()]
    return ast.unparse(tree)


def leaves(tree):
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves(item)]
    return [np.asarray(tree)]


def outcome(function, operands):
    try:
        return leaves(function(*[x.copy()[()] for x in operands]))
    except Exception as error:
        return error


def rounding_noise(function, operands, expected):
    """How far the library's results move when the operands shrink by a few rounding errors."""
    rng, noise = np.random.default_rng(0), [0.0] * len(expected)
    for _ in range(10):
        moved = [
            np.asarray(x * (1 + np.finfo(x.dtype).eps * rng.integers(-8, 1, x.shape)), x.dtype)
            if x.dtype.kind in "fc"
            else x
            for x in operands
        ]
        results = outcome(function, moved)
        for i, (a, b) in enumerate(zip(results if isinstance(results, list) else [], expected)):
            if a.shape == b.shape and b.dtype.kind in "fc":
                noise[i] = np.fmax(noise[i], abs(a - b))
    return noise


def agree(got, expected, operands, noise, regroups):
    if expected.dtype.kind not in "fc":
        return got == expected
    limits = np.finfo(expected.dtype)
    # Short integers, too, are computed with in a short float.
    working = [np.result_type(x.dtype, np.float16) for x in (*operands, expected)]
    sizes = np.where(np.isfinite(expected), abs(expected), 0)
    if regroups:
        sizes = np.maximum(sizes.max(initial=0), all(x.dtype.kind in "biu" for x in operands))
    tolerance = max(np.finfo(dtype).eps for dtype in working) ** 0.6 * sizes + 30 * noise
    is_finite = np.isfinite(expected)
    is_close = is_finite & np.isfinite(got) & (abs(got - expected) <= tolerance + limits.tiny)
    if regroups:
        return is_close | ~is_finite
    if expected.dtype.kind == "c":  # a complex infinity has many forms
        return is_close | ~(np.isfinite(got) | is_finite)
    return is_close | (got == expected) | (np.isnan(got) & np.isnan(expected))


def is_on_the_edge_of_singular(operands, got, expected):
    """Whether rounding decides if a pivot is 0, and so which of the two raises an error."""
    if [type(got), type(expected)].count(np.linalg.LinAlgError) != 1:
        return False
    squares = [x for x in operands if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 0]
    return any((np.linalg.matrix_rank(np.nan_to_num(x + 0j)) < x.shape[-1]).any() for x in squares)


def difference(function, operands, got, expected, regroups):
    """What is wrong with `got`, or None."""
    if isinstance(got, Exception) or isinstance(expected, Exception):
        kind = np.linalg.LinAlgError if type(expected) is np.linalg.LinAlgError else Exception
        is_same = isinstance(got, kind | gs.TraceError) and isinstance(expected, Exception)
        return None if is_same else f"outcome {got!r:.90}, not {expected!r:.90}"
    types = [[(x.dtype.name, x.shape) for x in results] for results in (got, expected)]
    if types[0] != types[1]:
        return f"types {types[0]}, not {types[1]}"
    if all(agree(a, b, operands, 0, regroups).all() for a, b in zip(got, expected)):
        return None
    for a, b, noise in zip(got, expected, rounding_noise(function, operands, expected)):
        at = np.flatnonzero(~agree(a, b, operands, noise, regroups))[:3]
        if at.size:
            return f"values {a.flat[at]}, not {b.flat[at]} at {at}"
    return None


def fault_of(function, case, rng):
    """The first difference from the library, in any of the regimes that are compared."""
    left_out = [regimes for pattern, regimes in NOT_COMPARED if re.search(pattern, str(case))]
    regimes = [name for name in REGIMES if not any(name in some for some in left_out)]
    regroups = re.search(REGROUPS, case.call)
    compiled = gs.jit(function)
    for operands in samples(case.names, rng, case.variant, regimes, SAMPLES) if regimes else ():
        expected, got = outcome(function, operands), outcome(compiled, operands)
        if isinstance(got, gs.TraceError) and case.variant != Variant():
            return None  # a clear refusal of a dtype or a stack
        if isinstance(expected, Exception) and re.search(NO_ANSWER, repr(expected)):
            return None
        if re.match(PICKS_A_FACTORISATION, case.call):
            if is_on_the_edge_of_singular(operands, got, expected):
                continue
        fault = difference(function, operands, got, expected, regroups)
        if fault:
            return f"{fault} for {[x.tolist() for x in operands]}"
    return None


class Case(NamedTuple):
    call: str
    names: list
    variant: Variant

    def __str__(self):
        dtype, rows, columns, stack = self.variant
        return f"{self.call} in {dtype} {rows}x{columns}{' stacked' * bool(stack)}"


def case_of(call, seed):
    used = {node.id for node in ast.walk(ast.parse(call)) if isinstance(node, ast.Name)}
    names = [name for name in OPERANDS if name in used]
    if not seed:
        return Case(call, names, Variant())
    variant = VARIANTS[(seed + zlib.crc32(call.encode())) % len(VARIANTS)]
    return Case(respelled(call, by_keyword=(seed + seed // len(VARIANTS)) % 2), names, variant)


def faults_of(calls, seed, folder):
    cases = [case_of(call, seed) for call in calls]
    path = folder / f"calls_{zlib.crc32(str(cases).encode())}.py"
    functions = [
        f"def call_{i}({', '.join(case.names)}):\n    return {case.call}\n"
        for i, case in enumerate(cases)
    ]
    path.write_text("\n".join([PRELUDE, *functions]))
    module = runpy.run_path(str(path))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for i, case in enumerate(cases):
            rng = np.random.default_rng([seed, zlib.crc32(case.call.encode())])
            if fault := fault_of(module[f"call_{i}"], case, rng):
                yield f"{case}: {fault}"


@pytest.mark.seeds(quick=1, long=15)
@pytest.mark.parametrize("family", CALLS)
def test_results_are_the_librarys(family, seed, tmp_path):
    faults = list(faults_of(calls_of(family), seed, tmp_path))
    assert not faults, "\n".join(faults)


def test_every_supported_call_has_an_entry():
    gs.rules()  # with the next line, loads every overload
    load_solvers()
    text = " ".join(call for family in CALLS for call in calls_of(family))
    hidden = ("operator.", "scipy.sparse.", "scipy.stats._")  # operators and frozen distributions
    hidden += ("scipy.interpolate._", "bottleneck.")  # only `make corpus` installs Bottleneck
    hidden += (*registry.TAKE_FUNCTIONS, "scipy.optimize.")  # solvers have tests of their own
    public = [name for name in registry.OVERLOADS if not name.startswith(hidden)]
    patterns = [
        *[re.escape(name.replace("numpy.", "np.")) + r"[(\[,]" for name in public],
        *[rf"\b[a-z]\.{name}\b" for name in (*registry.METHODS, *registry.PROPERTIES)],
        *[rf"np\.\w+\.{name}\b" for name in registry.UFUNC_METHODS],
    ]
    assert len(patterns) > 500
    assert [pattern for pattern in patterns if not re.search(pattern, text)] == []
