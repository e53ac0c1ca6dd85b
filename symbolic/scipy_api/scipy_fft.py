"""`scipy.fft`, whose transforms are NumPy's with two more arguments."""

from gradsmith.symbolic.numpy_api.fft import TRANSFORMS, Transform, fftshift, ifftshift
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor


def _with_hints(transform: Transform) -> Transform:
    def call(
        x: Operand,
        *args: object,
        overwrite_x: bool = False,
        workers: int | None = None,
        **kwargs: object,
    ) -> Tensor:
        """`overwrite_x` and `workers` permit things, and change no result."""
        return transform(x, *args[:3], **kwargs)

    return call


for _name, _transform in TRANSFORMS.items():
    overloads(f"scipy.fft.{_name}")(_with_hints(_transform))
overloads("scipy.fft.fftshift")(fftshift)
overloads("scipy.fft.ifftshift")(ifftshift)
