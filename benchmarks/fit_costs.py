"""Fit the NumPy back end's prices to this machine, and print predicted against measured time.

python -m benchmarks.fit_costs            # judge the prices in use
python -m benchmarks.fit_costs --write    # fit new ones and save them in the checkout
"""

import argparse
import timeit
from collections import Counter, defaultdict
from pathlib import Path
from time import thread_time

import numpy as np
import scipy.optimize
import scipy.special
import threadpoolctl

import gradsmith as gs
from benchmarks.report import describe_machine, digits, duration, print_table
from benchmarks.workloads import WORKLOADS
from gradsmith.backends.numpy import cost_model, emit, prices
from gradsmith.rewrite.lower import lower
from gradsmith.rewrite.session import Session
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise, indexing
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

RNG = np.random.default_rng(0)
UNARY = [np.negative, np.sign, np.reciprocal, np.sqrt, np.exp, np.log, np.log1p, np.sin]
UNARY += [np.tanh, np.cosh, scipy.special.gammaln]
BINARY = [np.add, np.multiply, np.divide, np.maximum, np.power, np.logaddexp]


def scatter(x, values, positions):
    return indexing.add_at(x, values, positions, key=(indexing.OPERAND,))


def samples():
    """(group, function, arguments): programs of one op or a few, at several sizes."""
    for dtype in (np.float64, np.float32):

        def arrays(*shapes, dtype=dtype):
            return [RNG.uniform(0.5, 2, shape).astype(dtype)[()] for shape in shapes]

        for shape in [(), (30,), (3_000,), (100_000,)]:
            group = "elementwise" if shape else "scalar"
            for op in UNARY:
                yield group, op, arrays(shape)
            for op in BINARY:
                yield group, op, arrays(shape, shape)
            yield group, lambda x, y: np.where(x > y, x, y), arrays(shape, shape)
            masked = lambda x, y: elementwise.masked_multiply(x, y, masks=(True, False))
            yield group, masked, arrays(shape, shape)
        for m, n in [(6, 5), (2_000, 10), (300, 300), (10, 5_000), (1_000, 128)]:
            yield "broadcast", np.multiply, arrays((m, n), n)
            yield "broadcast", np.subtract, arrays((m, 1), n)
            yield "broadcast", np.divide, arrays((m, n), (m, 1))
            yield "slice", lambda x: x[1:] * x[:-1], arrays((m, n))
            for op in (np.sum, np.max):
                for axis in (None, 0, 1):
                    yield "reduction", lambda x, f=op, a=axis: f(x, axis=a), arrays((m, n))
            for spec in ("ij,ij", "ij,ij->i", "ij,ij->j"):
                yield "product", lambda x, y, s=spec: np.einsum(s, x, y), arrays((m, n), (m, n))
            yield "product", lambda x, y: np.einsum("ij,ji", x, y), arrays((m, n), (n, m))
            yield "product", np.matmul, arrays((m, n), n)
            yield "product", np.matmul, arrays(m, (m, n))
            yield "product", np.matmul, arrays((m, n), (n, min(m, n)))
            yield "product", np.matmul, arrays((m, 10, 10), (m, 10, min(n, 100)))
        for n in (30, 3_000, 100_000):
            positions = RNG.integers(n, size=n)
            yield "gather, scatter", lambda x, i: x[i], [*arrays(n), positions]
            yield "gather, scatter", scatter, [*arrays(n, n), positions]
            for op in (np.cumsum, np.argsort, np.fft.rfft):
                yield "other", op, arrays(n)
        for n in (5, 60, 300):
            for op in (np.linalg.inv, np.linalg.eigh, np.linalg.slogdet):
                yield "linear algebra", op, arrays((n, n))
            yield "linear algebra", np.linalg.solve, arrays((n, n), n)


