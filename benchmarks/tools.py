"""Each tool's best ordinary way to compute a workload's value and gradient.

A tool is a function `(objective, args)` that does the untimed set-up (imports, moving the
arguments to the tool's own arrays) and returns the call to time. All compiling happens in the
first such call. Peers run the workloads' own source, with `np` bound to their namespace.
"""

import functools
import runpy
import types

import numpy as np

from benchmarks import loops, workloads


def leaves(tree):
    return list(tree) if isinstance(tree, tuple | list) else [tree]


def map_arrays(convert, tree):
    if isinstance(tree, tuple):
        return tuple(map_arrays(convert, branch) for branch in tree)
    return convert(tree) if isinstance(tree, np.ndarray) else tree


def ported(objective, library, **replacements):
    """`objective` from a fresh copy of its module, in which `np` is `library`."""
    namespace = types.ModuleType(library.__name__)
    vars(namespace).update(vars(library), **replacements)
    name = objective.__name__
    module = loops if name in workloads.WITH_CONTROL_FLOW else workloads
    function = runpy.run_path(module.__file__)[name]
    function.__globals__["np"] = namespace
    return function


def python_fold(step, carry, constants, xs=None, length=None):
    for x in [None] * length if xs is None else xs:
        carry = step(carry, x, *constants)
    return carry


def python_branch(test, then, otherwise):
    return then() if test else otherwise


def branch_by(where):
    return lambda test, then, otherwise: where(test, then(), otherwise)


def plain_numpy(objective, args):
    return lambda: (objective(*args), None)


def gradsmith(objective, args, **options):
    import gradsmith as gs

    return functools.partial(gs.value_and_grad(objective, **options), *args)


def jax_jit(objective, args):
    import jax
    import jax.numpy as jnp

    def fold(step, carry, constants, xs=None, length=None):
        return jax.lax.scan(lambda c, x: (step(c, x, *constants), None), carry, xs, length)[0]

    jax.config.update("jax_enable_x64", True)
    function = ported(
        objective,
        jnp,
        fold=fold,
        branch=branch_by(jnp.where),
        add_interior=lambda u, v: u + jnp.pad(v, 1),
    )
    static = [i for i, arg in enumerate(args) if isinstance(arg, int)]
    compiled = jax.jit(jax.value_and_grad(function), static_argnums=static)
    on_device = jax.block_until_ready(map_arrays(jax.device_put, args))

    def call():
        result = compiled(*on_device)
        result[0].block_until_ready()  # all outputs of one executable become ready together
        return result

    return call


def pytorch(objective, args, compiled=False):
    import torch

    def compile_(function):
        return torch.compile(function, dynamic=False) if compiled else function

    torch.set_default_dtype(torch.float64)  # for `eye` and scalars, as in NumPy
    compile_step = functools.cache(compile_)
    function = ported(
        objective,
        torch,
        max=torch.amax,
        min=torch.amin,
        fold=lambda step, *rest, **named: python_fold(compile_step(step), *rest, **named),
        branch=branch_by(torch.where) if compiled else python_branch,
        add_interior=lambda u, v: u + torch.nn.functional.pad(v, (1, 1, 1, 1)),
    )
    # Compiling a whole loop would unroll it, so there the step is compiled instead.
    if objective.__name__ not in workloads.WITH_CONTROL_FLOW:
        function = compile_(function)
    tensors = map_arrays(torch.tensor, args)
    wanted = [leaf.requires_grad_() for leaf in leaves(tensors[0])]

    def call():
        value = function(*tensors)
        return value.detach(), torch.autograd.grad(value, wanted)

    return call


def hips_autograd(objective, args):
    import autograd
    import autograd.numpy as anp

    function = ported(
        objective,
        anp,
        fold=python_fold,
        branch=python_branch,
        add_interior=lambda u, v: u + anp.pad(v, 1, "constant"),
    )
    return functools.partial(autograd.value_and_grad(function), *args)


def pytensor_function(objective, args):
    import pytensor
    import pytensor.tensor as pt

    def fold(step, carry, constants, xs=None, length=None):
        def body(*values):
            x, state = (None, values) if xs is None else (values[0], values[1:])
            return step(state, x, *constants)

        history = pytensor.scan(
            body, sequences=xs, outputs_info=list(carry), n_steps=length, return_updates=False
        )
        return [states[-1] for states in leaves(history)]

    function = ported(
        objective,
        pt,
        asarray=lambda value: pt.constant(value, dtype="float64"),
        fold=fold,
        branch=branch_by(pt.where),
        add_interior=lambda u, v: u[1:-1, 1:-1].inc(v),
    )
    symbols = map_arrays(lambda array: pt.tensor(dtype=array.dtype.name, shape=array.shape), args)
    arrays, inputs = (
        [leaf for arg in tree for leaf in leaves(arg) if not isinstance(leaf, int)]
        for tree in (args, symbols)
    )

    @functools.cache
    def build():
        # Without floatX, Python constants would turn a float32 model into float64.
        with pytensor.config.change_flags(floatX=arrays[0].dtype.name):
            value = function(*symbols)
            outputs = [value, *pytensor.grad(value, leaves(symbols[0]))]
            return pytensor.function(inputs, outputs, trust_input=True)

    def call():
        value, *gradients = build()(*arrays)
        return value, gradients

    return call


OURS = {
    "gradsmith": gradsmith,
    "gradsmith-native": functools.partial(gradsmith, backend="native"),
    "gradsmith-none": functools.partial(gradsmith, optimize="none"),
}
PEERS = {
    "jax": jax_jit,
    "torch": pytorch,
    "torch-compile": functools.partial(pytorch, compiled=True),
    "autograd": hips_autograd,
    "pytensor": pytensor_function,
}
VALUE_ONLY = "numpy-value"
TOOLS = {**OURS, **PEERS, VALUE_ONLY: plain_numpy}
