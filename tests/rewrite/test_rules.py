"""Every registered rule is verified, wrong rules are rejected, and no op lacks a derivative."""

import numpy as np
import pytest
import scipy.special

import gradsmith as gs
from gradsmith.rewrite.lower import lower
from gradsmith.rewrite.patterns import Pattern
from gradsmith.rewrite.rule import Decomposition, Equation, Identity, VjpRule, on_reals
from gradsmith.rewrite.rules.examples import EXAMPLES, Example, tried_on
from gradsmith.rewrite.session import Session
from gradsmith.rewrite.verify.cases import rewrites
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ir.types import FLOAT
from gradsmith.symbolic.ops import activations, ufuncs
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.solving import Lowered
from gradsmith.symbolic.scipy_api import scipy_special_families

RULES = {rule.name: rule for rule in gs.rules()}


@pytest.mark.parametrize("name", RULES)
def test_built_in_rule(name, monkeypatch):
    # A proof is no part of `ok`, and takes as long as the trials. fuzz/test_proofs.py tries all.
    monkeypatch.setattr("gradsmith.rewrite.verify.prove", lambda rule: False)
    verdict = gs.verify(RULES[name])
    assert verdict.ok, verdict.counterexample


@pytest.mark.parametrize("name", ["multiply_vjp", "sin_vjp", "tanh_vjp", "silu_is_gated"])
def test_scalar_identities_are_proved(name):
    assert gs.verify(RULES[name]).proved


def assert_rejected(rule):
    verdict = gs.verify(rule)
    assert (verdict.ok, verdict.proved) == (False, False)
    return verdict.counterexample


def test_a_users_elementwise_op():
    dawson = gs.define_op("dawson", scipy.special.dawsn)
    right = gs.vjp_rule(dawson)(lambda g, out, x: g * (1 - 2 * x * out))
    flipped = gs.vjp_rule(dawson)(lambda g, out, x: g * (1 + 2 * x * out))
    assert gs.verify(right).ok
    assert "finite differences" in assert_rejected(flipped)
    assert gs.verify(gs.rule(lambda x: (dawson(-x), -dawson(x)))).ok
    assert_rejected(gs.rule(lambda x: (dawson(-x), dawson(x))))


@pytest.mark.parametrize(
    ("backward", "ok"),
    [
        (lambda g, out, a, b: (g @ b.T, a.T @ g), True),
        (lambda g, out, a, b: (g @ b.T, a @ g), False),
        (lambda g, out, a, b: (g @ b.T, None), False),
        (lambda g, out, a, b: (out @ b.T, a.T @ out), False),
    ],
)
def test_a_users_op_on_matrices(backward, ok):
    def infer(a, b):
        (rows, _), (_, columns) = a.shape, b.shape
        return (rows, columns), a.dtype

    product = gs.define_op("product", np.matmul, infer=infer)
    assert gs.verify(gs.vjp_rule(product)(backward)).ok is ok


@pytest.mark.parametrize(
    ("sides", "proved"),
    [
        (lambda x: (x + x, 2 * x), True),
        (lambda x: (np.sin(x) ** 2 + np.cos(x) ** 2, 1), True),
        (lambda x, y: (np.exp(x) * np.exp(y), np.exp(x + y)), True),
        (lambda a, b: ((a @ b).T, b.T @ a.T), False),
        (lambda a, b: (np.trace(a @ b), np.sum(a * b.T)), False),
    ],
)
def test_true_identities_pass(sides, proved):
    verdict = gs.verify(gs.rule(sides))
    assert (verdict.ok, verdict.proved, verdict.counterexample) == (True, proved, None)


@pytest.mark.parametrize(
    "sides",
    [
        lambda x: (np.sqrt(x * x), x),
        lambda x: (np.sin(-x), np.sin(x)),
        lambda x: (x / x, 1),
        lambda x: (np.exp(np.log(x)), x),
        lambda x: (np.log1p(x), np.log(1 + x)),
        lambda x, y: (np.exp(x + y), np.exp(x) * np.exp(y)),
        lambda a, b: ((a @ b).T, a.T @ b.T),
        lambda a, b: (np.trace(a @ b), np.sum(a * b)),
        lambda x: (np.sum(x), np.max(x)),
    ],
)
def test_false_identities_are_rejected(sides):
    assert "x0 = " in assert_rejected(gs.rule(sides))


det, inv, slogdet, cholesky = np.linalg.det, np.linalg.inv, np.linalg.slogdet, np.linalg.cholesky


