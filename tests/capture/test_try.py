"""`try` around traced operations, on calls that fail and calls that do not."""

import contextlib
import math
import warnings

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import assert_agrees, ops_of

LOW, HIGH = np.array([0.7, 1.3, 0.4, 2.1]), np.array([1.6, 1.2, 0.9, 0.8])
CALLS = [(LOW,), (HIGH,), (1.1 * LOW,), (1.1 * HIGH,)]


def jitter_if_needed(x):
    K = np.diag(x - 0.5)
    try:
        L = np.linalg.cholesky(K)
    except np.linalg.LinAlgError:
        L = np.linalg.cholesky(K + np.eye(4))
    return np.trace(L)


def jitter_grows(x):
    jitter = 0.01
    while True:
        try:
            return np.trace(scipy.linalg.cholesky(np.diag(x - 0.5 + jitter), lower=True))
        except scipy.linalg.LinAlgError:
            jitter *= 20


def is_definite(K):
    try:
        np.linalg.cholesky(K)
    except np.linalg.LinAlgError:
        return False
    return True


def only_asks(x):
    return x @ x if is_definite(np.diag(x - 0.5)) else x[0] ** 3


def keeps_what_ran_before_the_failure(x):
    y, steps = x.copy(), []
    try:
        y *= y
        steps.append(1)
        y += np.linalg.solve(np.diag(np.maximum(x - 0.5, 0)), x)
        steps.append(2)
    except ValueError:
        y[0] *= 3
    else:
        y[1] *= 5
    finally:
        y[2] *= 7
    return np.sum(y) * len(steps)


def suppresses(x):
    y = x**2
    with contextlib.suppress(np.linalg.LinAlgError):
        y = np.linalg.cholesky(np.diag(x - 0.5)) @ x
    return np.sum(y)


class TooSmallError(Exception):
    def __init__(self, value):
        super().__init__("too small")
        self.value = value


def catches_its_own_raise(x):
    try:
        if x[0] < 1:
            raise TooSmallError(x[2] ** 2)
        return x[1] ** 3
    except TooSmallError as error:
        return error.value


def catches_an_assert(x):
    try:
        assert x[0] < 1
    except AssertionError:
        return x[0] ** 2
    return x[1] ** 2


def catches_a_key_in_one_arm(x):
    table = {"a": 2.0}
    try:
        return x[1] * (table["a"] if x[0] < 1 else table["b"])
    except KeyError:
        return x[2] ** 2


def catches_an_index(x):
    try:
        return x[np.argmax(x) + 1] ** 2
    except IndexError:
        return x[0] ** 3


def catches_an_empty_maximum(x):
    try:
        return np.max(x[x > 2]) ** 2
    except ValueError:
        return x[0] ** 3


def catches_a_math_error(x):
    try:
        return math.log(x[0] - 1)
    except ValueError:
        return x[1] ** 2


def catches_a_python_division(x):
    try:
        return 1 / max(float(x[0]) - 1, 0.0)
    except ZeroDivisionError:
        return x[1] ** 2


def errstate_inside(x):
    try:
        with np.errstate(invalid="raise"):
            y = x**2
            y = y + np.sqrt(x - 0.5)
    except FloatingPointError:
        y = 3 * y
    return np.sum(y)


def errstate_outside(x):
    with np.errstate(all="raise"):
        try:
            y = np.log(x - 0.5)
        except Exception:
            y = x**2
    return np.sum(y)


def inner_handler_is_for_another_error(x):
    try:
        try:
            return np.trace(np.linalg.cholesky(np.diag(x - 0.5)))
        except KeyError:
            return x[0]
    except np.linalg.LinAlgError:
        return x[1] ** 2


def fails_inside_a_loop(x):
    total = 0.0
    try:
        for i in range(12):
            total += x[1] ** 2
            total += np.trace(np.linalg.cholesky(np.diag(x - 0.07 * i)))
    except np.linalg.LinAlgError:
        total *= 2
    return total


def fails_inside_a_branch(x):
    try:
        return np.trace(np.linalg.cholesky(np.diag(x - 0.5))) if x[1] > 0 else x[0]
    except np.linalg.LinAlgError:
        return x[1] ** 2


