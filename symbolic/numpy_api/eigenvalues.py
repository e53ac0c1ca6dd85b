"""`numpy.linalg.eig` and `eigvals`, whose results are real where no eigenvalue is complex."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.numpy_api.linalg import matrices
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import matrix_equations as ops
from gradsmith.symbolic.tracer.paths import ask_for_a_path, followed_value
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def comes_out_real(a: Tensor, result: Tensor, call: str) -> bool | None:
    """Whether a real `a` gives this call no imaginary parts; None if no one answer serves."""
    if a.dtype.kind == "c":
        return False
    answer = followed_value(~(abs(result.imag) > 0).any())
    if answer is None:
        ask_for_a_path(
            f"whether {call} is real depends on values that differ within one call; give it "
            "complex numbers, as in a.astype(complex)"
        )
    return None if answer is None else bool(answer)


def _is_real(a: Tensor, eigenvalues: Tensor, call: str) -> bool:
    is_always_complex = np.linalg.eigvals(np.eye(1)).dtype.kind == "c"  # it depends on the version
    return not is_always_complex and bool(comes_out_real(a, eigenvalues, call))


@overloads("numpy.linalg.eig")
def eig(a: Operand) -> EigResult:
    a = matrices(a)
    w, v = ops.eig(a, library="numpy")
    return EigResult(ew.real(w), ew.real(v)) if _is_real(a, w, "eig") else EigResult(w, v)


@overloads("numpy.linalg.eigvals")
def eigvals(a: Operand) -> Tensor:
    a = matrices(a)
    w = ops.eigvals(a, library="numpy")
    return ew.real(w) if _is_real(a, w, "eigvals") else w