@pytest.mark.parametrize(
    "sides",
    [
        lambda a: (np.log(det(a)), slogdet(a)[1]),
        lambda a: (slogdet(a)[1], np.log(det(a))),
        lambda a: (det(a), np.exp(slogdet(a)[1])),
        lambda a: (np.sqrt(det(a)), np.exp(slogdet(a)[1] / 2)),
        lambda a: (det(a), np.prod(np.linalg.svdvals(a), axis=-1)),
        lambda a: (det(-a), -det(a)),
        lambda a: (inv(a).T, inv(a)),
        lambda a: (cholesky(a) @ cholesky(a).T, a),
        lambda a: (2 * np.sum(np.log(np.diag(cholesky(a + a.T)))), slogdet(a + a.T)[1]),
        lambda a: (np.sum(np.linalg.eigvalsh(a) ** 2), np.sum(a * a)),
        lambda x: (np.sum(np.log(x)), np.log(np.prod(x))),
        lambda x: (np.sum(np.sqrt(x) ** 2), np.sum(x)),
        lambda x: (np.exp(np.log(np.sum(x))), np.sum(x)),
    ],
)
def test_identities_of_friendly_operands_only_are_rejected(sides):
    assert "x0 = " in assert_rejected(gs.rule(sides))


@pytest.mark.parametrize(
    "sides",
    [
        lambda a: (np.log(abs(det(a))), slogdet(a)[1]),
        lambda a: (det(a.T), det(a)),
        lambda a: (inv(a).T, inv(a.T)),
        lambda a: (inv(inv(a)), a),
        lambda a: (np.sum(np.log(a).T), np.sum(np.log(a))),
    ],
)
def test_identities_of_all_matrices_pass(sides):
    verdict = gs.verify(gs.rule(sides))
    assert verdict.ok, verdict.counterexample


log_cosh, stop = activations.log_cosh, gs.stop_gradient


def as_stability_rule(left, right):
    return Equation(lambda x: (left(x), right(x)), "stability", one_way=True)


def log_of_cosh(x):
    return np.log(np.cosh(x))


@pytest.mark.parametrize(
    ("left", "right", "order"),
    [
        (log_of_cosh, lambda x: stop(log_cosh(x)), "first"),
        (log_of_cosh, lambda x: log_cosh(x) / 2 + stop(log_cosh(x)) / 2, "first"),
        (log_of_cosh, lambda x: log_cosh(np.where(x < 0, stop(x), x)), "first"),
        (log_of_cosh, lambda x: log_cosh(np.where(x > 30, stop(x), x)), "first"),
        (np.sin, lambda x: stop(np.sin(x)) + stop(np.cos(x)) * (x - stop(x)), "second"),
        (np.sin, lambda x: np.where(x == 0, stop(x), np.sin(x)), "first"),
        (np.sin, lambda x: np.sin(np.where((x > 50) & (x < 50.5), stop(x), x)), "first"),
        (np.exp, lambda x: np.exp(np.where(x < -200, stop(x), x)), "first"),
        (lambda x: np.sin(x) / x, lambda x: np.where(x == 0, 1, np.sin(x) / x), "second"),
        (log_of_cosh, lambda x: log_cosh(abs(x)), "second"),
        (lambda x: x * stop(x), lambda x: x * x, "first"),
        (lambda x: np.sum(x * x), lambda x: np.sum(x * stop(x)), "first"),
    ],
)
def test_a_stability_rule_must_keep_the_derivatives(left, right, order):
    assert f"{order} derivative" in assert_rejected(as_stability_rule(left, right))


def test_a_stability_rule_may_not_invert_a_singular_matrix():
    assert "LinAlgError" in assert_rejected(as_stability_rule(inv, np.linalg.pinv))


def test_any_identity_must_keep_the_derivatives():
    assert gs.verify(gs.rule(lambda x: (log_of_cosh(x), log_cosh(x)))).ok
    stopped = gs.rule(lambda x: (log_of_cosh(x), stop(log_cosh(x))))
    assert "first derivative" in assert_rejected(stopped)


def test_only_a_stability_rule_needs_a_right_side_with_a_vjp():
    sine = gs.define_op("sine", np.sin)
    assert gs.verify(gs.rule(lambda x: (np.sin(x), sine(x)))).ok
    assert "no VJP" in assert_rejected(as_stability_rule(np.sin, sine))


@pytest.mark.parametrize(
    ("op", "backward"),
    [
        (ufuncs.tanh, lambda g, out, x: g * (1 - out**2)),
        (activations.sigmoid, lambda g, out, x: g * out * (1 - out)),
        (ufuncs.expm1, lambda g, out, x: g * (out + 1)),
        (ew.divide, lambda g, out, x, y: (g / y, -g * x / (y * y))),
        (ufuncs.power, lambda g, out, x, y: (g * y * out / x, g * out * np.log(x))),
    ],
)
def test_textbook_formulas_fail_at_extremes(op, backward):
    assert "mpmath" in assert_rejected(VjpRule(backward, op))


def test_an_exact_rule_must_keep_what_is_not_finite():
    sides = lambda x: (x - x, 0)
    for reorders in (False, True):
        rule = Equation(sides, "algebra", reorders=reorders)
        rule._built_in = True
        assert gs.verify(rule).ok is reorders


