"""Random draws give the plain function's numbers, and leave its generator as it would."""

import copy
import pickle
import runpy
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradsmith as gs

BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.native)]
X = np.array([0.7, 1.3, 0.4])
COV = np.array([[2.0, 0.3, 0.0], [0.3, 1.0, 0.1], [0.0, 0.1, 0.5]])


def assert_same_state(one, other):
    for draw in (lambda rng: rng.standard_normal(), lambda rng: rng.bytes(4)):
        assert draw(copy.deepcopy(one)) == draw(copy.deepcopy(other))


def assert_draws_alike(f, make=np.random.default_rng, points=(X, 2 * X, X), **options):
    ours, theirs, compiled = make(5), make(5), gs.jit(f, **options)
    compiled.cache_clear()
    for x in points:
        for found, expected in zip(compiled(x, ours), f(x, theirs), strict=True):
            assert (found.shape, found.dtype) == (np.shape(expected), np.asarray(expected).dtype)
            assert_allclose(found, expected, rtol=1e-6 if found.dtype == np.float32 else 1e-12)
        assert_same_state(ours, theirs)
    return compiled


def differences(f, x, rng):
    def at(point):
        return f(point, copy.deepcopy(rng))

    return [(at(x + h) - at(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))]


def reparameterised(x, rng):
    shuffled = 2 * x
    rng.shuffle(shuffled)
    return [
        rng.normal(x, x[0]), rng.normal(x[1], size=(2, 1)), rng.uniform(-x, x[2], (2, 3)),
        rng.exponential(x), rng.lognormal(x, 0.3), rng.laplace(x, x), rng.logistic(x[0], x),
        rng.gumbel(x, x[1]), rng.rayleigh(x), rng.gamma(2.5, x), rng.permutation(x), shuffled,
        rng.choice(x, 2, replace=False), rng.choice(x, p=[0.2, 0.3, 0.5]), rng.normal(),
        rng.multivariate_normal(x, COV, 2), x * (rng.random(3) < 0.5),
    ]  # fmt: skip


def others(x, rng):
    p = x / x.sum()
    return [
        rng.beta(x, 2), rng.chisquare(x), rng.f(x, 3.0), rng.noncentral_chisquare(x, 1),
        rng.noncentral_f(x, 2, 1), rng.pareto(x), rng.power(x), rng.weibull(x), rng.wald(x, 1),
        rng.vonmises(x, 1), rng.triangular(0, p, 1), rng.dirichlet(x, 2), rng.standard_t(x),
        rng.standard_cauchy(2), rng.standard_exponential(), rng.binomial(5, p), rng.poisson(x[0]),
        rng.negative_binomial(3, p), rng.geometric(p), rng.zipf(1 + x), rng.logseries(p),
        rng.hypergeometric(5, 4, 3, size=2), rng.multinomial(7, p, size=2), rng.choice(3, p=p),
        rng.choice(9, (2, 2), replace=False), rng.permutation(5), rng.permutation(np.outer(x, p)),
        rng.gamma(x), rng.random(()), rng.standard_normal((0, 2)), np.float32(2) * rng.random(),
    ]  # fmt: skip


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("f", [reparameterised, others])
def test_every_distribution_gives_numpys_numbers(f, make):
    assert assert_draws_alike(f, make).cache_info().currsize <= 2