def try_inside_a_checkpoint(x):
    return gs.checkpoint(jitter_if_needed)(x) * x[0]


def checkpoint_inside_a_try(x):
    try:
        return np.trace(gs.checkpoint(np.linalg.cholesky)(np.diag(x - 0.5)))
    except np.linalg.LinAlgError:
        return x[1] ** 2


def catches_a_divmod(x):
    try:
        return divmod(float(x[1]), max(float(x[0]) - 1, 0.0) * 1.3)[1]
    except ZeroDivisionError:
        return x[1] ** 2


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize(
    "f",
    [
        jitter_if_needed,
        jitter_grows,
        only_asks,
        keeps_what_ran_before_the_failure,
        suppresses,
        catches_its_own_raise,
        catches_an_assert,
        catches_a_key_in_one_arm,
        catches_an_index,
        catches_an_empty_maximum,
        catches_a_math_error,
        catches_a_python_division,
        errstate_inside,
        errstate_outside,
        inner_handler_is_for_another_error,
        fails_inside_a_loop,
        fails_inside_a_branch,
        try_inside_a_checkpoint,
        checkpoint_inside_a_try,
        catches_a_divmod,
    ],
)
def test_failing_and_succeeding_each_compile_once(f, backend):
    assert_agrees(
        f, (LOW,), (HIGH,), (1.01 * LOW,), (1.01 * HIGH,), compilations=2, backend=backend
    )


def test_a_try_around_what_cannot_fail_costs_nothing():
    def bare(x):
        square = x.reshape(2, 2)
        return np.sum(np.exp(square @ square)[0])

    def guarded(x):
        try:
            return bare(x)
        except Exception as error:
            raise ValueError("four numbers are needed") from error

    assert_agrees(guarded, *CALLS)
    assert ops_of(guarded, LOW) == ops_of(bare, LOW)
    assert_allclose(gs.vmap(guarded)(np.stack([LOW, HIGH])), [bare(LOW), bare(HIGH)])
    with pytest.raises(ValueError, match="four numbers"):
        gs.jit(guarded)(np.ones(3))


def test_a_handler_for_a_subclass_lets_the_check_be_merged():
    class ParameterError(ValueError):
        pass

    def f(x):
        try:
            if x < 0:
                raise ValueError("negative")
            return np.sqrt(x)
        except ParameterError:
            return 0.0

    assert_allclose(gs.vmap(f)(LOW), np.sqrt(LOW))
    with pytest.raises(ValueError, match="negative"):
        gs.vmap(f)(-LOW)


def test_a_handler_that_raises_does_so_on_each_failing_call():
    def f(x):
        try:
            return np.trace(np.linalg.cholesky(np.diag(x - 0.5)))
        except np.linalg.LinAlgError as error:
            raise RuntimeError(f"bad covariance: {error}") from error

    compiled = gs.jit(f)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="bad covariance: Matrix is not positive"):
            compiled(LOW)
        assert_allclose(compiled(HIGH), f(HIGH))


def test_a_failure_before_the_try_is_not_caught():
    def f(x):
        L = np.linalg.cholesky(np.diag(x - 0.5))
        try:
            return np.sum(np.linalg.inv(L))
        except np.linalg.LinAlgError:
            return 0.0

    compiled = gs.jit(f)
    for _ in range(2):
        with pytest.raises(np.linalg.LinAlgError):
            compiled(LOW)
        assert_allclose(compiled(HIGH), f(HIGH))


def test_an_outside_matrix_may_change_without_compiling_again():
    K = np.eye(2)
    compiled = gs.jit(lambda x: x if is_definite(K) else -x)
    for corner, expected in [(1.0, 2.0), (-1.0, -2.0), (3.0, 2.0), (-4.0, -2.0)]:
        K[0, 0] = corner
        assert compiled(2.0) == expected
    assert compiled.cache_info().misses == 2


