"""`pd.Series` and `pd.DataFrame` of traced values.

pandas itself builds the object from zeros of the same types, which settles its labels and errors.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.capture.pandas_objects import (
    PandasTensor,
    bare,
    is_old_pandas,
    is_pandas,
    labelled,
    refuse,
)
from gradsmith.capture.runtime.values import as_frame, real_value
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import static
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor, snapshot
from gradsmith.symbolic.tracer.views import fit
from gradsmith.symbolic.trees import flatten_tree


def is_constructor(function: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (function is pandas.Series or function is pandas.DataFrame)


def varies(data: object) -> bool:
    """Whether `data` holds a value that cannot be had while tracing, or has traced labels."""
    tensors = [x for x in flatten_tree(data)[0] if isinstance(x, Tensor)]
    return any(x._dressing or known_value(x._node) is None for x in tensors)


def _zeros_for(data: object) -> object:
    leaves, structure = flatten_tree(data)
    if any(map(is_pandas, leaves)):
        refuse("a pandas object made of both traced values and plain pandas objects")

    def zeros(x: Tensor) -> object:
        if x._node.is_constant:
            return real_value(x, known_value(x._node))
        shape = [static(dim, "making a pandas object") for dim in x._type.shape]
        return real_value(x, np.zeros(shape, x.dtype))

    return structure.build(zeros(x) if isinstance(x, Tensor) else x for x in leaves)


def _label_values(labels: object) -> object:
    leaves, structure = flatten_tree(labels)
    way_out = "labels must not depend on the arguments"
    return structure.build(
        real_value(x, x._concrete("a pandas label", way_out)) if isinstance(x, Tensor) else x
        for x in leaves
    )


def construct(kind: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    options = dict(inspect.signature(kind).bind(*args, **kwargs).arguments)
    data = options.pop("data")
    options = {name: _label_values(x) for name, x in options.items() if x is not None}
    template = kind(_zeros_for(data), **options)
    model = as_frame(template)
    if not isinstance(model, PandasTensor):
        refuse("making a DataFrame that has columns without numbers")
    is_dict = isinstance(data, dict)
    parts = list(data.values()) if isinstance(data, dict) else [data]
    if is_dict and ("columns" if model.ndim == 2 else "index") in options:
        refuse("picking from a dict by label")
    if any(isinstance(x, dict) for part in parts for x in (part if type(part) is list else [part])):
        refuse("making a pandas object from nested dicts")
    labels = model._labels
    if dressed := [x for x in flatten_tree(data)[0] if isinstance(x, PandasTensor)]:
        rows = {x._labels.axes for x in dressed}
        are_columns = all(x.ndim == 1 and any(x is part for part in parts) for x in dressed)
        if len(rows) > 1 or "index" in options or not are_columns or is_dict != (model.ndim == 2):
            refuse("making a pandas object from others, whose labels pandas would align,")
        labels = labels._replace(axes=(*rows.pop(), *labels.axes[1:]))
    kinds = {x.dtype.kind for x in flatten_tree(data)[0] if isinstance(x, Tensor)}
    if model.dtype.kind in "iu" and kinds - {"b"} and "dtype" in options:
        refuse("making a pandas object with an integer dtype, which checks the values,")
    if labels.dtypes and any(map(_may_be_large_integer, flatten_tree(data)[0])):
        refuse("making a DataFrame that mixes floats with traced integers")
    if is_dict:
        column = model._type.with_shape(model._type.shape[:-1])
        numbers = np.stack([fit(bare(part), column) for part in parts], axis=-1)
    else:
        numbers = as_tensor(bare(data))
        numbers = fit(numbers[:, None] if 0 < numbers.ndim < model.ndim else numbers, model._type)
    result = snapshot(numbers, Form.ARRAY)
    if is_old_pandas() or options.get("copy") is False:
        for part in parts:
            if isinstance(part, Tensor):
                result._storage.share_with(part._storage)
    return labelled(result, labels)


def _may_be_large_integer(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype.kind in "iu" and not leaf._node.is_constant
