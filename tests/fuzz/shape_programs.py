"""Random plain-NumPy programs over arrays with axes of length 0, 1, 2 and sometimes 3.

A program is `f(x, y, k)`: `x` and `y` are float arrays, and `k` holds the integers that are known
only at run time. It also runs on complex arrays, whose order is that of their real parts, so a
complex step gives its gradient.

Programs stay within what the docs promise: a length that depends on data is never broadcast from
1, and paths never join two different fixed shapes. So gradsmith has no reason to refuse one.
"""

import contextlib
import copy
import dataclasses
import random
import re
import textwrap

import numpy as np

ERRORS = (IndexError, ValueError)
CALLS = 5
INTEGERS = 4


@dataclasses.dataclass
class Statement:
    """Code that sets `t`, which then gets a name of its own."""

    code: str
    broadcasts: tuple[str, ...] = ()  # expressions that the code broadcasts against each other
    only_sizes_fail: bool = False  # its errors must then show even if only its shape is used


@dataclasses.dataclass
class Program:
    blocks: list[str]
    calls: list[tuple[np.ndarray, np.ndarray, np.ndarray]]

    @property
    def source(self):
        body = "\n".join(["total = 0.0", *self.blocks, "return total"])
        return f"import numpy as np\n\n\ndef f(x, y, k):\n{indented(body)}\n"

    def errors(self, call):
        """The types of error that a call may raise, since compiled code may meet any one first."""
        names, found = namespace(call), set()
        for block in self.blocks:
            try:
                exec(block, names)
            except ERRORS as error:
                found.add(next(kind for kind in ERRORS if isinstance(error, kind)))
            except NameError:  # it needs the result of a block that failed
                return ERRORS
        return tuple(found)


def indented(code):
    return textwrap.indent(code, "    ")


def namespace(call):
    return {"np": np, "total": 0.0, **dict(zip("xyk", copy.deepcopy(call), strict=True))}


