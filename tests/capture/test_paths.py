"""Branches whose arms cannot be merged: the path is followed, and guarded."""

import importlib.util
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import assert_agrees

LOW, HIGH = np.array([0.7, 1.3, 0.4, 2.1]), np.array([1.6, 1.2, 0.9, 0.8])
CALLS = [(LOW,), (HIGH,), (1.1 * LOW,), (1.1 * HIGH,)]


class Spring:
    def __init__(self, stretch):
        if stretch > 1:
            self.force = 2 * stretch - 1
        else:
            self.force = stretch**2


def attribute_first_set_in_a_branch(x):
    return Spring(x[0]).force


def branch_appends(x):
    terms = [x[1]]
    if x[0] < 1:
        terms.append(x[2] ** 2)
    return sum(terms)


def branch_chooses_a_string(x):
    regime = "slow" if x[0] < 1 else "fast"
    return x[1] ** 2 if regime == "slow" else x[1]


def root_or_none(value):
    if value < 0:
        return None
    return np.sqrt(value)


def helper_may_return_none(x):
    root = root_or_none(x[0] - 1)
    return x[1] ** 2 if root is None else 3 * root


def odd_extension(value):
    if value < 0:
        return -odd_extension(-value)
    return np.log1p(value)


def recursion(x):
    return odd_extension(x[0] - x[1])


def shapes_differ(x):
    part = x[:2] if x[0] < 1 else np.outer(x, x)
    return np.sum(part**3)


def one_merged_branch_inside_a_followed_one(x):
    terms = {"base": x[3]}
    if x[0] < 1:
        terms["extra"] = x[1] ** 2 if x[2] > 0.42 else x[1] ** 3
    return sum(terms.values())


def followed_branch_inside_a_mergeable_one(x):
    return branch_chooses_a_string(x) if x[3] > 0 else x[0]


def writes_then_follows(x):
    y = x.copy()
    y[0] *= 2
    names = []
    if y[0] > 2:
        y[1] *= y[2]
        names.append("big")
    return np.sum(y**2) * (1 + len(names))


def matches(x):
    match int(np.argmax(x)):
        case 0:
            return x[0] ** 2
        case 3 if x[1] > 0:
            return x[3] ** 3
    return x.sum()


def looks_up_a_function(x):
    return {0: np.sin, 3: np.exp}[np.argmax(x)](x[1])


def filters_a_comprehension(x):
    return np.prod([value for value in x if value > 1])


def squeezes(x):
    part = x[: 1 + np.argmax(x)].squeeze()
    return np.sum(part**2) * (1 + part.ndim)


TWO_PATHS = [
    matches,
    looks_up_a_function,
    filters_a_comprehension,
    squeezes,
    attribute_first_set_in_a_branch,
    branch_appends,
    branch_chooses_a_string,
    helper_may_return_none,
    recursion,
    shapes_differ,
    one_merged_branch_inside_a_followed_one,
    followed_branch_inside_a_mergeable_one,
    writes_then_follows,
]


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("f", TWO_PATHS)
def test_each_path_compiles_once(f, backend):
    assert_agrees(f, *CALLS, compilations=2, backend=backend)


def test_a_loop_around_a_followed_branch_is_unrolled():
    def until_large(x):
        while x < 9:
            x = x * x + len("a" if x > 2 else "bb")
        return x

    def counted(x):
        for _ in range(int(x)):
            x = x * x + len("a" if x > 2 else "bb")
        return x

    assert_agrees(until_large, (1.1,), (10.5,), (1.2,), (3.5,), compilations=3)
    assert_agrees(counted, (1.1,), (0.5,), (1.2,), (2.5,), compilations=3)


def test_recursion_as_deep_as_the_data_says():
    def halved(x):
        return halved(x / 2) if x > 1 else x**2

    assert_agrees(halved, (1000.0,), (3.0,), (900.0,), compilations=2)


def test_a_pickle_serves_every_path():
    compiled = gs.jit(branch_appends)
    compiled(LOW)
    restored = pickle.loads(pickle.dumps(compiled))
    assert_allclose([restored(HIGH), restored(LOW)], [branch_appends(HIGH), branch_appends(LOW)])


def test_a_refusal_stops_only_the_calls_that_reach_it():
    def f(x):
        if x[0] > 1:
            print(len(globals()))
        return x @ x

    assert_agrees(f, (LOW,), (1.1 * LOW,))
    with pytest.raises(gs.TraceError, match="globals"):
        gs.value_and_grad(f)(HIGH)