def best_time(call):
    """In nanoseconds of CPU time. Many short rounds give the best chance of an undisturbed one."""
    timer = timeit.Timer(call, timer=thread_time)
    number = max(1, int(2e-4 / min(timer.repeat(2, 1))))
    return min(timer.repeat(15, number)) / number * 1e9


def measure(function, arguments, copies=8):
    """The work in a function's graph, and the time of its code amid other code."""
    with Scope():
        inputs = [
            [new_variable("x", TensorType(x.shape, x.dtype)) for x in arguments]
            for _ in range(copies if arguments[0].size < 1000 else 1)
        ]
        results = [function(*map(Tensor, xs)) for xs in inputs]
        nodes = [(y[-1] if isinstance(y, tuple) else y)._node for y in results]
    with Session(optimize="none"):
        outputs = lower(nodes, cost_model.cost).outputs
    names = {f"x{i}_{j}": x for i, xs in enumerate(inputs) for j, x in enumerate(xs)}
    routine = emit(names, [("y", node) for node in outputs], ["run"])
    lines = [*routine.imports, *routine.definitions, f"def run({', '.join(names)}):"]
    # Converting a scalar argument is part of a call, not of an op.
    source = "\n".join(lines + [f"    {line.text}" for line in routine.body])
    for name in names:
        source = source.replace(f"np.{arguments[0].dtype}({name})", name)
    namespace = {**routine.arrays, **routine.functions}
    exec(source, namespace)
    work = Counter()
    for node in topological_order(outputs):
        work.update(cost_model.work(node))
    run, given = namespace["run"], arguments * len(inputs)
    return work, best_time(lambda: run(*given))


def fit(measured):
    """The prices, none negative, with the least squared relative error."""
    names = sorted({name for work, _ in measured for name in work})
    amounts = np.array([[work[name] / time for name in names] for work, time in measured])
    scale = amounts.max(axis=0)
    # A floor keeps every kind of work from being free, which would leave the extractor blind to it.
    found = scipy.optimize.lsq_linear(amounts / scale, np.ones(len(measured)), (0.1, np.inf))
    return {name: float(f"{price:.3g}") for name, price in zip(names, found.x / scale, strict=True)}


def save(fitted):
    path = Path(prices.__file__)
    head = path.read_text().partition("NANOSECONDS")[0]
    rows = "".join(f'    "{name}": {price},\n' for name, price in fitted.items())
    path.write_text(f"{head}NANOSECONDS = {{\n{rows}}}\n")


def report_ops(groups):
    rows = []
    for group, measured in groups.items():
        ratios = [
            sum(prices.NANOSECONDS[name] * amount for name, amount in work.items()) / time
            for work, time in measured
        ]
        rows.append([group, len(ratios), *map(digits, np.percentile(ratios, [10, 50, 90]))])
    header = ["Ops", "Samples", "10th percentile", "Median", "90th percentile"]
    print_table("Predicted over measured time of single ops", header, rows)


def report_workloads():
    rows = []
    for name, (objective, make_arguments) in WORKLOADS.items():
        arguments = make_arguments(np.random.default_rng(0))
        step = gs.value_and_grad(objective)
        predicted = step.lower(*arguments).cost
        time = best_time(lambda step=step, arguments=arguments: step(*arguments))
        rows.append(
            [name, duration(predicted / 1e9), duration(time / 1e9), digits(predicted / time)]
        )
    print_table("Value and gradient", ["Workload", "Predicted", "Measured", "Ratio"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--write", action="store_true", help="fit new prices and save them")
    options = parser.parse_args()
    print(describe_machine())
    with threadpoolctl.threadpool_limits(1):
        groups = defaultdict(list)
        for group, function, arguments in samples():
            groups[group].append(measure(function, arguments))
        if options.write:
            fitted = fit([sample for measured in groups.values() for sample in measured])
            save(fitted)
            prices.NANOSECONDS.update(fitted)
        report_ops(groups)
        report_workloads()


if __name__ == "__main__":
    main()
