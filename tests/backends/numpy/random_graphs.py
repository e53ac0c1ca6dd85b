"""Random graphs that mix views, updates, products, branches and loops."""

import numpy as np

from gradsmith.symbolic.ops import elementwise, indexing
from gradsmith.symbolic.ops.contraction import contract_by
from gradsmith.symbolic.ops.shape import broadcast_to, zero_cotangent
from gradsmith.symbolic.tracer import bodies
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


class RandomProgram:
    """Draws the same program for a seed, however often a loop's body is traced."""

    def __init__(self, seed, lengths, depth=0, flow=True):
        self.rng = np.random.default_rng(seed)
        self.lengths, self.depth, self.flow = lengths, depth, flow

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def recent(self):
        return self.pick(self.pool[-3:] if self.rng.random() < 0.6 else self.pool)

    def shape(self):
        return tuple(self.pick(self.lengths) for _ in range(self.pick([0, 1, 2, 2, 3])))

    def like(self, shape, dtype=np.float64):
        """Some earlier value, cut, reduced or broadcast to this shape."""
        same = [x for x in self.pool if x.shape == shape]
        if same and self.rng.random() < 0.6:
            return self.pick(same).astype(dtype)
        x = self.recent()
        x = np.transpose(x, self.rng.permutation(x.ndim).tolist())
        while x.ndim > len(shape):
            x = x[-1] if self.rng.random() < 0.5 else np.mean(x, axis=0)
        for axis in range(-x.ndim, 0):
            length = shape[axis] if x.shape[axis] >= shape[axis] else 1
            start = int(self.rng.integers(x.shape[axis] - length + 1))
            x = x[(..., slice(start, start + length), *[slice(None)] * (-axis - 1))]
        return broadcast_to(x.astype(dtype), shape)

    def key(self, x):
        key, indices = [], []
        index_shape = self.pick([(), (), (3,), (2, 2), (1,)])
        for length in x.shape:
            kind = self.pick(["whole", "whole", "span", "span", "back", "fixed", "operand"])
            start = int(self.rng.integers(min(length, 2)))
            if kind == "operand":
                positions = as_tensor(self.rng.integers(-length, length, index_shape))
                indices.append((positions + self.iteration) % length if self.depth else positions)
            spans = {
                "whole": indexing.Span(0, length),
                "span": indexing.Span(start, max(length - 1, 1)),
                "back": indexing.Span(length - 1, (length + 1) // 2, -2),
            }
            key.append(spans.get(kind, start if kind == "fixed" else indexing.OPERAND))
        return tuple(key), indices

    def binary(self, x):
        y = self.like(x.shape, x.dtype)
        masks = self.pick([(True, False), (False, True), (True, True)])
        return self.pick(
            [
                lambda: x + y,
                lambda: y - x,
                lambda: x * np.tanh(y),
                lambda: np.maximum(x, y),
                lambda: x / (1.5 + y * y),
                lambda: np.where(y > 0.123, x, 0),
                lambda: np.where(y > 0.123, 0, x),
                lambda: np.where(y > 0.123, x, -y),
                lambda: (y > 0.123) * x,
                lambda: elementwise.masked_multiply(x, np.sin(y), masks=masks),
                lambda: elementwise.masked_divide(x, 2 + np.sin(y)),
            ]
        )()

    def unary(self, x):
        return self.pick(
            [
                np.sin,
                np.negative,
                np.abs,
                lambda x: np.sign(x - 0.123),
                lambda x: 0.5 * x,
                lambda x: 1 - x,
            ]
        )(x)

    def rearranged(self, x):
        shape = self.rng.permutation([*x.shape, 1]).tolist()
        return self.pick(
            [
                lambda: np.transpose(x, self.rng.permutation(x.ndim).tolist()),
                lambda: x.reshape(shape[-3:]) if x.ndim < 3 else x.reshape(-1, x.shape[-1]),
                lambda: self.like(self.shape()),
                lambda: np.stack([x, self.like(x.shape)], -1) if x.ndim < 3 else x,
                lambda: np.concatenate([x, self.like(x.shape)])[::2] if x.ndim else x,
                lambda: np.cumsum(x, axis=0) / x.shape[0] if x.ndim else x,
            ]
        )()

    def reduced(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.5)
        return self.pick([np.mean, np.mean, np.max, np.min])(x, axis=axes)

    def product(self, x):
        lengths = dict(enumerate(x.shape)) | {3: self.pick(self.lengths), 4: 2}
        right = [int(i) for i in self.rng.permutation(list(lengths)) if self.rng.random() < 0.6][:3]
        names = self.rng.permutation(sorted({*range(x.ndim), *right})).tolist()
        out = [name for name in names if self.rng.random() < 0.6][:3]
        y = self.like(tuple(lengths[name] for name in right), x.dtype)
        masks = self.pick([(False, False), (False, False), (True, False)])
        return np.tanh(0.1 * contract_by(x, range(x.ndim), y, right, out, masks))

    def read(self, x):
        key, indices = self.key(x)
        part = indexing.index(x, *indices, key=key)
        return part if part.ndim <= 3 else x

    def written(self, x):
        key, indices = self.key(x)
        old = indexing.index(x, *indices, key=key)
        source = self.like(old.shape, x.dtype)
        op, source, x = self.pick(
            [
                (indexing.add_at, source, x),
                (indexing.add_at, source, zero_cotangent(x._type)),
                (indexing.assign_out_, source, x),
                (indexing.assign_out_, old + source, x),
            ]
        )
        return op(x, source, *indices, key=key)

    def body(self, state, iteration):
        """A function of the state and of earlier values that gives a new state."""
        inner = RandomProgram(self.body_seed, self.lengths, self.depth + 1)
        values = inner.run([*self.pool[-4:], *state], 3, iteration)
        ends = []
        for x in state:
            updated = inner.written(x) if inner.rng.random() < 0.5 else inner.like(x.shape, x.dtype)
            same = [y for y in values if y._type == x._type]
            ends.append(Tensor(inner.pick([updated, updated, inner.pick(same)])._node))
        return ends

    def nested(self, x):
        if self.depth >= 2 or not self.flow:
            return self.written(x)
        state = [Tensor(y._node) for y in (x, self.recent(), self.recent())]
        seeds = self.rng.integers(1 << 30, size=2)

        def body(seed, state, iteration=self.iteration):
            self.body_seed = seed
            return self.body(state, iteration)

        results = self.pick(
            [
                lambda: bodies.branch(
                    np.mean(x) > 0.123, lambda: body(seeds[0], state), lambda: body(seeds[1], state)
                ),
                lambda: bodies.branch(
                    np.mean(x) > 0.123, lambda: body(seeds[0], state), lambda: state
                ),
                lambda: bodies.run_apart(lambda: body(seeds[0], state), (("over", "ignore"),)),
                lambda: bodies.repeat(lambda i, s: (body(seeds[0], s, i), i < 2), state),
                lambda: bodies.repeat(
                    lambda i, s: (body(seeds[0], s, i), True),
                    state,
                    iterations=self.pick([0, 2, 3]),
                ),
            ]
        )()
        self.pool += results[1:]
        return results[0]

    def run(self, inputs, steps, iteration=0):
        self.pool, self.iteration = list(inputs), iteration
        moves = [self.binary] * 3 + [self.written] * 2
        moves += [self.unary, self.rearranged, self.reduced, self.product, self.read, self.nested]
        for _ in range(steps):
            self.pool.append(Tensor(self.pick(moves)(self.recent())._node))
        return self.pool
