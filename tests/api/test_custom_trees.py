"""Plain objects, registered classes and dict subclasses, as arguments and results."""

import collections
import types

import numpy as np
import pytest

import gradsmith as gs

X = np.array([1.0, 2.0])


class Layer:
    def __init__(self, w, b):
        self.w, self.b, self.name, self.power, self.act = w, b, "layer", 2, np.tanh

    def __call__(self, x):
        return self.w * x**self.power + self.b


class Net:
    def __init__(self, *layers):
        self.layers = list(layers)


def output(net):
    return np.sum(net.layers[0](X) * net.layers[1](X))


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
def test_the_gradient_for_a_plain_object_is_a_copy(backend):
    net, slope = Net(Layer(X + 1, 0.5), Layer(X - 3, 2.0)), gs.grad(output, backend=backend)
    for b in (0.5, 0.7, 0.9):
        net.layers[0].b = b
        first, second = slope(net).layers
        assert (type(first), first.name, first.power) == (Layer, "layer", 2)
        np.testing.assert_allclose(first.w, X**2 * net.layers[1](X))
        np.testing.assert_allclose(second.b, net.layers[0](X).sum())
        assert net.layers[0].b == b
    assert slope.cache_info().misses == 1


def test_other_derivatives_for_a_plain_object():
    def f(p):
        return p.a**2 * p.b

    point, direction = types.SimpleNamespace(a=3.0, b=5.0), types.SimpleNamespace(a=1.0, b=2.0)
    hessian = gs.hessian(f)(point)
    assert (hessian.a.a, hessian.a.b, hessian.b.b) == (10, 6, 0)
    assert vars(gs.vjp(f, point)[1](2.0)[0]) == {"a": 60, "b": 18}
    for b in (2.0, 4.0):
        direction.b = b
        assert gs.jvp(f, (point,), (direction,))[1] == 30 + 9 * b
        assert vars(gs.hvp(f)(point, direction)) == {"a": 10 + 6 * b, "b": 6}
    each = gs.vmap(gs.grad(lambda p, x: f(p) * x), in_axes=(None, 0))(point, X)
    np.testing.assert_allclose(each.a, 30 * X)


def test_a_new_attribute_gets_a_gradient():
    point, slope = types.SimpleNamespace(a=3.0), gs.grad(lambda p: p.a**2)
    assert vars(slope(point)) == {"a": 6}
    point.b = 1.0
    assert vars(slope(point)) == {"a": 6, "b": 0}


def test_an_object_beside_a_float_stays_static():
    settings = types.SimpleNamespace(end=1.0, step=0.25)
    slope = gs.grad(lambda p: p[0] * len(range(int(p[1].end / p[1].step))))
    assert slope((2.0, settings)) == (4.0, None)


def test_an_update_to_the_differentiated_copy_is_reported():
    def f(p):
        p.last = p.a**2
        return p.last

    with pytest.warns(gs.AccuracyWarning, match="SimpleNamespace.last"):
        assert gs.grad(f)(types.SimpleNamespace(a=3.0)).a == 6


@pytest.mark.parametrize("link", [lambda x: x, lambda x: x.__call__, lambda x: lambda: x.w])
def test_an_object_that_leads_back_to_itself_is_refused(link):
    layer = Layer(X, 1.0)
    layer.link = link(layer)
    with pytest.raises(TypeError, match="register_tree"):
        gs.grad(lambda m: m.b)(layer)


class Spring:
    def __init__(self, stiffness, power):
        self.stiffness, self.power = stiffness, power


gs.register_tree(
    Spring, lambda s: ([s.stiffness], {"power": s.power}), lambda aux, parts: Spring(*parts, **aux)
)


def energy(spring):
    return np.sum(spring.stiffness**spring.power)


def test_a_registered_class():
    for power in (2, 3, 2):
        gradient = gs.grad(energy)(Spring(X, power))
        assert (type(gradient), gradient.power) == (Spring, power)
        np.testing.assert_allclose(gradient.stiffness, power * X ** (power - 1))
    np.testing.assert_allclose(gs.vmap(energy)(Spring(X, 2)), X**2)
    np.testing.assert_allclose(gs.tree_map(np.add, Spring(X, 2), Spring(X, 2)).stiffness, 2 * X)
    assert gs.jit(lambda x: Spring(2 * x, 4))(1.0).stiffness == 2
    with pytest.raises(ValueError, match="same nesting"):
        gs.tree_map(np.add, Spring(X, 2), Spring(X, 3))


class Params(dict):
    def __init__(self, label, **items):
        super().__init__(**items)
        self.label = label

    def __getattr__(self, name):
        if name in self:
            return self[name]
        raise AttributeError(name)


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@pytest.mark.parametrize(
    "make",
    [
        lambda w: Params("p", w=w),
        lambda w: OwnDict(w=w),
        lambda w: collections.defaultdict(float, w=w),
        lambda w: collections.Counter(w=w),
    ],
)
def test_dict_subclasses(make):
    for w in (3.0, 4.0):
        gradient = gs.grad(lambda p: p["w"] ** 2)(make(w))
        assert (type(gradient), dict(gradient)) == (type(make(w)), {"w": 2 * w})
        assert getattr(gradient, "__dict__", {}).keys() == getattr(make(w), "__dict__", {}).keys()
        assert gs.jit(make)(w) == make(w)
    assert gs.grad(lambda p: p.w**2)(Params("p", w=3.0)).label == "p"


def test_outside_trees_are_read_on_each_call():
    spring, params = Spring(X.copy(), 2), Params("p", w=1.0)
    f = gs.jit(lambda x: x * gs.grad(energy)(spring).stiffness * gs.flatten(params)[0][0])
    np.testing.assert_allclose(f(1.0), 2 * X)
    spring.stiffness, params["w"] = 3 * X, 2.0
    np.testing.assert_allclose(f(1.0), 12 * X)
    spring.power = 1
    np.testing.assert_allclose(f(1.0), 2)


def test_bad_registrations_and_saving(tmp_path):
    with pytest.raises(ValueError, match="already"):
        gs.register_tree(Spring, vars, vars)
    with pytest.raises(TypeError, match="needs a class"):
        gs.register_tree(Spring(X, 2), vars, vars)
    with pytest.raises(TypeError, match="holds an array"):
        gs.grad(energy)(Spring(X, X))
    with pytest.raises(gs.GradsmithError, match="the class Spring"):
        gs.jit(energy).lower(Spring(X, 2)).save(tmp_path / "energy.py")
