"""The check on every timed result: plain NumPy's value, and its central differences."""

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.tools import leaves, map_arrays
from benchmarks.worker import ToolError

STEP = 1e-6
DIRECTIONS = 3  # for each array in the first argument
TOLERANCE = {"float64": 1e-6, "float32": 1e-3}


class Reference:
    """Slopes along random directions, in float64. No differentiation tool takes part."""

    def __init__(self, objective, args):
        self.inputs = leaves(args[0])
        first, *rest = map_arrays(lambda x: x.astype(float) if x.dtype.kind == "f" else x, args)
        rng = np.random.default_rng(1)

        def moved(index, offset):
            arrays = leaves(first)
            arrays[index] = arrays[index] + offset
            return objective(tuple(arrays) if isinstance(first, tuple) else arrays[0], *rest)

        self.slopes = []
        with threadpool_limits(1):  # no thread of this process may be spinning when timing starts
            self.value = float(objective(first, *rest))
            for index, array in enumerate(self.inputs):
                for direction in rng.normal(size=(DIRECTIONS, *array.shape)):
                    rise = moved(index, STEP * direction) - moved(index, -STEP * direction)
                    self.slopes.append((index, direction, rise / (2 * STEP)))

    def check(self, result):
        """Raise `ToolError` unless a `FirstCall` has the right value and gradient."""
        tolerance = TOLERANCE[self.inputs[0].dtype.name]
        if not abs(result.value - self.value) <= tolerance * abs(self.value):
            raise ToolError(f"wrong value: {result.value}, not {self.value}")
        if result.gradients is None:
            return
        shapes = [gradient.shape for gradient in result.gradients]
        if shapes != [array.shape for array in self.inputs]:
            raise ToolError(f"wrong gradient shapes: {shapes}")
        for index, direction, expected in self.slopes:
            gradient = result.gradients[index].astype(np.float64)
            slope = np.sum(gradient * direction)
            # The norm is the typical size of a slope, where one slope may be near 0 by chance.
            if not abs(slope - expected) <= tolerance * np.sqrt(np.sum(gradient**2)) < np.inf:
                raise ToolError(f"wrong gradient for array {index}: slope {slope}, not {expected}")
