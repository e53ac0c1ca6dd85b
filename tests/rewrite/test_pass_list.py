"""Every listed pass against the interpreter, on the gradients of random branches and loops."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.rewrite.passes.pass_list import PASSES
from gradsmith.rewrite.session import Session
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import variable
from tests.fuzz.pass_programs import PROGRAMS
from tests.fuzz.programs import define

N = 48  # wide enough for the outer products of a loop to be worth moving
LISTED = [listed for passes in PASSES.values() for listed in passes]
UPDATES = [
    "h = np.tanh(A @ h + {c})",
    "h = h + {c} * np.sin(h) * np.cos(x * x)",
    "h = h * np.exp(-np.sum(x**2) / {k}00)",
    "h = h + A[{k}] * h[{k}]",
    "h[{k}] = h[{k} + 1] * x[{k}]",
    "s = s + np.sum(h[{k}:] * x[:-{k}])",
    "s = {c} * s + np.logaddexp(x[{k}], {c})",
]
HEADERS = [
    "for i in range({k} + 4):",
    "if h[{k}] > x[{k}]:",
    "while np.sum(h * h) > {k}:\n{pad}    h = h / 2",
]


def random_block(rng, depth, deepest):
    pad, lines = "    " * depth, []
    for _ in range(rng.integers(2, 4)):
        numbers = {"c": round(rng.uniform(0.2, 0.9), 2), "k": rng.integers(1, 6), "pad": pad}
        if depth < deepest and rng.random() < 0.6 / depth:
            header = rng.choice(HEADERS, p=[0.55, 0.3, 0.15])
            lines.append(pad + header.format(**numbers))
            if not header.startswith("while"):  # more statements could keep it from ending
                lines += random_block(rng, depth + 1, deepest)
        else:
            lines.append(pad + rng.choice(UPDATES).format(**numbers))
    return lines


def random_gradient(rng, deepest=3, **options):
    lines = ["def program(x, A):", "    h, s = np.sin(x), x[0]", *random_block(rng, 1, deepest)]
    source = "\n".join([*lines, "    return s + np.sum(np.sin(h))", ""])
    print(source)
    return gs.value_and_grad(define(source), (0, 1), **options)


def watch_passes(monkeypatch):
    """A list that gets (name, outputs before, outputs after) for each run of a pass."""
    runs, run_pass = [], Session.run_pass

    def watched(session, name, run, outputs, *more):
        runs.append((name, outputs, run_pass(session, name, run, outputs, *more)))
        return runs[-1][2]

    monkeypatch.setattr(Session, "run_pass", watched)
    return runs


def test_each_pass_changes_some_graphs_and_keeps_their_values(monkeypatch):
    runs, names, changers = watch_passes(monkeypatch), {listed.name for listed in LISTED}, set()
    for seed in range(9):
        rng = np.random.default_rng(seed)
        runs.clear()
        random_gradient(rng, deepest=1 + seed % 3).lower(np.ones(N), np.ones((N, N)))
        for name, before, after in runs:
            if name in names and before != after:
                changers.add(name)
                inputs = [node for node in topological_order(before) if node.op is variable]
                values = {node: rng.normal(size=node.type.shape) / 4 for node in inputs}
                for old, new in zip(evaluate(before, values), evaluate(after, values), strict=True):
                    np.testing.assert_allclose(new, old, rtol=1e-9, atol=1e-12, err_msg=name)
    of_solvers = {"factorisation lifting", "solver inlining"}  # tested with those
    assert changers | of_solvers | set(PROGRAMS) == names  # the last have programs of their own


def test_no_optimisation_leaves_out_just_the_optional_passes(monkeypatch):
    runs = watch_passes(monkeypatch)
    random_gradient(np.random.default_rng(0), optimize="none").lower(np.ones(N), np.ones((N, N)))
    ran = {name for name, _, _ in runs} & {listed.name for listed in LISTED}
    assert ran == {listed.name for listed in LISTED if not listed.optional}


def root_of_matrix(a):
    w, v = np.linalg.eigh(a @ a.T)
    return np.sum(np.sin((v / np.sqrt(w)) @ v.T)[0])


def both_eigensolvers(a):
    return np.linalg.eigvalsh(a)[0] * np.linalg.eigh(a)[0][1]


def chain_with_constants(a):
    return np.sum(3 * (0.7 * np.log(1 + np.exp(a))) @ a @ a[0] / 7)


@pytest.mark.parametrize("f", [root_of_matrix, both_eigensolvers, chain_with_constants])
def test_no_optimisation_keeps_the_arithmetic_as_written(f):
    rng = np.random.default_rng(0)
    for a in rng.normal(size=(10, 6, 6)):
        assert gs.jit(f, optimize="none")(a) == f(a)
    lowered = gs.value_and_grad(f, optimize="none").lower(a)
    kinds = {rule.kind for rule in gs.rules() if rule.name in lowered.rules_fired}
    assert kinds <= {"vjp", "decomposition"}
    gs.check_grads(gs.jit(f, optimize="none"), (a,))


def test_no_optimisation_keeps_a_matrix_functions_value_and_its_gradient_at_a_tie():
    compiled = gs.value_and_grad(root_of_matrix, optimize="none")
    for a in np.random.default_rng(0).normal(size=(10, 6, 6)):
        assert compiled(a)[0] == root_of_matrix(a)
    tie, step = 2 * np.eye(3), 1e-6 * np.arange(9.0).reshape(3, 3)
    change = (root_of_matrix(tie + step) - root_of_matrix(tie - step)) / 2
    assert np.sum(compiled(tie)[1] * step) == pytest.approx(change, rel=1e-6)