@pytest.mark.parametrize("bits", ["PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_the_methods_of_a_generator_on_each_bit_generator(bits):
    def f(x, rng):
        out = np.empty(3)
        rng.standard_normal(out=out)
        small = rng.integers(5, dtype=np.int8), rng.random(3, dtype=np.float32)
        correlated = rng.multivariate_normal(x, COV * x[0], 2, method="cholesky")
        return out, *small, rng.integers(1, [4, 9], endpoint=True), correlated

    assert_draws_alike(f, lambda seed: np.random.Generator(getattr(np.random, bits)(seed)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_location_and_scale_have_gradients(backend):
    def f(x, rng):
        total = np.sum(rng.multivariate_normal(x, COV + np.diag(x), method="cholesky") ** 2)
        return total + sum(np.sum(np.sin(part)) for part in reparameterised(x, rng))

    rng = np.random.default_rng(1)
    expected = differences(f, X, rng)
    assert_allclose(gs.grad(f, backend=backend)(X, rng), expected, rtol=1e-5)


def walk(x, rng):
    rng.random()
    steps = 0
    while x @ x < 40:
        if rng.random() < 0.5:
            x = x + rng.normal(0.3, np.abs(x[0]) + 0.1, 3)
        steps += 1
    for _ in range(20):
        x = np.sin(x) + rng.normal(size=3)
    return x, steps


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_in_branches_and_loops_stay_in_them(backend):
    compiled = assert_draws_alike(walk, backend=backend)
    counts = compiled.lower(X, np.random.default_rng(0)).graph.op_counts()
    assert (counts["while_loop"], counts["scan"], compiled.cache_info().currsize) == (1, 1, 1)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rng: np.vectorize(lambda v: v + rng.normal())(x),
        lambda x, rng: np.vectorize(lambda v: v + rng.normal(), cache=True)(x),
        lambda x, rng: sum(v * rng.normal() for v in x if v > 1),
        lambda x, rng: x * any(rng.random() < v - 0.5 for v in x),
        lambda x, rng: x * all(v < 1 and rng.random() < 2 for v in x),
        lambda x, rng: x * all(rng.random() > v - 1 for v in x),
        lambda x, rng: np.random.RandomState((9 * x[:1]).astype(int)).rand(),
        lambda x, rng: x * (x[0] > 1 and rng.random() < 2),
        lambda x, rng: x * (1 < x[0] < 1 + rng.random()),
        lambda x, rng: max(x, key=lambda v: rng.random()),
        lambda x, rng: np.array(sorted(x, key=lambda v: rng.random())),
        lambda x, rng: np.piecewise(x, [x > 1], [lambda v: v + rng.random(v.shape), 0]),
        lambda x, rng: np.apply_along_axis(lambda v: v + rng.normal(), 0, np.outer(x, x)),
        lambda x, rng: gs.scan(lambda total, v: (total + rng.normal(v), total), 0.0, x)[1],
    ],
)
def test_a_function_is_called_as_often_as_python_would_call_it(f):
    assert_draws_alike(lambda x, rng: [f(x, rng)])


def test_a_handler_catches_a_bad_parameter():
    def f(x, rng):
        try:
            return [rng.beta(x[0] - 1, 1.0), rng.normal(0, x[2] - 1)]
        except ValueError:
            return [rng.random(), x]

    assert_draws_alike(f, points=(X, 2 * X, 3 * X, X))


def test_a_generator_is_found_wherever_it_is():
    class Model:
        rng = np.random.default_rng(0)

    closed, normal = np.random.RandomState(1), np.random.default_rng(2).normal

    def f(x, model):
        old = np.random.randn(3) + np.random.rand() + np.random.randint(9) + np.random.ranf()
        return x * model.rng.normal() + closed.randn(3) + normal(x) + old

    def run(function):
        nonlocal closed, normal
        Model.rng, closed = np.random.default_rng(0), np.random.RandomState(1)
        normal = np.random.default_rng(2).normal
        np.random.seed(3)
        return [function(X, Model()) for _ in range(3)]

    compiled = gs.jit(f)
    assert_allclose(run(compiled), run(f))
    assert compiled.cache_info().misses == 1


def test_two_arguments_may_be_one_generator():
    f = lambda a, b: np.array([a.normal(), b.normal(), a.normal()])
    compiled, make = gs.jit(f), np.random.default_rng
    for pair in [(make(0), make(1)), (make(0),) * 2, (make(2), make(3))]:
        expected = f(*copy.deepcopy(pair))
        assert_array_equal(compiled(*pair), expected)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_seed_may_change_without_compiling_again(make):
    f = lambda x, seed: walk(x, make(seed))[0]
    compiled = gs.jit(f)
    compiled.cache_clear()
    for seed in range(6):
        assert_allclose(compiled(X, seed), f(X, seed))
    assert compiled.cache_info().misses == 3


def test_seeding_the_global_generator_happens_on_every_call():
    def f(x):
        np.random.seed(4)
        return np.random.normal(x)

    expected = f(X), np.random.rand()
    for _ in range(2):
        assert_allclose(gs.jit(f)(X), expected[0])
        assert np.random.rand() == expected[1]


def test_a_generator_seeded_inside_still_does_all_that_it_can():
    from scipy import stats

    def f(x):
        rng, names = np.random.default_rng(0), ["a", "bb", "ccc"]
        rng.shuffle(names)
        noise = stats.t.rvs(3, size=3, random_state=rng) + rng.spawn(1)[0].normal(x)
        return x * len(names[0]) + noise + copy.deepcopy(rng).normal() + rng.normal(x)

    assert_allclose(gs.jit(f)(X), f(X))


def test_an_unseeded_generator_gives_new_numbers():
    compiled = gs.jit(lambda x: x + np.random.default_rng().normal())
    assert len({compiled(0.0) for _ in range(5)}) == 5
    assert compiled.cache_info().misses == 1


def in_a_loop(x, rng):
    count = 0
    for _ in range(20):
        count += rng.poisson(x[0])
    return count * x[1]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rng: rng.gamma(x).sum(),
        lambda x, rng: rng.poisson(x) @ x,
        lambda x, rng: x[rng.choice(3, p=x / x.sum())],
        lambda x, rng: rng.multivariate_normal(X, np.diag(x)).sum(),
        in_a_loop,
    ],
)
def test_a_gradient_that_a_draw_cannot_give_is_refused(f):
    rng = np.random.default_rng(0)
    with pytest.raises(gs.MissingGradientError, match="stop_gradient"):
        gs.grad(f)(X, rng)
    assert_same_state(rng, np.random.default_rng(0))


