"""A compiled function as a `torch.autograd.Function`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gradsmith.api.compiled import Compiled
from gradsmith.api.frameworks.array_functions import ArrayFunction, Results
from gradsmith.symbolic.trees import Tree


def call(compiled: Compiled, /, *args: Tree, **kwargs: Tree) -> Tree:
    function, tensors = ArrayFunction.of_call(compiled, (args, kwargs), torch.is_tensor)
    for x in tensors:
        if x.device.type != "cpu":
            raise TypeError(f"{function.name} runs on the CPU, and got a tensor on {x.device}")
    run = _Run(function)
    outputs = _Op.apply(run, *tensors)
    assert run.results is not None
    return run.results.build(outputs)


class _Run:
    """One application of a function. A derivative's has the `results` of the first."""

    def __init__(self, function: ArrayFunction, results: Results | None = None) -> None:
        self.function, self.results = function, results

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if self.results is None:
            self.results = self.function.results(arrays)
        else:
            self.results.outside.require_unchanged()
        return self.function(*arrays)


def _is_float(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(run: _Run, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arrays = run([x.numpy(force=True) for x in tensors])
        # PyTorch takes neither negative strides nor memory that it may not write to.
        return tuple(torch.from_numpy(np.require(x, requirements="CW")) for x in arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.run, *tensors = inputs
        ctx.floats = [_is_float(x) for x in output]
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)  # a zero times an unused result's infinite slope is NaN

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        operands = tuple(i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        given = {i: g for i, g in enumerate(cotangents) if g is not None and ctx.floats[i]}
        found = {}
        if given:
            run = _Run(ctx.run.function.pullback(operands, tuple(given)), ctx.run.results)
            outputs = _Op.apply(run, *given.values(), *ctx.saved_tensors)
            found = dict(zip(operands, outputs, strict=True))
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], run: _Run, *tensors: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, ...], int]:
        pairs = list(zip(tensors, axes[1:], strict=True))
        rows = [
            _Op.apply(run, *[x if axis is None else x.select(axis, i) for x, axis in pairs])
            for i in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0
