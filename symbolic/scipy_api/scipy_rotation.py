"""`scipy.spatial.transform.Rotation`, which is compiled: a stand-in holds a traced quaternion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import (
    checked,
    in_float64,
    refuse_unless,
    scipy_is_at_least,
)
from gradsmith.symbolic.numpy_api.axes import AxisLike, some_axes, with_rank
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.scipy_api import quaternions
from gradsmith.symbolic.tracer.registry import not_supported
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor, snapshot
from gradsmith.symbolic.trees import register_node

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation, Slerp

AnyRotation: TypeAlias = "Rotation | TracedRotation"

_CLASS = "scipy.spatial.transform.Rotation"


def _rotation_class() -> type[Rotation]:
    from scipy.spatial.transform import Rotation

    return Rotation


def _ending_in(value: Operand, name: str, *shape: int) -> Tensor:
    x = in_float64(value, "a rotation")
    if x._type.shape[-len(shape) :] != shape:
        raise ValueError(f"Expected `{name}` to have a shape that ends in {shape}, got {x.shape}")
    return x


def _traced(rotation: AnyRotation) -> TracedRotation:
    if isinstance(rotation, TracedRotation):
        return rotation
    if not isinstance(rotation, _rotation_class()):
        raise TypeError(f"expected a Rotation, not {type(rotation).__name__}")
    return TracedRotation(as_tensor(rotation.as_quat()))


class TracedRotation(StandIn):
    def __init__(self, quaternion: Tensor) -> None:
        self._quaternion = quaternion

    @property
    def real_type(self) -> type:
        return _rotation_class()

    def in_library(self) -> Rotation:
        return _rotation_class()(self._quaternion, normalize=False)

    @property
    def single(self) -> bool:
        return self._quaternion.ndim == 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self._quaternion.shape[:-1]

    def as_quat(self, canonical: bool = False, *, scalar_first: bool = False) -> Tensor:
        q = quaternions.canonical(self._quaternion) if canonical else snapshot(self._quaternion)
        return np.roll(q, 1, -1) if scalar_first else q

    def as_matrix(self) -> Tensor:
        return quaternions.as_matrix(self._quaternion)

    def as_rotvec(self, degrees: bool = False) -> Tensor:
        vector = quaternions.as_rotvec(self._quaternion)
        return np.rad2deg(vector) if degrees else vector

    def as_mrp(self) -> Tensor:
        return quaternions.as_mrp(self._quaternion)

    def as_euler(
        self, seq: str, degrees: bool = False, *, suppress_warnings: bool = False
    ) -> Tensor:
        angles = quaternions.as_euler(self._quaternion, seq)
        return np.rad2deg(angles) if degrees else angles

    def apply(self, vectors: Operand, inverse: bool = False) -> Tensor:
        x, matrix = _ending_in(vectors, "vectors", 3), self.as_matrix()
        return np.einsum("...ji,...j->...i" if inverse else "...ij,...j->...i", matrix, x)

    def inv(self) -> TracedRotation:
        return TracedRotation(quaternions.inverse(self._quaternion))

    def magnitude(self) -> Tensor:
        return np.linalg.norm(self.as_rotvec(), axis=-1)  # whose square is smooth at 0

    def mean(self, weights: Operand | None = None, axis: AxisLike = None) -> TracedRotation:
        q = self._quaternion
        outer = q[..., :, None] * q[..., None, :]
        if weights is not None:
            w = in_float64(weights, "a rotation")
            w = checked(w, w >= 0, ValueError, "`weights` must be non-negative.")
            outer = outer * w[..., None, None]
        moments = outer.sum(some_axes(axis, q.ndim - 1))
        signed = np.linalg.eigh(stop_gradient(moments))[1][..., -1:]
        mean = (quaternions.top_projector(moments) @ stop_gradient(signed))[..., 0]
        return TracedRotation(quaternions.normalised(mean))

    def __mul__(self, other: AnyRotation) -> TracedRotation:
        if not isinstance(other, (TracedRotation, _rotation_class())):
            return NotImplemented
        q = quaternions.product(self._quaternion, _traced(other)._quaternion)
        return TracedRotation(quaternions.normalised(q))

    def __rmul__(self, other: Rotation) -> TracedRotation:
        return _traced(other) * self if isinstance(other, _rotation_class()) else NotImplemented

    def __pow__(self, n: Operand) -> TracedRotation:
        if not isinstance(n, Tensor) and n in (1, -1):  # these keep the quaternion's sign
            return self.inv() if n == -1 else TracedRotation(self.as_quat())
        return TracedRotation(quaternions.from_rotvec(n * self.as_rotvec()))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self.single:
            raise TypeError("Single rotation has no len().")
        return len(self._quaternion)

    def __getitem__(self, key: object) -> TracedRotation:
        if self.single:
            raise TypeError("Single rotation is not subscriptable.")
        return TracedRotation(snapshot(self._quaternion[key, ...]))

    def __setitem__(self, key: object, value: AnyRotation) -> NoReturn:
        raise TraceError("a traced Rotation cannot be changed; use Rotation.concatenate")

    def __iter__(self) -> Iterator[TracedRotation]:
        return (self[i] for i in range(len(self)))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(_rotation_class(), name):
            raise AttributeError(f"'Rotation' object has no attribute {name!r}")
        real = self.known()
        if real is None:
            raise TraceError(not_supported(f"{_CLASS}.{name}"))
        return getattr(real, name)


register_node(TracedRotation, lambda x: ([x._quaternion], None), lambda _, q: TracedRotation(*q))


def _from_quat(quat: Operand, normalize: bool, scalar_first: bool) -> TracedRotation:
    q = _ending_in(quat, "quat", 4)
    q = np.roll(q, -1, -1) if scalar_first else snapshot(q)
    return TracedRotation(quaternions.normalised(q) if normalize else q)


@substitutes(_CLASS)
def construct(
    quat: Operand, normalize: bool = True, copy: bool = True, scalar_first: bool = False
) -> TracedRotation:
    return _from_quat(quat, normalize, scalar_first)


@substitutes(f"{_CLASS}.from_quat")
def from_quat(quat: Operand, *, scalar_first: bool = False) -> TracedRotation:
    return _from_quat(quat, True, scalar_first)


@substitutes(f"{_CLASS}.from_matrix")
def from_matrix(matrix: Operand, *, assume_valid: bool = False) -> TracedRotation:
    projects = not assume_valid and scipy_is_at_least("1.15.0")
    x = _ending_in(matrix, "matrix", 3, 3)
    return TracedRotation(quaternions.from_matrix(x, orthogonalises=projects))


@substitutes(f"{_CLASS}.from_rotvec")
def from_rotvec(rotvec: Operand, degrees: bool = False) -> TracedRotation:
    x = _ending_in(rotvec, "rotvec", 3)
    return TracedRotation(quaternions.from_rotvec(np.deg2rad(x) if degrees else x))


@substitutes(f"{_CLASS}.from_mrp")
def from_mrp(mrp: Operand) -> TracedRotation:
    return TracedRotation(quaternions.from_mrp(_ending_in(mrp, "mrp", 3)))


@substitutes(f"{_CLASS}.from_euler")
def from_euler(seq: str, angles: Operand, degrees: bool = False) -> TracedRotation:
    x = in_float64(angles, "a rotation")
    if len(seq) == x.ndim == 1 and not scipy_is_at_least("1.17.0"):
        x = x[:, None]  # a vector of angles was a stack of rotations
    x = _ending_in(with_rank(x, max(x.ndim, 1)), "angles", len(seq))
    return TracedRotation(quaternions.from_euler(seq, np.deg2rad(x) if degrees else x))


def _joined(rotations: AnyRotation | Iterable[AnyRotation]) -> TracedRotation:
    if isinstance(rotations, TracedRotation):
        return TracedRotation(rotations.as_quat())
    return TracedRotation(np.concatenate([np.atleast_2d(_traced(r).as_quat()) for r in rotations]))


@substitutes(f"{_CLASS}.concatenate")
def concatenate(rotations: AnyRotation | Iterable[AnyRotation]) -> TracedRotation:
    return _joined(rotations)


def _aligned(a: Operand, b: Operand, weights: Operand | None) -> tuple[TracedRotation, Tensor]:
    """Davenport's solution of Wahba's problem."""
    a, b = _ending_in(a, "a", 3), _ending_in(b, "b", 3)
    if a.shape != b.shape:
        raise ValueError(f"Expected `a` and `b` to have same shapes, got {a.shape} and {b.shape}")
    refuse_unless(a.ndim == 2 and len(a) > 1, f"{_CLASS}.align_vectors of one vector, or a stack")
    w = in_float64(np.ones(len(a)) if weights is None else weights, "a rotation")
    w = checked(w, w >= 0, ValueError, "`weights` may not contain negative values")
    w = checked(w, np.isfinite(w), TraceError, "align_vectors cannot trace an infinite weight")
    moments = a.T @ (w[:, None] * b)
    form = quaternions.outer_form(moments) + 2 * np.linalg.norm(moments) * np.eye(4)
    outer = quaternions.top_projector(form)
    best = TracedRotation(quaternions.normalised(outer[outer.diagonal().argmax()]))
    return best, np.sqrt((w[:, None] * (a - best.apply(b)) ** 2).sum())


@substitutes(f"{_CLASS}.align_vectors")
def align_vectors(
    a: Operand, b: Operand, weights: Operand | None = None, return_sensitivity: bool = False
) -> tuple[TracedRotation, Tensor]:
    refuse_unless(not return_sensitivity, f"{_CLASS}.align_vectors with return_sensitivity")
    return _aligned(a, b, weights)


def _on_stand_in(name: str) -> Function:
    """A method of a real rotation, given traced arguments."""
    method = getattr(TracedRotation, name)
    return lambda self, *args, **kwargs: method(_traced(self), *args, **kwargs)


for _name in ("apply", "mean", "__getitem__", "__mul__", "__pow__"):
    substitutes(f"{_CLASS}.{_name}")(_on_stand_in(_name))


def _new_slerp(times: Operand, rotations: AnyRotation) -> Slerp:
    from scipy.spatial.transform import Slerp

    keys, times = _traced(rotations), in_float64(times, "Slerp")
    if times.ndim != 1 or keys.shape != times.shape or len(times) < 2:
        raise ValueError("Slerp takes a sequence of at least 2 rotations, and as many times")
    steps, slerp = np.diff(times), object.__new__(Slerp)
    steps = checked(steps, steps > 0, ValueError, "Times must be in strictly increasing order.")
    slerp.times, slerp.timedelta, slerp.rotations = times, steps, keys[:-1]
    slerp.rotvecs = (keys[:-1].inv() * keys[1:]).as_rotvec()
    return slerp


def _interpolated(
    at: Operand, times: Operand, steps: Operand, starts: AnyRotation, turns: Operand
) -> TracedRotation:
    t, times = in_float64(at, "Slerp"), as_tensor(times)
    if t.ndim > 1:
        raise ValueError("`times` must be at most 1-dimensional.")
    message = "Interpolation times must be within the range of the key times."
    t = checked(t, (t >= times[0]) & (t <= times[-1]), ValueError, message)
    key = np.searchsorted(times[1:-1], t)
    share = (t - times[key]) / as_tensor(steps)[key]
    turn = quaternions.from_rotvec(share[..., None] * as_tensor(turns)[key])
    return _traced(starts)[key] * TracedRotation(turn)


@substitutes("scipy.spatial.transform.Slerp")
def slerp(times: Operand, rotations: AnyRotation) -> Slerp:
    return _new_slerp(times, rotations)


@substitutes("scipy.spatial.transform.Slerp.__call__")
def interpolate(self: Slerp, times: Operand) -> TracedRotation:
    return _interpolated(times, self.times, self.timedelta, self.rotations, self.rotvecs)
