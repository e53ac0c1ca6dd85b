"""Users' ops, rules and custom VJPs."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import gradsmith as gs

V = np.array([0.5, -1.5, 2.0])
dawson = gs.define_op("dawson", scipy.special.dawsn)


@gs.vjp_rule(dawson)
def dawson_vjp(g, out, x):
    return g * (1 - 2 * x * out)


@gs.rule
def dawson_is_odd(x):
    return dawson(-x), -dawson(x)


def test_a_users_op_differentiates_to_any_order():
    assert_array_equal(dawson(V), scipy.special.dawsn(V))
    assert gs.jit(dawson)(V.astype("f4")).dtype == np.float32
    gs.check_grads(dawson, (V,), order=3)


def test_a_rule_applies_only_where_it_is_named():
    f = lambda x: dawson(-x) * dawson(x)
    inner = gs.jit(f, rules=[dawson_is_odd])
    assert gs.jit(f).lower(V).graph.op_counts()["dawson"] == 2
    for compiled in (inner, gs.jit(inner), gs.jit(lambda x: inner(x))):
        assert compiled.lower(V).graph.op_counts()["dawson"] == 1
        assert compiled.lower(V).rules_fired["dawson_is_odd"] >= 1
        assert_allclose(compiled(V), f(V))
    assert dawson_is_odd not in gs.rules()


def test_an_op_with_several_operands_and_results():
    split = gs.define_op(
        "split_sum",
        lambda x, y: (x.sum(), x * y),
        infer=lambda x, y: [((), x.dtype), (x.shape, x.dtype)],
    )
    gs.vjp_rule(split)(lambda g, out, x, y: (g[0] + g[1] * y, g[1] * x))
    gs.check_grads(split, (V, V + 1))


def test_a_wrong_infer_is_caught():
    with pytest.raises(gs.ShapeError, match="total"):
        gs.jit(gs.define_op("total", np.sum, elementwise=True))(V)


def test_defining_again_keeps_the_old_op_and_replaces_a_rule():
    old, new = gs.define_op("mine", np.sin), gs.define_op("mine", np.cos)
    assert gs.jit(lambda x: (old(x), new(x)))(0.0) == (0, 1)
    assert (gs.jit(old)(0.0), gs.jit(new)(0.0)) == (0, 1)
    slope = gs.grad(old)
    for factor in (2, 3):
        gs.vjp_rule(old)(lambda g, out, x: factor * g)
        assert slope(0.0) == factor


def test_bad_definitions_are_refused():
    with pytest.raises(ValueError, match="built-in"):
        gs.define_op("exp", np.exp)
    for not_elementwise in (np.sort, np.matmul, np.modf):
        with pytest.raises(TypeError, match="infer="):
            gs.define_op("mine", not_elementwise)
    with pytest.raises(TypeError, match="custom_vjp"):
        gs.vjp_rule(np.exp)


def test_built_in_rules_have_names_and_kinds():
    kinds = {rule.name: rule.kind for rule in gs.rules()}
    assert set(kinds.values()) == {"vjp", "decomposition", "algebra", "stability"}
    assert kinds["multiply_vjp"] == "vjp"


def test_custom_vjp_replaces_the_gradient():
    clipped = gs.custom_vjp(
        lambda x, limit: x, lambda g, out, x, limit: (np.clip(g, -limit, limit), None)
    )
    assert_array_equal(clipped(V, 1.0), V)
    f = lambda x, limit: np.sum(clipped(x, limit=limit) ** 2)
    assert_allclose(gs.grad(f, (0, 1))(V, 2.0)[0], [1, -2, 2])
    assert gs.grad(f, 1)(V, 2.0) == 0


def test_backward_gets_the_defaults_that_it_names():
    f = lambda x, scale=3.0: x * scale
    assert gs.grad(gs.custom_vjp(f, lambda g, out, x, scale: (-g * scale, None)))(1.0) == -3
    assert gs.value_and_grad(gs.custom_vjp(f, lambda g, out, x: (-g,)))(1.0) == (3, -1)


def test_custom_vjp_with_nested_values_to_second_order():
    f = gs.custom_vjp(
        lambda p, n: {"y": np.exp(n * p["x"]), "z": p["x"].sum()},
        lambda g, out, p, n: ({"x": g["y"] * n * out["y"] + g["z"]}, None),
    )
    gs.check_grads(f, ({"x": V}, 2))


def test_custom_vjp_may_close_over_what_is_not_differentiated():
    def f(x, w):
        return gs.custom_vjp(lambda a: a * w, lambda g, out, a: (2 * g * w,))(x)

    assert gs.grad(f)(1.0, 3.0) == 6
    with pytest.raises(gs.TraceError, match="closes over"):
        gs.grad(f, 1)(1.0, 3.0)


def test_a_backward_function_of_the_wrong_form_is_refused():
    with pytest.raises(gs.TraceError, match="tuple of 2"):
        gs.grad(gs.custom_vjp(np.add, lambda g, out, x, y: g))(1.0, 2.0)
    with pytest.raises(gs.ShapeError, match="backward gave shape"):
        gs.elementwise_grad(gs.custom_vjp(np.add, lambda g, out, x, y: (g, g)))(1.0, V)


def test_an_op_and_its_rule_see_outside_values_change():
    matrix = np.eye(3)
    product = gs.define_op("product", lambda x: matrix @ x, infer=lambda x: (x.shape, x.dtype))
    gs.vjp_rule(product)(lambda g, out, x: matrix.T @ g)
    gradient = gs.grad(lambda x: product(x) @ product(np.ones(3)))
    for entry in (0.0, 5.0):
        matrix[0, 1] = entry
        assert_allclose(gradient(V), matrix.T @ matrix.sum(axis=1))


def test_a_vjp_rule_may_use_buffers_and_branches_but_not_raise():
    huber = gs.define_op("huber", lambda x: scipy.special.huber(1.0, x), elementwise=True)
    f = lambda x: np.sum(huber(x) ** 2)

    @gs.vjp_rule(huber)
    def by_cases(g, out, x):
        slope = np.zeros(len(x))
        for i in range(len(x)):
            slope[i] = x[i] if abs(x[i]) < 1 else np.sign(x[i])
        return g * slope

    gs.check_grads(f, (V,), order=2)

    @gs.vjp_rule(huber)
    def guarded(g, out, x):
        assert x[0] < 1
        return g * x

    with pytest.raises(gs.TraceError, match="cannot assert"):
        gs.grad(f)(V)


def test_a_result_of_a_wider_kind_than_declared_is_refused():
    turn = gs.define_op("turn", lambda x: np.exp(1j * x), elementwise=True)
    with pytest.raises(TypeError, match="turn returned complex128"):
        gs.jit(lambda x: abs(turn(x)))(np.ones(2))


@pytest.mark.parametrize(
    "sides",
    [
        lambda x: (np.round(x), np.floor(x + 0.5)),
        lambda x: (np.where(x > 3, 1.0, 0.0), np.where(x >= 3, 1.0, 0.0)),
    ],
)
def test_a_rule_that_is_wrong_only_at_a_tie_is_rejected(sides):
    assert not gs.verify(gs.rule(sides)).ok
