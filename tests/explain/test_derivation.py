"""`explain().derivation()`, and the rules in the table of alternatives."""

# ruff: noqa: RUF001  (the signs of mathematics are meant)

import re

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.explain.pullback import differentiated, pullback
from gradsmith.symbolic.ir.interpreter import evaluate
from tests.symbolic import matrix_models as models

RNG = np.random.default_rng(0)


def chain(w, a, v):
    return np.sum(np.sin(a @ w @ v))


def looped(x):
    for _ in range(30):
        x = x + 0.1 * np.sin(x) if x > 0 else x * x
    return x


def quotient(x):
    return np.sum(np.exp(x) / np.sum(np.exp(x)) * np.sqrt(x * x + 1))


CASES = {
    **{
        model.__name__: (gs.value_and_grad(model), models.arrays_for(model))
        for model in (models.cross_entropy, models.gaussian_process, models.with_intercept)
    },
    "chain": (gs.grad(chain), [RNG.normal(size=(30,) * n) / 5 for n in (2, 2, 1)]),
    "loop": (gs.grad(looped), [np.float64(0.7)]),
    "analyses": (gs.grad(quotient), [RNG.normal(size=3)]),
    "second order": (gs.grad(gs.grad(gs.nn.silu)), [np.float64(0.3)]),
}


def values_for(step, arguments):
    local = [np.full(x.shape, 0.6).astype(x.dtype) for x in step.inputs[len(arguments) :]]
    return {x._node: value for x, value in zip(step.inputs, [*arguments, *local], strict=True)}


def pulled_back_by_differences(node, values):
    """The left side of a VJP rule, with no use of that rule."""
    signature = differentiated(node.operands, node.attrs.of, node.attrs.its, node.attrs.request)
    position = node.attrs.operand
    *operands, _, seed = evaluate(node.operands, values)
    x = np.asarray(operands[position])

    def weighted(step):
        moved = [*operands[:position], x + step, *operands[position + 1 :]]
        return np.sum(seed * evaluate([signature], dict(zip(signature.operands, moved)))[0])

    direction = RNG.normal(size=x.shape)
    return direction, (weighted(1e-6 * direction) - weighted(-1e-6 * direction)) / 2e-6


@pytest.mark.parametrize("name", CASES)
def test_both_sides_of_each_step_are_equal(name):
    function, arguments = CASES[name]
    lowered = function.lower(*arguments)
    report = lowered.explain()
    derivation = report.derivation()
    assert any(step.rule.endswith("_vjp") for step in derivation)
    for step in derivation:
        assert step.rule in lowered.rules_fired or step.rule in str(report)
        values, node = values_for(step, arguments), step.before._node
        before, after = evaluate([node, step.after._node], values)
        np.testing.assert_allclose(before, after, rtol=1e-9, atol=1e-12, err_msg=str(step))
        if (
            node.op is pullback
            and hasattr(node.operands[-2].type, "shape")
            and len(node.attrs.request.given) == 1
        ):
            direction, slope = pulled_back_by_differences(node, values)
            assert np.sum(after * direction) == pytest.approx(slope, rel=1e-5, abs=1e-7), step
    assert [x._node for x in derivation.result] == list(lowered.graph._outputs)
    assert all(step.rule in str(derivation) for step in derivation)


def test_the_steps_go_from_the_function_through_stabilising_and_algebra():
    arguments = models.arrays_for(models.logistic)
    derivation = gs.grad(models.logistic).lower(*arguments).explain().derivation()
    rules = [step.rule for step in derivation]
    story = ["log_of_one_plus_exp", "softplus_vjp", "contract_vjp", "unit_factors_vanish"]
    assert sorted(story, key=rules.index) == story
    assert gs.function(derivation.inputs, derivation.written)(*arguments) == [
        pytest.approx(models.logistic(*arguments))
    ]
    assert "log1p(exp(Xw))  →  softplus(Xw)" in str(derivation)
    assert r"\frac{\partial" in derivation._repr_latex_()
    step = derivation[rules.index("contract_vjp")]
    for side in gs.function(step.inputs, [step.before, step.after])(*arguments):
        np.testing.assert_allclose(side, models.differences(models.logistic, arguments, 0))
    assert gs.to_sympy(step.before) == gs.to_sympy(step.after)


def test_rules_that_matched_to_no_end_are_no_steps():
    lowered = gs.jit(lambda v, a, b: v @ a @ b).lower(np.ones(30), np.eye(30), np.eye(30))
    assert lowered.rules_fired
    assert not lowered.explain().derivation()


def test_a_users_rule_is_a_step_under_its_own_name():
    @gs.rule(stability=True)
    def half_angle(x):
        return 1 - np.cos(x), 2 * np.sin(x / 2) ** 2

    lowered = gs.grad(lambda x: np.exp(1 - np.cos(x)), rules=[half_angle]).lower(0.5)
    step = lowered.explain().derivation()[0]
    assert str(step) == "half_angle: 1 − cos(x)  →  2 sin(x/2)²"


def test_a_step_on_a_size_that_is_known_only_at_run_time():
    x = np.array([1.0, -2.0, 3.0])
    step = gs.grad(lambda x: np.sum(x[x > 0])).lower(x).explain().derivation()[0]
    assert gs.function(step.inputs, step.before)(x).tolist() == [1, 1]


def test_a_symbolic_gradient_is_derived_in_the_users_own_tensors():
    x = gs.tensor("x", ("n",))
    (slope,) = gs.gradients(np.sum(np.sin(x)), [x])
    derivation = gs.function([x], gs.gradients(slope, [x])).lower().explain().derivation()
    steps = {step.rule: step for step in derivation}
    assert list(steps).index("sin_vjp") < list(steps).index("cos_vjp")
    assert gs.function([x], steps["sin_vjp"].before)([0.0, np.pi]) == pytest.approx([1, -1])


def test_each_alternative_has_its_rule_and_only_names_that_are_defined():
    function, arguments = CASES["chain"]
    lowered = function.lower(*arguments)
    (egraph,) = lowered.explain().egraphs()
    table, others = str(egraph), egraph.alternatives()
    mentioned = set(re.findall(r"v\d+", table + " ".join(item.other for item in others)))
    assert mentioned == set(re.findall(r"^(v\d+) =", table, re.MULTILINE))
    assert ("(aw)v", "as written") in [(item.formula, item.rule) for item in others]
    made = {item.rule for item in others} - {"as written"}
    assert made
    assert made <= set(lowered.rules_fired)