class Generator:
    """Runs each new statement on every call's values, to keep most calls free of errors."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        numbers = np.random.default_rng(seed)
        shapes = [self.shape(), self.shape()]
        self.calls = [
            (*[numbers.uniform(-1, 1, shape) for shape in shapes], self.integers())
            for _ in range(CALLS)
        ]
        self.running = [namespace(call) for call in self.calls]  # the calls that have not failed
        self.arrays = ["x", "y"]
        self.fixed = {"x", "y"}  # the arrays whose shape surely does not depend on data
        self.counter = None  # the name of the enclosing loop's counter

    def program(self):
        blocks, count = [], self.random.randint(1, 4)
        kinds = [self.read, self.write] * 3 + [self.branch, self.loop] * 2
        kinds += [self.reduction, self.product, self.elementwise, self.rearrangement]
        while len(blocks) < count:
            statement = self.pick(*kinds)(self.array())
            if block := self.accepted(statement, f"v{len(blocks)}"):
                blocks.append(block)
        return Program(blocks, self.calls)

    def accepted(self, statement, name):
        """The statement and a use of its result, or None if it is not worth having."""
        if not all(self.may_broadcast(statement.broadcasts, names) for names in self.running):
            return None
        code = re.sub(r"\bt\b", name, statement.code)
        survivors = []
        for names in self.running:
            with contextlib.suppress(*ERRORS):
                exec(code, after := dict(names))
                survivors.append(after)
        fails_often = 2 * len(survivors) < len(self.running) and self.chance(0.8)
        if not survivors or fails_often or any(after[name].size > 60 for after in survivors):
            return None
        self.running = survivors
        rank = survivors[0][name].ndim
        if 0 < rank < 4:
            self.arrays.append(name)
        if self.is_fixed(statement.code):
            self.fixed.add(name)
        if rank and statement.only_sizes_fail and self.chance(0.3):
            size = self.pick(f"len({name})", f"{name}.shape[-1]", f"{name}.size")
            return f"{code}\ntotal += np.sum(np.sin(x)) * {size}"
        weights = f"np.cos(np.arange({name}.size)).reshape({name}.shape)"
        return f"{code}\ntotal += np.sum(np.sin({name} + {self.pick(weights, '0.5')}))"

    def is_fixed(self, code):
        arrays = set(re.findall(r"\bv\d+\b", code))
        return arrays <= self.fixed and not re.search(r"\b[ki]\b|[<>]", code)

    def may_broadcast(self, expressions, names):
        """False if NumPy would stretch or drop an axis whose length of 1 may depend on data."""
        try:
            shapes = [np.shape(eval(expression, names)) for expression in expressions]
        except ERRORS:
            return True
        return all(
            self.is_fixed(expression)
            or not any(
                length == 1 and other[axis:][:1] != (1,)
                for other in shapes
                for axis, length in enumerate(shape, -len(shape))
            )
            or (len(set(shapes)) == 1)
            for expression, shape in zip(expressions, shapes, strict=True)
        ) and (len(set(map(len, shapes))) < 2 or all(map(self.is_fixed, expressions)))

    # Small parts

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self):
        return tuple(self.pick(0, 1, 1, 1, 2, 2, 2, 3) for _ in range(self.pick(1, 1, 2, 2, 2, 3)))

    def integers(self):
        return np.array([self.pick(-4, -2, -1, -1, 0, 0, 0, 1, 1, 2, 3) for _ in range(INTEGERS)])

    def array(self):
        return self.pick(*self.arrays, self.arrays[-1])

    def rank(self, v):
        return self.running[0][v].ndim

    def axis(self, v):
        return self.random.randrange(self.rank(v))

    def threshold(self):
        level = f"{self.random.uniform(-0.7, 0.5):.3f}1"
        return f"{level} + 0.07 * {self.counter}" if self.counter else level

    def run_time_integer(self):
        given = f"k[{self.random.randrange(INTEGERS)}]"
        i = self.counter
        return self.pick(given, f"{i} % 3", f"{i} - 4", f"{i} % 2 + {given}") if i else given

    def integer(self):
        return self.run_time_integer() if self.chance(0.6) else self.pick(0, 0, 1, 1, -1, 2, -3)

    def slice(self, *, run_time=False):
        bounds = [self.pick("", self.integer()), self.pick("", self.integer())]
        if run_time:
            # A loop's counter alone would not do: it is a plain int where the loop is unrolled.
            shift = f" + {self.counter} % 2" if self.counter and self.chance(0.5) else ""
            bounds[self.pick(0, 1)] = f"k[{self.random.randrange(INTEGERS)}]{shift}"
        return "{}:{}{}".format(*bounds, self.pick("", "", "", "", ":2", ":-1", ":-2"))

    def mask(self, v, axis):
        others = tuple(other for other in range(self.rank(v)) if other != axis)
        return f"{v}.sum({others}) > {self.threshold()}" if others else f"{v} > {self.threshold()}"

    def key(self, v):
        if self.chance(0.08):
            return f"{v} > {self.threshold()}"
        entries = [
            self.pick(":", self.slice(), self.slice(), self.slice(), str(self.integer()))
            for _ in range(self.random.randint(1, self.rank(v)))
        ]
        if self.chance(0.25):
            axis = self.random.randrange(len(entries))
            positions = f"k[:{self.pick(0, 1, 2)}]"
            entries[axis] = self.pick(self.mask(v, axis), self.mask(v, axis), positions, "[0, -1]")
        elif self.chance(0.15):
            entries.insert(self.random.randint(0, len(entries)), self.pick("None", "..."))
        return ", ".join(entries)

    def test(self, v):
        return self.pick(
            f"{self.run_time_integer()} > 0",
            f"np.sum({v}) > {self.threshold()}",
            f"np.sum(y) > {self.threshold()}",
            f"{v}.size > 1",
        )

    def resized(self, v, like):
        """`v` with a length that depends on data. It has the rank of the array `like`."""
        axis = self.axis(like)
        mask = re.sub(rf"\b{like}\b", v, self.mask(like, axis))
        part = f"{v}[{':, ' * axis}{self.pick(mask, mask, self.slice(run_time=True))}]"
        longer = f"np.concatenate([{part}, np.cos({v}[{':, ' * axis}:1])], {axis})"
        return self.pick(part, f"np.sin({part})", f"1.1 * {part}", longer)

    def update(self, v):
        """A write into `t`, which has the shape of `v`."""
        key = self.key(v)
        value = self.pick("0.25", "np.sum(np.cos(y))", f"np.cos({v}[{key}])", f"np.sin(t[{key}])")
        if self.chance(0.1) and "None" not in key:
            return f"np.add.at(t, np.s_[{key}], {value})"
        return f"t[{key}] {self.pick('=', '=', '+=', '*=', '-=')} {value}"

    # Statements

    def read(self, v):
        w = self.array()
        # By an accident of NumPy's, an empty mask fits an axis of any length.
        if self.chance(0.2) and all(len(names[w]) for names in self.running):
            return Statement(f"t = {v}[{self.mask(w, 0)}]", only_sizes_fail=True)
        return Statement(f"t = {v}[{self.key(v)}]")

    def write(self, v):
        start = self.pick(f"{v}.copy()", f"{v} * 2", f"np.ones_like({v})", f"np.zeros_like({v})")
        if self.chance(0.15):
            return Statement(f"t = {start}\npart = t[{self.slice()}]\npart += np.sum(x) + part")
        if self.chance(0.25):
            w, key = self.array(), self.key(v)
            value = f"{w}[{self.key(w)}]"
            return Statement(f"t = {start}\nt[{key}] = {value}", (f"{v}[{key}]", value))
        return Statement(f"t = {start}\n{self.update(v)}")

    def reduction(self, v):
        name = self.pick("sum", "prod", "prod", "max", "min", "cumsum", "cumprod")
        keep = ", keepdims=True" * (self.chance(0.3) and not name.startswith("cum"))
        part = self.pick(v, f"{v}[{self.slice()}]", f"np.cos({v}[..., {self.slice()}])")
        return Statement(f"t = np.{name}({part}, axis={self.pick(None, self.axis(v))}{keep})")

    def product(self, v):
        w, cut = self.array(), self.slice()
        forms = [f"np.outer({v}[{cut}], {w})", f"np.tensordot({v}[{cut}], {v}[{cut}], (0, 0))"]
        if max(self.rank(v), self.rank(w)) < 3:
            forms += [f"{v} @ {w}", f"{v}[..., {cut}] @ {w}[{cut}]", f"np.dot({v}, {v}.T)"]
        return Statement(f"t = {self.pick(*forms)}", only_sizes_fail=True)

    def elementwise(self, v):
        w = self.array()
        a, b = (self.pick(z, f"{z}[{self.slice()}]", self.resized(z, z)) for z in (v, w))
        form = self.pick("({}) + {}", "({}) * ({})", "np.where({0} > 0.1, {0}, {1})")
        return Statement(f"t = {form.format(a, b)}", (a, b), only_sizes_fail=True)

    def rearrangement(self, v):
        w, part = self.array(), self.pick(v, f"{v}[{self.slice()}]")
        form = self.pick(
            f"{part}.T",
            f"{part}.ravel()",
            f"{part}.reshape({self.pick('-1, 1', '2, -1', '1', '1, 2')})",
            f"np.concatenate([{part}, {w}])",
            f"np.append({part}, {w})",
            f"np.stack([{part}, {v}], {self.pick(0, -1)})",
            f"np.flip({part})",
            f"np.roll({part}, 1, 0)",
            f"np.diff({part}, axis=0)",
            f"np.repeat({part}, 2, 0)",
            f"np.full({part}.shape, np.sum(y))",
        )
        return Statement(f"t = {form}", only_sizes_fail=True)

    def branch(self, v):
        arms = [self.resized(v, v), self.pick(v, f"np.cos({v})", self.resized(v, v))]
        if self.chance(0.25):
            arms = [f"{v}[{v} > {self.threshold()}]", f"{self.array()}.ravel()"]
        self.random.shuffle(arms)
        test = self.test(v)
        code = self.pick(
            f"t = {arms[0]} if {test} else {arms[1]}",
            f"t = {arms[0]}\nif {test}:\n    t = {arms[1]}",
        )
        return Statement(code, only_sizes_fail=True)

    def loop(self, v):
        count = self.pick("9", "k[0] + 1", "k[1]", f"len({v})")
        self.counter = "i"
        resizes = self.chance(0.55)
        if resizes:
            body = f"t = {self.resized('t', v)}"
        else:
            body = self.pick(self.update(v), f"t = np.sin(t + np.sum({v}[{self.key(v)}] ** 2))")
        if self.chance(0.3):
            body = f"if {self.test('t')}:\n{indented(body)}"
        if self.chance(0.3):
            body += "\ntotal += np.sum(np.cos(t)) / (1 + len(t))"
        self.counter = None
        loop = f"for i in range({count}):\n{indented(body)}"
        if self.chance(0.25):
            loop = f"i = 0\nwhile i < 4 and {self.test('t')}:\n{indented(body)}\n    i += 1"
        return Statement(f"t = {v}.copy()\n{loop}", only_sizes_fail=resizes)


def random_program(seed):
    return Generator(seed).program()
