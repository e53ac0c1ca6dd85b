"""NumPy functions as ops of other frameworks, each of which is imported only when asked for."""

from __future__ import annotations

import functools
from typing import Unpack

from gradsmith.api.compiled import compile_with
from gradsmith.api.frameworks.array_functions import on_copies
from gradsmith.compiler.options import Keywords
from gradsmith.symbolic.ir.types import Function


def as_torch(f: Function, **keywords: Unpack[Keywords]) -> Function:
    """`f` as a function of PyTorch's CPU tensors, which autograd differentiates to any order.

    Parameters
    ----------
    f : callable
        NumPy code. It gets an array for each tensor, and its other arguments as they are.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> import torch
    >>> x = torch.tensor(3.0, requires_grad=True)
    >>> torch.autograd.grad(gs.as_torch(np.square)(x), x)
    (tensor(6.),)
    """
    from gradsmith.api.frameworks.torch_op import call

    return _bound(call, f, keywords)


def as_jax(f: Function, **keywords: Unpack[Keywords]) -> Function:
    """`f` as a function of JAX's arrays, for `jit`, `vmap` and derivatives of any order and mode.

    Parameters
    ----------
    f : callable
        NumPy code. It gets a NumPy array for each of JAX's, and its other arguments as they are.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> import jax
    >>> float(jax.grad(gs.as_jax(np.square))(3.0))
    6.0
    """
    from gradsmith.api.frameworks.jax_op import call

    return _bound(call, f, keywords)


def as_pytensor(f: Function, **keywords: Unpack[Keywords]) -> Function:
    """`f` as a function of PyTensor's variables, such as a PyMC model's, with their gradients.

    Parameters
    ----------
    f : callable
        NumPy code. It gets an array for each variable, and its other arguments as they are.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> import pytensor
    >>> x = pytensor.tensor.dscalar("x")
    >>> pytensor.grad(gs.as_pytensor(np.square)(x), x).eval({x: 3.0}, mode="FAST_COMPILE")
    array(6.)
    """
    from gradsmith.api.frameworks.pytensor_op import call

    return _bound(call, f, keywords)


def _bound(call: Function, f: Function, keywords: Keywords) -> Function:
    """A partial, since that pickles wherever the compiled function does."""
    bound = functools.partial(call, compile_with(f, on_copies, **keywords))
    bound.__name__ = getattr(f, "__name__", "function")  # type: ignore[attr-defined]
    bound.__doc__ = f.__doc__
    return bound