@pytest.mark.parametrize(
    ("op", "parts"),
    [
        (activations.relu, lambda x: np.maximum(x, 0)),
        (activations.softplus, lambda x: np.maximum(x, 0) * (x != 0) + np.log1p(np.exp(-abs(x)))),
    ],
)
def test_a_decomposition_may_not_claim_derivatives_that_it_changes(op, parts):
    on_vectors = tried_on(op, "i", dtype=float)
    assert gs.verify(on_vectors(Decomposition(parts, op, False))).ok
    assert "gradient" in assert_rejected(on_vectors(Decomposition(parts, op, True)))


def test_a_rule_that_never_applies_is_not_ok():
    rule = Identity(lambda match, x: None, "algebra", ["sin(x)"])
    assert "no trial" in assert_rejected(rule)


def test_verify_takes_only_rules():
    with pytest.raises(TypeError, match="check_grads"):
        gs.verify(np.sin)


# Ops that rightly have no derivative, beside the elementwise ones that give no floats.
WITHOUT_GRADIENT = {
    "leaves": "variable parameter constant known_zeros size_value arange",
    "the engine's own": "get pack vjp tape_sum stop_gradient check",
    "booleans": "any all",
    "positions": "argmax argmin argsort argpartition partition_order searchsorted flatnonzero",
    "constant between jumps": "spacing",
    "of integers alone": "permutation entry_rows dense_rank equal_ranges range_pairs",
    "an arbitrary choice": "basis",
    "a search, whose solution gets its derivatives from another op": "solver_call",
    "the same, for ODEs": "solve_ivp odeint tape_rows ode_pieces",
    "standard draws, which are shifted and scaled afterwards": "draw seeded_state",
    "values that `with_value` pairs with a formula": (
        "cdist density eigenvectors interp lstsq solveh_banded"
    ),
    "the same, from scipy.special": " ".join(scipy_special_families.VALUES),
}


def gives_floats(op):
    for count in (1, 2, 3, 4):
        for kinds in ([np.dtype(float)] * count, [np.dtype(float)] * (count - 1) + [np.dtype(int)]):
            try:
                if op.resolve(*kinds)[-1].kind in "fc":
                    return True
            except (TypeError, ValueError):
                continue
    return False


def test_no_float_op_lacks_a_derivative():
    exempt = " ".join(WITHOUT_GRADIENT.values()).split()
    lacking = [
        name
        for name, op in BUILT_IN_OPS.items()
        if not (op.differentiable and op.vjp_rule)
        and not (op.differentiable and any(rule._keeps_derivatives for rule in op.decompositions))
        # Lowering and the back ends make some ops, after all differentiation.
        and not (isinstance(op, Lowered) or op.infer.__module__.startswith("gradsmith.backends"))
        and (not isinstance(op, ew.Elementwise) or gives_floats(op))
    ]
    assert sorted(set(lacking) - set(exempt)) == []


def fired_on_a_log_of_softmax():
    f = gs.jit(lambda x: np.log(scipy.special.softmax(x, axis=1)))
    return f.lower(np.ones((2, 3))).rules_fired


def test_editing_an_example_changes_verification_and_not_matching(monkeypatch):
    rule = RULES["log_of_softmax"]
    before = fired_on_a_log_of_softmax()
    assert rule.name in before
    monkeypatch.setitem(EXAMPLES, rule, [Example(lambda x: np.log(np.cos(x)), "ij")])
    monkeypatch.delitem(vars(rule), "_patterns")  # so that nothing remembered is used
    assert fired_on_a_log_of_softmax() == before
    assert rule.name not in gs.jit(lambda x: np.log(np.cos(x))).lower(np.ones((2, 3))).rules_fired
    assert "matches none of its patterns" in assert_rejected(rule)


@pytest.mark.parametrize("name", [name for name, r in RULES.items() if type(r) is Identity])
def test_every_pattern_is_tried(name):
    rule = RULES[name]
    lefts = [case.left for case, _, _ in rewrites(rule)]
    for text, pattern in zip(rule._texts, rule._patterns, strict=True):
        assert any(map(pattern.match, lefts)), text


def test_a_pattern_that_needs_attributes_needs_an_example():
    rule = Identity(lambda match, x: x, "algebra", ["transpose(transpose(x))"])
    assert "axes" in assert_rejected(rule)


def test_a_rule_applies_only_where_its_guards_hold():
    def sine_is_odd(match, x):
        return -ufuncs.sin(x)

    rule = Identity(sine_is_odd, "algebra", ["sin(-x)"], when=[on_reals])
    for dtype, applies in ((float, True), (complex, False)):
        with Session(rules=(rule,)) as session:
            x = new_variable("x", FLOAT.with_dtype(dtype))
            lower([ufuncs.sin.node(ew.negative.node(x))], lambda signature: 1)
        assert ("sine_is_odd" in session.rules_fired) is applies


@pytest.mark.parametrize("text", ["x ** y", "2 * x", "sum(x, axes=y)", "x[y]"])
def test_a_pattern_holds_only_ops_and_variables(text):
    with pytest.raises(ValueError, match="cannot hold"):
        Pattern.parse(text, [])
