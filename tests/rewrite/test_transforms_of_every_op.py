"""Each op with a VJP rule, on its rule's examples: batched, in forward mode, and in Jacobians."""

import numpy as np
import pytest
import scipy.sparse

import gradsmith as gs
from gradsmith.rewrite.autodiff.forward_mode import Derivative
from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.session import Session
from gradsmith.rewrite.sparsity.jacobian_matrices import dense_jacobians, sparse_jacobians
from gradsmith.rewrite.verify.cases import op_cases
from gradsmith.rewrite.verify.trials import ORDINARY
from gradsmith.symbolic.ir.graph import substitute
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant_node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TupleType
from gradsmith.symbolic.ops.elementwise import Elementwise

RULES = [r for r in gs.rules() if r.kind == "vjp" and not isinstance(r._op, Elementwise)]
RULES = [r for r in RULES if r.name not in ("cast_vjp", "custom_vjp_vjp")]  # have other tests
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)


def examples(rule, most):
    """For some examples in float64: the op's results, and two sets of operands."""
    rng, seen = np.random.default_rng(0), set()
    for case in op_cases(rule):
        key = case.left.attrs, tuple(x.type.ndim for x in case.left.operands)
        if all(x.type.dtype == float and x.type.size for x in case.inputs) and key not in seen:
            seen.add(key)
            node = case.left
            items = range(len(node.type.items)) if isinstance(node.type, TupleType) else ()
            results = [get.node(node, item=i) for i in items] or [node]
            yield results, [case.sample(rng, ORDINARY[1]) for _ in range(2)]
            if len(seen) == most:
                return
    assert seen


@each_rule
def test_a_batch_gives_what_each_example_does(rule):
    for results, (first, second) in examples(rule, 4):
        for batched in {tuple(first), *[(x,) for x in first]}:
            lanes = [first, first | {x: second[x] for x in batched}]
            batches = {x: constant_node(np.stack([first[x], second[x]])) for x in batched}
            found = evaluate(stacked(results, batches, 2), first)
            for value, *expected in zip(found, *[evaluate(results, lane) for lane in lanes]):
                np.testing.assert_allclose(value, np.stack(expected), 1e-9, 1e-12, strict=True)


@each_rule
def test_every_way_to_the_jacobian_agrees_with_the_vjp(rule):
    for results, (values, _) in examples(rule, 1):
        target = next(x for x in results[::-1] if x.type.dtype.kind in "fc")
        sources = [x for x in values if x.type.dtype.kind in "fc"]
        if any(x.type.dtype.kind == "c" for x in (target, *sources)):
            continue
        indices = {x: constant_node(v) for x, v in values.items() if x.type.dtype.kind == "i"}
        (target,) = substitute([target], indices)
        with Session():
            derivative = Derivative([target], sources, masked=True)
            (seed,), cotangents = derivative.pullback
            tangents, (pushed,) = derivative.pushforward()
            (dense,) = dense_jacobians([target], sources)
            (sparse,) = sparse_jacobians([target], sources)
        units = np.eye(target.type.size).reshape(-1, *target.type.shape)
        rows = [evaluate(cotangents, values | {seed: unit}) for unit in units]
        expected = [np.reshape(block, (len(units), -1)) for block in zip(*rows)]
        directions = {x: np.cos(np.arange(x.type.size)).reshape(x.type.shape) for x in tangents}
        along = sum(block @ v.ravel() for block, v in zip(expected, directions.values()))
        np.testing.assert_allclose(
            np.ravel(evaluate([pushed], values | directions)), along, atol=1e-8
        )
        for matrix, node, block in zip(expected, dense, sparse):
            whole, data = evaluate([node, block.data], values)
            np.testing.assert_allclose(whole.reshape(matrix.shape), matrix, atol=1e-8)
            found = scipy.sparse.csr_array((data, block.indices, block.indptr), block.shape)
            np.testing.assert_allclose(found.toarray(), matrix, atol=1e-8)