def test_a_failed_guard_leaves_the_arguments_alone():
    def f(x):
        x += 1
        if x[0] > 2:
            x *= 3
            return "high"
        return None

    compiled = gs.jit(f)
    for (point,) in CALLS:
        given, expected = point.copy(), point.copy()
        assert compiled(given) == f(expected)
        assert_allclose(given, expected)


def test_an_int_that_one_path_does_not_read_still_counts_on_the_other():
    def f(x, n):
        terms = [x[1]]
        if x[0] < 1:
            terms.append(n * x[2])
        return sum(terms)

    compiled = gs.jit(f)
    for x, n in [(LOW, 1), (HIGH, 2), (LOW, 2), (HIGH, 3), (LOW, 4), (LOW, 5), (HIGH, 6)]:
        assert_allclose(compiled(x, n), f(x, n))


def test_an_earlier_check_raises_before_the_test_is_computed():
    def f(x, k):
        assert k < 4, f"no element {k}"
        return "big" if x[k] > 1 else "small"

    compiled = gs.jit(f)
    for _ in range(2):
        with pytest.raises(AssertionError, match="no element 7"):
            compiled(LOW, np.int64(7))
        assert compiled(LOW, np.int64(1)) == "big"


def test_vjp_and_lower_take_the_path_of_their_own_point():
    for (x,) in CALLS:
        _, pullback = gs.vjp(branch_appends, x)
        assert_allclose(pullback(1.0)[0], [0, 1, 2 * x[2] * (x[0] < 1), 0])


def test_a_saved_module_refuses_another_path(tmp_path):
    compiled = gs.jit(branch_appends)
    compiled(LOW), compiled(HIGH)
    path = compiled.lower(LOW).save(tmp_path / "one_path.py")
    spec = importlib.util.spec_from_file_location("one_path", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert_allclose(module.branch_appends(1.1 * LOW), branch_appends(1.1 * LOW))
    with pytest.raises(ValueError, match="made for another path"):
        module.branch_appends(HIGH)


def test_generated_code_has_the_say_where_it_differs_from_the_interpreter():
    def f(x):
        # The stable form of this is finite, though the interpreter overflows.
        return "finite" if np.log(1 + np.exp(x)) < 2000 else "huge"

    compiled = gs.jit(f)
    assert [compiled(x) for x in (1000.0, 3000.0, 1000.0)] == ["finite", "huge", "finite"]
    assert compiled.cache_info().misses == 2


def test_vmap_follows_only_tests_that_all_examples_share():
    def f(x, shared):
        return x * branch_chooses_a_string(shared)

    for (shared,) in CALLS:
        assert_allclose(gs.vmap(f, in_axes=(0, None))(LOW, shared), f(LOW, shared))
    with pytest.raises(gs.TraceError, match="only numbers and arrays"):
        gs.vmap(branch_chooses_a_string)(np.stack([LOW, HIGH]))


def test_many_paths_warn_and_name_the_test():
    def f(x):
        kept = []
        for value in x:
            if value > 0:
                kept.append(value)
        return len(kept)

    compiled = gs.jit(f)
    with pytest.warns(gs.RecompileWarning, match=r"new path at .*test_paths.py:\d+"):
        for bits in range(10):
            signs = np.array([bits >> i & 1 for i in range(4)]) - 0.5
            assert compiled(signs) == bits.bit_count()


def test_squeeze_keeps_a_run_time_length_where_no_path_can_be_followed():
    def head(x):
        return np.sum(x[: 2 + np.argmax(x)].squeeze() ** 2)

    rows = np.array([[3.0, 1.0, 2.0, 0.5], [1.0, 2.0, 4.0, 3.0]])
    expected = [head(row) for row in rows]
    scanned = gs.jit(lambda rows: gs.scan(lambda total, x: (total + head(x), None), 0.0, rows)[0])
    np.testing.assert_allclose(gs.vmap(head)(rows), expected)
    np.testing.assert_allclose(scanned(rows), sum(expected))


def test_a_loop_under_vmap_needs_no_path_for_a_squeeze_or_for_eigenvalues():
    def repeated(x):
        total = 0.0
        while total < 20:
            total += np.sum(x[: 2 + np.argmax(x)].squeeze() ** 2)
            if x[0] > 2:
                total += np.sum(abs(np.linalg.eigvals(x.reshape(2, 2))))
        return total

    rows = np.array([[3.0, 1.0, 2.0, 0.5], [1.0, 2.0, 4.0, 3.0]])
    np.testing.assert_allclose(gs.vmap(repeated)(rows), [repeated(row) for row in rows])
