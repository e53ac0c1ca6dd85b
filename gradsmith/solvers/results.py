"""The text in a solver's result, which is known only at run time."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from gradsmith.capture.runtime.failures import shown, shown_choice
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor
from gradsmith.symbolic.trees import register_node

TEXT = TensorType((256,), np.dtype(np.uint8))  # UTF-8, padded with zeros


class RunTimeText:
    """A solver's `message` or `flag`. It can be compared, and a compiled function returns a str.

    Inside another string, such as an error's message, it shows the solver's `status`, unless
    `texts` has the text for each.
    """

    def __init__(
        self, encoded: Tensor, status: Tensor, texts: dict[int, str] | None = None
    ) -> None:
        self._encoded, self._status, self._texts = encoded, status, texts

    @classmethod
    def chosen(cls, status: Tensor, texts: dict[int, str]) -> RunTimeText:
        first = min(texts)
        rows = [texts.get(key, "").encode() for key in range(first, max(texts) + 1)]
        table = np.array(rows, f"S{TEXT.size}").view(np.uint8).reshape(-1, TEXT.size)
        return cls(as_tensor(table)[status - first], status, texts)

    def __eq__(self, other: object) -> Tensor | bool:  # type: ignore[override]
        if isinstance(other, RunTimeText):
            return np.all(self._encoded == other._encoded)
        if not isinstance(other, str) or len(other.encode()) > TEXT.size:
            return False
        padded = np.frombuffer(other.encode().ljust(TEXT.size, b"\0"), np.uint8)
        return np.all(self._encoded == padded)

    def __ne__(self, other: object) -> Tensor | bool:  # type: ignore[override]
        is_equal = self == other
        return ~is_equal if isinstance(is_equal, Tensor) else True

    def __repr__(self) -> str:
        if self._texts:
            return shown_choice(self._status, self._texts)
        if self._status._storage.has_ended:  # as in an error that has left the trace
            return "the solver's message is not known"
        return f"the solver ended with status {shown(self._status)}"

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError(
            "a solver's text is known only at run time, so it can only be compared with `==`, "
            "returned or put in an error's message; test `success` or `status` instead"
        )

    __hash__ = __contains__ = __iter__ = __len__ = __getitem__ = _refuse

    def __add__(self, other: str) -> str:
        return repr(self) + other

    def __radd__(self, other: str) -> str:
        return other + repr(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(str, name):
            raise AttributeError(name)
        self._refuse()


def _rebuilt(known: dict[int, str] | None, parts: tuple[Tensor | Array, ...]) -> object:
    encoded, status = parts
    if isinstance(encoded, np.ndarray) and not isinstance(status, Tensor):
        texts = [bytes(row).rstrip(b"\0").decode() for row in encoded.reshape(-1, TEXT.size)]
        return np.reshape(texts, encoded.shape[:-1]) if encoded.ndim > 1 else texts[0]
    return RunTimeText(encoded, status, known)


register_node(RunTimeText, lambda text: ((text._encoded, text._status), text._texts), _rebuilt)
