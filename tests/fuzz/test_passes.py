"""Each graph pass, on random programs that set it off, against the interpreter without passes."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.rewrite.loops import checkpoint, layout
from gradsmith.symbolic.ir.interpreter import evaluate
from tests.fuzz.pass_programs import PROGRAMS, Draw, N
from tests.fuzz.programs import define

MOST_DRAWS = 12


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(checkpoint, "TAPE_BUDGET", 8000)
    monkeypatch.setattr(checkpoint, "SMALLEST_WITH_HEAD", 64)
    monkeypatch.setattr(layout, "_SMALLEST", 1000)


def weighted(program):
    def total(x, M):
        y = program(x, M)
        return y @ np.cos(np.arange(len(y)))

    return total


def gradient(program, **options):
    return gs.value_and_grad(weighted(program), (0, 1), **options)


def partly_discarded(program, **options):
    return gs.grad(lambda x, M: np.sum(program(x, M)[1::3] ** 2), (0, 1), **options)


def second_order(program, **options):
    slopes = gs.grad(weighted(program))
    return gs.grad(lambda x, M: np.sum(np.sin(slopes(x, M))), (0, 1), **options)


def forward_mode(program, **options):
    return gs.jit(lambda x, M: gs.jvp(program, (x, M), (M[:, 0], M[::-1])), **options)


def batched(program, **options):
    slopes = gs.vmap(gs.grad(weighted(program)), (0, None))
    return gs.jit(lambda x, M: slopes(np.stack([x, M[:, 1]]), M), **options)


def sparse_jacobian(program, **options):
    """The interpreter gives the dense one."""
    return gs.jacobian(program, sparse="optimize" not in options, **options)


def flat(result):
    if isinstance(result, tuple | list):
        return np.concatenate([flat(x) for x in result])
    return np.ravel(result.toarray() if hasattr(result, "toarray") else result)


def interpreter(derivative, *args):
    call = derivative.lower(*args)._program.call
    inputs = call.inputs.values()
    return lambda *args: flat(evaluate(call.leaves, dict(zip(inputs, args))))


def arguments(rng, special=()):
    numbers = rng.normal(size=4 * N)
    if special:
        numbers[rng.integers(4 * N, size=4)] = rng.choice(special, 4)
    return numbers[:N], numbers[N:].reshape(N, 3)


def check(rng, program, transform, backend):
    x, M = arguments(rng)
    compiled = transform(program, backend=backend)
    as_written = interpreter(transform(program, optimize="none"), x, M)
    for special in [(), (), (0.0,), (0.0, np.inf, np.nan)]:
        x, M = arguments(rng, special)
        expected, found = as_written(x, M), flat(compiled(x, M))
        # What is not finite as written may come out finite, since a loop discards more.
        finite = np.isfinite(expected)
        scale = np.max(np.abs(expected[finite]), initial=1.0)
        np.testing.assert_allclose(found[finite], expected[finite], rtol=1e-7, atol=1e-9 * scale)
        if transform is gradient and not special:
            np.testing.assert_allclose(found[0], weighted(program)(x, M), rtol=1e-8, atol=1e-9)
    return {run.name for run in compiled.lower(x, M)._program.session.passes if run.changed}


def check_until_it_applies(name, seed, backend):
    rng = np.random.default_rng([seed, *name.encode()])
    draw = Draw(rng)
    others = [partly_discarded, second_order, forward_mode, batched, sparse_jacobian]
    for _ in range(MOST_DRAWS):
        source = PROGRAMS[name][rng.integers(len(PROGRAMS[name]))](draw)
        print(source)
        with np.errstate(all="ignore"):
            if name in check(rng, define(source), gradient, backend):
                check(rng, define(source), others[(seed + len(name)) % len(others)], backend)
                return
    pytest.fail(f"{name} changed none of {MOST_DRAWS} programs")


@pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")
@pytest.mark.seeds(quick=4, long=100 * len(PROGRAMS))
def test_a_pass_keeps_values_and_derivatives(seed):
    turn, position = divmod(seed, len(PROGRAMS))
    check_until_it_applies(list(PROGRAMS)[position], turn, "numpy")


@pytest.mark.native
@pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")
@pytest.mark.seeds(quick=2, long=220)
def test_native_code_runs_what_a_pass_makes(seed):
    # These two save calls of NumPy, so the native costs never ask for them.
    names = sorted(PROGRAMS.keys() - {"scalar replacement", "sum sinking"})
    check_until_it_applies(names[seed % len(names)], seed, "native")
