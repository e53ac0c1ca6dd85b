"""`data_parallel`: a compiled function over data that Dask holds in row chunks."""

from __future__ import annotations

import functools
from typing import Any

from gradsmith.compiled import Compiled
from gradsmith.symbolic.trees import flatten_tree
from gradsmith.tracing import Function, positions_of


def data_parallel(compiled: Compiled, *, reduce: str) -> Function:
    """`compiled`, run on each row chunk of its Dask array arguments.

    `reduce="sum"` adds the results, and `"mean"` averages them, weighted by rows.
    """
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum' or 'mean', not {reduce!r}")
    if not isinstance(compiled, Compiled | functools.partial):
        raise TypeError("data_parallel takes a compiled function, such as gs.value_and_grad(loss)")
    try:
        from gradsmith.backends.dask import is_chunked, reduce_over_rows
    except ModuleNotFoundError as error:
        raise ImportError("data_parallel needs Dask: pip install 'gradsmith[dask]'") from error

    def has_chunks(tree: Any) -> bool:
        return any(map(is_chunked, flatten_tree(tree)[0]))

    @functools.wraps(compiled, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if not has_chunks((args, kwargs)):
            return compiled(*args, **kwargs)
        for step in compiled._steps if isinstance(compiled, Compiled) else ():
            if step.name.endswith("grad") or step.name in ("jacobian", "hessian"):
                chosen = positions_of(step.parameters[0], len(args))
                if has_chunks([args[i] for i in chosen]):
                    raise TypeError(
                        "a derivative for a Dask argument has a value for each row, and cannot be "
                        "added over chunks; differentiate for the parameters"
                    )
        return reduce_over_rows(compiled, args, kwargs, mean=reduce == "mean")

    return run
