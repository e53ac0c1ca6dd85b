"""Every differentiable op to order 3, and a sample to order 6, through engine and back end.

Each op moves along a line of its own. Its value is checked against its reference, and each
derivative against finite differences of the one before.
"""

import functools

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.rewrite.verify.cases import Case, op_cases
from gradsmith.rewrite.verify.trials import ORDINARY, draw, is_float
from gradsmith.symbolic.ir.graph import substitute
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant_node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TupleType
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.tracer.tensor import Tensor

gs.rules()
DEFINING = {
    name: rule
    for name, op in BUILT_IN_OPS.items()
    for rule in [op.vjp_rule or next((d for d in op.decompositions if d._keeps_derivatives), None)]
    # A boundary or a pick exists only while one gradient is built.
    if rule is not None and op.differentiable and name not in ("boundary", "pick")
}
SOLVES = ["ode_flow", "ode_adjoint", "ode_crossing"]  # slow, and left to tests/fuzz/test_odes.py
# Both back ends call SciPy for these, so the native one is left to fuzz/test_special_accuracy.py.
FAMILIES = ("incomplete_vjps", "integral_vjps", "hypergeometric_vjps", "bessel_vjps")
SPECIAL = sorted(
    name
    for name, rule in DEFINING.items()
    if rule._function.__module__.endswith(FAMILIES) and not name.endswith("_derivative")
)


def grouped(names):
    return [names[start : start + 8] for start in range(0, len(names), 8)]


GROUPS = grouped(sorted(DEFINING.keys() - SOLVES - set(SPECIAL)))
# A solver finds the first operand of these from the others, so the example's inputs move instead.
GIVEN_THEIR_VALUE = ("implicit_root", "integral")
SAMPLE = [["silu", "tanh", "erf", "log1p"], ["solve", "det", "index"]]
BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.native)]


def results_of(node):
    several = isinstance(node.type, TupleType)
    results = [get.node(node, item=i) for i in range(len(node.type.items))] if several else [node]
    return [result for result in results if is_float(result.type)]


def along_a_line(name, t):
    """A scalar function of `t` that passes through the op, at a point where that is finite."""
    if name == "anchored":  # its operands cannot move apart: the last is the second, held still
        return with_value(np.sin(t + 0.3), np.cos(t + 0.3 - np.pi / 2)) ** 3
    rng = np.random.default_rng(0)
    for case in op_cases(DEFINING[name]):
        if name in GIVEN_THEIR_VALUE:
            (whole,) = substitute([case.left], case.sources)
            case = Case(whole, {x: x for x in case.inputs}, case.inputs)
        results = results_of(case.left)
        moving = [x for x in case.sources if is_float(x.type)]
        if not results or not any(x.type.size for x in moving):
            continue
        for sampler in (*ORDINARY[1:], lambda *args: -ORDINARY[1](*args)):
            values = case.sample(rng, sampler)
            if not all(np.isfinite(x).all() for x in evaluate(results, values, by_reference=True)):
                continue
            operands = {x: constant_node(value) for x, value in values.items()}
            for x in moving:
                direction = 0.25 * draw(rng, x.type)
                operands[x] = (values[x] + t * direction).astype(x.type.dtype)._node
            bent = [Tensor(x) * draw(rng, x.type) for x in substitute(results, operands)]
            return sum(np.sum(x + 0.1 * x * x).real for x in bent)
    raise AssertionError(f"no example of {name} has a finite value")


@functools.lru_cache(maxsize=1)  # the back ends take the same graph in turn
def derivatives(names, order):
    t = gs.tensor("t", (len(names),))
    chain = [np.stack([along_a_line(name, t[i]) for i, name in enumerate(names)])]
    for _ in range(order):
        chain.append(gs.gradients(np.sum(chain[-1] + 0 * t), [t])[0])
    return t, chain


@np.errstate(invalid="ignore")
def check_orders(names, order, backend):
    t, chain = derivatives(tuple(names), order)
    function = gs.function([t], chain, backend=backend)
    at = lambda step: np.array(function(np.full(len(names), step)))
    (reference,) = evaluate([chain[0]._node], {t._node: np.zeros(len(names))}, by_reference=True)
    found, h = at(0.0), 1e-3
    differences = (8 * (at(h) - at(-h)) - at(2 * h) + at(-2 * h)) / (12 * h)
    expected = np.vstack([reference, differences[:-1]])
    for i, name in enumerate(names):
        tolerance = 2e-3 if name == "cast" else 1e-6  # its example is in float32
        size = np.maximum.accumulate(np.maximum(abs(expected[:, i]), 1e-3))
        errors = abs(found[:, i] - expected[:, i]) / size
        assert (errors < tolerance).all(), f"{name}: {found[:, i]} against {expected[:, i]}"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("names", GROUPS, ids="-".join)
def test_every_op_to_order_three(names, backend):
    check_orders(names, 3, backend)


@pytest.mark.parametrize("names", grouped(SPECIAL), ids="-".join)
def test_special_functions_to_order_three(names):
    check_orders(names, 3, "numpy")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("names", SAMPLE, ids="-".join)
def test_a_sample_to_order_six(names, backend):
    check_orders(names, 6, backend)
