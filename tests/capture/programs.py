"""Random programs that mix views, writes, branches and loops, and their checks against NumPy.

`python tests/capture/programs.py 10000` checks that many distinct programs and counts the outcomes.
"""

import collections
import itertools
import linecache
import math
import sys
import traceback

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import gradsmith as gs

HEAD = """\
def program(x, M):
    a = x * 1.0
    b = np.cos(x)
    A = M.copy()
    v = a[1:4]
    s = x[0]
    t = 0.5
"""
TAIL = """\
    return s + t + a @ W + b @ W[::-1] + np.sum(v * W[:3]) + np.sum(A * W[2:])
"""
WEIGHTS = np.array([0.7, -1.1, 0.4, 1.3, -0.6, 0.9])
TRIPLES = [
    "v", "a[:3]", "a[3:]", "a[::2]", "a[3:0:-1]", "b[1:4]", "b[::-2]", "v[::-1]", "A[1, :3]",
    "A[:, 2]", "A.T[1]", "A.reshape(4, 3)[1]", "A.ravel()[2:8:2]", "b.reshape(2, 3)[1]",
]  # fmt: skip
_FILES = itertools.count()


class Writer:
    """Draws a program line by line. Every value stays bounded, so differences are accurate."""

    def __init__(self, draw):
        self.draw = draw
        self.indices = []
        self.names = itertools.count()

    def pick(self, *options):
        option = options[self.draw(st.integers(0, len(options) - 1))]
        return option() if callable(option) else option

    def position(self, size):
        traced = [f"{i} % {size}" for i in self.indices]
        return self.pick(*traced * 2, "0", "-1", str(size // 2))

    def element(self):
        return self.pick(
            lambda: f"{self.pick('a', 'b')}[{self.position(6)}]",
            lambda: f"v[{self.position(3)}]",
            lambda: f"A[{self.position(3)}, {self.position(4)}]",
        )

    def view(self):
        return self.pick(
            lambda: self.pick(*TRIPLES),
            lambda: self.pick(*TRIPLES),
            lambda: f"A[:, {self.position(4)}]",
            lambda: f"b[{self.position(3)} % 3 :][:3]",
        )

    def scalar(self):
        return self.pick(
            self.element,
            "s",
            "t",
            lambda: f"np.sin({self.element()} * {self.pick('s', 't', self.element)})",
            lambda: f"np.tanh(np.sum({self.view()}))",
            lambda: f"np.sin(a[:{(i := self.position(6))}] @ b[:{i}])",
            lambda: f"({self.element()} if {self.test()} else 0.25)",
            lambda: f"math.cos({self.element()})",
        )

    def triple(self):
        return self.pick(
            self.view,
            lambda: f"np.sin({self.view()} + {self.scalar()})",
            lambda: f"np.tanh({self.view()} * {self.view()})",
            "a[[4, 0, 4]]",
            lambda: f"np.array([{self.scalar()}, s, 1.0])",
        )

    def comparison(self):
        threshold = self.pick(0.137, -0.413, 0.771)
        return f"{self.pick('s', self.element)} {self.pick('<', '>')} {threshold}"

    def test(self):
        return self.pick(
            self.comparison,
            self.comparison,
            lambda: f"{self.comparison()} {self.pick('and', 'or', 'and not')} {self.comparison()}",
            *[f"{i} % 3 == 1" for i in self.indices],
        )

    def simple(self):
        return self.pick(
            lambda: f"{self.element()} = {self.scalar()}",
            lambda: f"{self.element()} += 0.3 * np.sin({self.scalar()})",
            lambda: f"{self.view()}[:] = {self.triple()}",
            lambda: f"{self.view()}[...] {self.pick('+=', '-=')} 0.1 * {self.triple()}",
            lambda: f"{self.pick('a', 'b', 'v', 'A')} *= np.cos({self.scalar()})",
            lambda: f"{self.pick('s', 't')} = 0.5 * {self.pick('s', 't')} + 0.5 * {self.scalar()}",
            lambda: f"b[[1, 5, 1]] = {self.triple()}",
            lambda: f"np.add.at(a, [2, 2, 0], 0.1 * np.sin({self.triple()}))",
            lambda: f"{(name := self.pick('a', 'b', 'A'))}[{name} > 0.613] = {self.scalar()}",
            lambda: f"np.sin({self.triple()}, out={self.view()})",
            lambda: f"np.copyto({self.view()}, {self.triple()})",
            lambda: f"{self.view()}.fill({self.scalar()})",
            lambda: f"b[:{(i := self.position(6))}] = 0.9 * a[:{i}]",
            lambda: self.pick("a[1:] = a[:-1]", "b[:] = b[::-1]", "A[:, :3] = A[:, :3].T"),
            lambda: self.pick("b = np.sin(b + a)", "b = b.copy()", "A = A * 0.9"),
            lambda: self.pick("a, b = b, a", f"v = {self.view()}", "v = np.cos(v)"),
        )

    def statement(self, depth):
        kinds = ["simple"] * 4 + ["if", "for", "while", "exit"] * (depth < 2)
        kind = self.pick(*kinds)
        if kind == "simple":
            return [self.simple()]
        if kind == "exit":
            jumps = ["break", "continue"] * bool(self.indices)
            return [f"if {self.test()}:", f"    {self.pick(*jumps, 'return s + np.sum(v)')}"]
        if kind == "if":
            lines = [f"if {self.test()}:", *self.block(depth)]
            return lines + self.pick([], lambda: ["else:", *self.block(depth)])
        i = f"i{next(self.names)}"
        if kind == "for":
            bounds = ["2", "9", "10, 0, -1", "int(np.sum(b > 0.291))"]
            head = [f"for {i} in range({self.pick(*bounds, *[f'{j} % 4' for j in self.indices])}):"]
        else:
            head = [f"{i} = 0", f"while {i} < 4 and ({self.test()}):", f"    {i} += 1"]
        self.indices.append(i)
        body = self.block(depth)
        self.indices.pop()
        return head + body

    def block(self, depth, most=3):
        count = self.draw(st.integers(1, most))
        return [f"    {line}" for _ in range(count) for line in self.statement(depth + 1)]


@st.composite
def programs(draw):
    writer = Writer(draw)
    return HEAD + "\n".join([*writer.block(-1, 2), *writer.block(-1, 2), TAIL])


def define(source):
    file = f"<program {next(_FILES)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"np": np, "math": math, "W": WEIGHTS}
    exec(compile(source, file, "exec"), namespace)
    return namespace["program"]


def is_fair_refusal(source, error):
    """Which array a name holds may depend on data only if a branch or loop rebinds one."""
    rebinds = ("a, b = ", "v = ", "b = ", "A = ")
    inner = [line.strip() for line in source.splitlines() if line.startswith(" " * 8)]
    return any(x.startswith(rebinds) for x in inner) and "may share memory" in str(error)


def check_against_numpy(source, backend="numpy"):
    """False if the program was refused, with reason; an AssertionError if it came out wrong."""
    program, rng = define(source), np.random.default_rng(0)
    compiled = gs.value_and_grad(program, (0, 1), backend=backend)
    for _ in range(2):
        x, M, dx, dM = (rng.normal(size=shape) for shape in [6, (3, 4)] * 2)
        try:
            value, (grad_x, grad_M) = compiled(x, M)
        except gs.TraceError as error:
            if is_fair_refusal(source, error):
                return False
            raise
        np.testing.assert_allclose(value, program(x, M), rtol=1e-9, atol=1e-9)
        slope = np.sum(grad_x * dx) + np.sum(grad_M * dM)
        # A step may cross a branch's threshold, so one of several must agree.
        differences = [
            (program(x + h * dx, M + h * dM) - program(x - h * dx, M - h * dM)) / (2 * h)
            for h in (1e-5, 1e-6, 1e-8)
        ]
        assert np.isclose(differences, slope, rtol=1e-5, atol=1e-6).any(), (slope, differences)
    assert compiled.cache_info().misses == 1
    return True


def check_optimiser_keeps_finite(source, special):
    """On zeros, infinities and NaN, what is finite as written must stay finite and the same."""
    program, rng = define(source), np.random.default_rng(1)
    x, M = rng.normal(size=6), rng.normal(size=(3, 4))
    for position, value in special:
        (x if position < 6 else M).flat[position if position < 6 else position - 6] = value
    try:
        with np.errstate(all="ignore"):
            results = [
                gs.value_and_grad(program, (0, 1), optimize=level)(x, M)
                for level in ("none", "default")
            ]
    except gs.TraceError as error:
        if not is_fair_refusal(source, error):
            raise
        return
    written, optimised = (np.hstack([v, dx, dM.ravel()]) for v, (dx, dM) in results)
    finite = np.isfinite(written)
    np.testing.assert_allclose(optimised[finite], written[finite], rtol=1e-7, atol=1e-9)


def quietly(examples):
    return settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )


def main(count, start=0):
    outcomes, seen = collections.Counter(), set()

    @seed(start)
    @quietly(4 * count)
    @given(programs())
    def run(source):
        if source in seen:
            return
        seen.add(source)
        try:
            outcomes["passed" if check_against_numpy(source) else "refused"] += 1
        except Exception:
            outcomes["failed"] += 1
            print(source, traceback.format_exc(limit=-3), sep="\n", flush=True)
        if len(seen) % 100 == 0 or len(seen) == count:
            print(dict(outcomes), flush=True)
        if len(seen) == count:
            sys.stdout.flush()
            raise KeyboardInterrupt

    try:
        run()
    except KeyboardInterrupt:
        sys.exit(bool(outcomes["failed"]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
