"""Compiling graphs with the NumPy back end alone, with no rewriting in between."""

import numpy as np

import gradsmith.symbolic.scipy_api  # noqa: F401
from gradsmith.backends.numpy import emit
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def trace(function, *arguments):
    """The input and output nodes of a function that returns a list."""
    kinds = [TensorType(np.shape(x), np.asarray(x).dtype) for x in arguments]
    with Scope():
        inputs = [new_variable("x", kind) for kind in kinds]
        return inputs, [as_tensor(y)._node for y in function(*map(Tensor, inputs))]


def build(inputs, outputs, names=None):
    """The generated function, with its module's text as `source`."""
    names = names or [f"x{i}" for i in range(len(inputs))]
    routine = emit(dict(zip(names, inputs)), [("y", node) for node in outputs], ["run"])
    lines = [*routine.imports, *routine.definitions, f"def run({', '.join(names)}):"]
    lines += [f"    {line.text}" for line in routine.body]
    source = "\n".join([*lines, f"    return [{', '.join(routine.results)}]"])
    namespace = {"ShapeError": ShapeError, **routine.arrays, **routine.functions}
    exec(source, namespace)
    namespace["run"].source = source
    return namespace["run"]


def compiled(function, *arguments, names=None):
    return build(*trace(function, *arguments), names)
