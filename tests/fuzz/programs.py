"""Random programs that mix views, writes, branches and loops."""

import itertools
import linecache
import math

import numpy as np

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

    def __init__(self, rng, most):
        self.rng = rng
        self.most = most
        self.indices = []
        self.names = itertools.count()

    def pick(self, *options):
        option = options[self.rng.integers(len(options))]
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

    def block(self, depth):
        count = self.rng.integers(self.most) + 1
        return [f"    {line}" for _ in range(count) for line in self.statement(depth + 1)]


def random_program(rng, lines, most=3):
    """The source of `program(x, M)`, with a branch or loop among at most so many `lines`.

    `most` is the most statements in a block.
    """
    while True:
        writer = Writer(rng, most)
        body = [*writer.block(-1), *writer.block(-1)]
        if len(body) <= lines and any(line.endswith(":") for line in body):
            return HEAD + "\n".join([*body, TAIL])


def random_arguments(rng):
    return rng.normal(size=6), rng.normal(size=(3, 4))


def define(source, np=np, math=math):
    file = f"<program {next(_FILES)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"np": np, "math": math, "W": WEIGHTS}
    exec(compile(source, file, "exec"), namespace)
    return namespace["program"]


def may_alias_by_data(source):
    """Which array a name holds may depend on data only if a branch or loop rebinds one."""
    rebinds = ("a, b = ", "v = ", "b = ", "A = ")
    inner = [line.strip() for line in source.splitlines() if line.startswith(" " * 8)]
    return any(line.startswith(rebinds) for line in inner)


def check_a_program(check, rng, lines, most=3):
    """Call `check` on a random source, and on another if that is rightly refused on some path."""
    while True:
        source = random_program(rng, lines, most)
        print(source)  # a failing test shows it
        try:
            return check(source)
        except gs.TraceError as error:
            if not ("may share memory" in str(error) and may_alias_by_data(source)):
                raise