def test_a_distribution_can_be_held_fixed():
    gradient = gs.grad(lambda x, rng: rng.poisson(gs.stop_gradient(9 * x)) @ x)
    expected = np.random.default_rng(0).poisson(9 * X)
    assert_array_equal(gradient(X, np.random.default_rng(0)), expected)


def test_a_pullback_keeps_the_noise_of_its_call():
    rng, noise = np.random.default_rng(0), np.random.default_rng(0).normal(size=4)
    out, pullback = gs.vjp(lambda x: x * rng.normal(size=3), X)
    assert_allclose([out / X, *pullback(np.ones(3)), *pullback(np.ones(3))], [noise[:3]] * 3)
    assert rng.normal() == noise[3]


def test_a_call_that_takes_a_new_path_draws_once():
    def f(x, rng):
        regime = "up" if rng.normal() > 0 else "down"
        return [rng.normal(x) if regime == "up" else rng.random(2)]

    assert assert_draws_alike(f, points=[X] * 12).cache_info().currsize == 2


def test_a_call_that_raises_uses_up_the_draws_that_led_there():
    def f(x, rng):
        u = rng.random()
        assert u < x
        return rng.normal(u)

    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    for function, rng in [(gs.jit(f), ours), (f, theirs)]:
        with pytest.raises(AssertionError):
            function(0.0, rng)
    assert_same_state(ours, theirs)
    with pytest.raises(ValueError, match="scale < 0"):
        gs.jit(lambda x, rng: rng.normal(0, x))(-1.0, ours)


def test_threads_that_share_a_generator_get_different_numbers():
    rng, found = np.random.default_rng(0), []
    compiled = gs.jit(lambda: rng.random(20_000)[0])
    work = lambda: found.extend([compiled() for _ in range(20)])
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(found) == sorted(np.random.default_rng(0).random((60, 20_000))[:, 0])


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rng: gs.vmap(lambda v: v + rng.normal())(x),
        lambda x, rng: x * len(rng.choice(["a", "bb"])),
        lambda x, rng: x * rng.spawn(1)[0].normal(),
        lambda x, rng: x * rng.bit_generator.random_raw(),
        lambda x, rng: x * np.random.Generator.normal(rng),
    ],
)
def test_what_cannot_be_drawn_on_every_call_is_refused(f):
    with pytest.raises(gs.TraceError, match="random"):
        gs.jit(f)(X, np.random.default_rng(0))


def test_each_example_of_a_vmap_may_have_its_seed():
    f = lambda x, seed: np.random.default_rng(seed).normal(x)
    assert_allclose(gs.vmap(f)(X, np.arange(3)), list(map(f, X, range(3))))


def test_saving_needs_a_seed_and_pickling_does_not(tmp_path):
    f = lambda x, rng: np.random.default_rng(rng).normal(x)
    saved = gs.jit(f).lower(X, np.int64(0))
    loaded = runpy.run_path(str(saved.save(tmp_path / "noisy.py")))[saved.name]
    assert_allclose(loaded(X, np.int64(8)), f(X, 8))
    with pytest.raises(gs.GradsmithError, match="seed"):
        gs.jit(f).lower(X, np.random.default_rng(0)).save(tmp_path / "stale.py")
    assert_allclose(pickle.loads(pickle.dumps(gs.jit(f)))(X, np.random.default_rng(8)), f(X, 8))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_variational_fit_that_draws_its_own_noise(backend):
    data = np.random.default_rng(0).normal(1.5, 1.0, 24)
    rng = np.random.default_rng(1)

    def negative_elbo(q):
        z = rng.normal(q[0], np.exp(q[1]), size=(32, 1))
        log_joint = -0.5 * z[:, 0] ** 2 - 0.5 * np.sum((data - z) ** 2, axis=1)
        return -np.mean(log_joint) - q[1]

    gradient, q = gs.grad(negative_elbo, backend=backend), np.zeros(2)
    for step in range(1500):
        q = q - 0.02 / (1 + step / 300) * gradient(q)
    # The posterior of a normal mean under a standard normal prior.
    assert_allclose([q[0], np.exp(q[1])], [data.sum() / 25, 25**-0.5], atol=0.02)
    assert gradient.cache_info().misses == 1


def test_a_seeded_generator_may_use_its_bit_generator():
    def f(x):
        rng = np.random.default_rng(3)
        total = x * rng.normal()
        bits = rng.bit_generator
        saved = bits.state
        for _ in range(40):
            total = total + rng.normal(x) + int(bits.random_raw()) % 7
        total = total + copy.deepcopy(rng).uniform()
        bits.state = saved
        return total * rng.uniform(size=3) + np.random.Generator(bits.jumped()).normal()

    compiled = gs.jit(f)
    for x in (X, 2 * X):
        assert_allclose(compiled(x), f(x), rtol=1e-12)