def test_a_users_op_may_raise_anything():
    def checked_root(x):
        if x < 1:
            raise TooSmallError(x)
        return np.sqrt(x)

    root = gs.define_op("checked_root", checked_root, elementwise=True)

    def f(x):
        try:
            return root(x)
        except TooSmallError:
            return -x

    assert [gs.jit(f)(x) for x in (4.0, 0.5, 9.0, 0.25)] == [2.0, -0.5, 3.0, -0.25]


@pytest.mark.parametrize("f", [jitter_if_needed, catches_a_key_in_one_arm, catches_its_own_raise])
def test_examples_that_may_fail_apart_are_refused(f):
    with pytest.raises(gs.TraceError, match="`try` cannot catch"):
        gs.vmap(f)(np.stack([LOW, HIGH]))


def test_warnings_turned_into_errors_are_refused():
    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                return np.log(x)
            except Exception:
                return 0.0

    with pytest.raises(gs.TraceError, match="turns warnings into errors"):
        gs.jit(f)(1.0)


def test_suppress_does_not_hide_a_refusal():
    def f(x):
        with contextlib.suppress(Exception):
            x = x * len(globals())
        return x

    with pytest.raises(gs.TraceError, match="globals"):
        gs.jit(f)(1.0)


def test_an_attempt_cannot_be_saved(tmp_path):
    with pytest.raises(gs.GradsmithError, match="the `try` around cholesky"):
        gs.jit(jitter_if_needed).lower(HIGH).save(tmp_path / "jitter.py")


def factorises_what_is_then_overwritten(x):
    K = np.diag(x - 0.5)
    before = K.copy()
    K[np.argmax(x), 0] += 0.01
    notes, total = [], np.sum(K @ K)
    if np.min(np.sum(K, axis=1)) > 0:
        notes.append("definite")
        total += np.trace(np.linalg.cholesky(before))
    return total


def indexes_only_where_it_can(x):
    y = np.exp(x)
    position = np.argmax(y) + 1
    before = y.copy()
    y[0] += position
    notes = []
    if y[0] - before[0] < 3.5:
        notes.append("inside")
        return np.sum(before[position + np.arange(2)] * y[:2])
    return y @ y


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("f", [factorises_what_is_then_overwritten, indexes_only_where_it_can])
def test_what_would_fail_on_another_path_waits_for_the_guard(f, backend):
    assert_agrees(f, (HIGH,), (LOW,), (HIGH,), compilations=2, backend=backend)


def test_a_handler_does_not_run_where_numpy_would_broadcast():
    def f(x):
        try:
            return np.sum(x[x > 1.25] * np.ones(3))
        except ValueError:
            return -np.sum(x)

    compiled = gs.jit(f)
    assert compiled(LOW) == f(LOW)
    with pytest.raises(ValueError, match="does not broadcast"):
        compiled(HIGH)
    with pytest.raises(ValueError, match="does not broadcast"):
        gs.grad(f)(HIGH)


def asserts_between_a_write_and_a_factorisation(x):
    K = np.diag(x - 0.5)
    before = K.copy()
    K[np.argmax(x), 0] += 0.01
    assert np.min(np.diag(K)) > 0, "too low"
    return np.sum(K) + np.trace(np.linalg.cholesky(before))


def asserts_in_a_branch_before_a_factorisation(x):
    y = x - 0.5
    if x[1] > 1:
        y = 2 * y
        assert np.min(y) > 0, "too low"
    return np.trace(np.linalg.cholesky(np.diag(x - 0.5))) + np.sum(y)


def asserts_before_the_same_search_in_each_iteration(x):
    total = 0.0
    for _ in range(50):
        assert x[2] > 0.5, "too low"
        left = 1.0
        while left > 0.013:
            left -= (x[2] - 0.5) / 10
        total = 0.9 * total + left
    return total


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("transform", [gs.jit, gs.grad])
@pytest.mark.parametrize(
    "f",
    [
        asserts_between_a_write_and_a_factorisation,
        asserts_in_a_branch_before_a_factorisation,
        asserts_before_the_same_search_in_each_iteration,
    ],
)
def test_an_assert_runs_before_what_it_protects(f, transform, backend):
    with pytest.raises(AssertionError, match="too low"):
        transform(f, backend=backend)(LOW)
