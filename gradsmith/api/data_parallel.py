"""`data_parallel`: a compiled function over data that Dask holds in row chunks."""

from __future__ import annotations

import functools

from gradsmith.api.compiled import Compiled
from gradsmith.capture.outside.write_back import postponing_writes
from gradsmith.capture.tracing import Function, is_tracing, positions_of
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.trees import Tree, flatten_tree


def data_parallel(compiled: Compiled, *, reduce: str) -> Function:
    """`compiled`, run on each row chunk of its Dask array arguments.

    Parameters
    ----------
    compiled : compiled function
        Such as `value_and_grad(loss)`. It may not differentiate a Dask argument.
    reduce : {"sum", "mean"}
        Add the chunks' results, or average them, weighted by rows.

    Examples
    --------
    >>> import dask.array as da
    >>> gradient = gs.data_parallel(gs.grad(lambda w, x: np.sum(w * x)), reduce="sum")
    >>> float(gradient(1.0, da.ones(6, chunks=2)))
    6.0
    """
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum' or 'mean', not {reduce!r}")
    if not isinstance(compiled, Compiled | functools.partial):
        raise TypeError("data_parallel takes a compiled function, such as gs.value_and_grad(loss)")
    try:
        import gradsmith.backends.dask  # noqa: F401
    except ModuleNotFoundError as error:
        raise ImportError(
            'data_parallel needs Dask; in a clone of gradsmith, run: pip install ".[dask]"'
        ) from error
    return _OverChunks(compiled, reduce)


class _OverChunks:
    def __init__(self, compiled: Compiled, reduce: str) -> None:
        functools.update_wrapper(self, compiled, updated=())
        self._compiled, self._reduce = compiled, reduce

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(data_parallel, reduce=self._reduce), (self._compiled,)

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        from gradsmith.backends.dask import is_chunked, reduce_over_rows

        def has_chunks(tree: Tree) -> bool:
            return any(map(is_chunked, flatten_tree(tree)[0]))

        compiled = self._compiled
        if not has_chunks((args, kwargs)):
            return compiled(*args, **kwargs)
        if is_tracing(args, kwargs):
            raise TraceError(
                "data_parallel cannot run inside a traced function; put it outermost, as in "
                "gs.data_parallel(gs.grad(f), ...), or call it first and pass its result in"
            )
        for applied in compiled._target.transformations if isinstance(compiled, Compiled) else ():
            if has_chunks([args[i] for i in positions_of(applied.argnums, len(args))]):
                raise TypeError(
                    "a derivative for a Dask argument has a value for each row, and cannot be "
                    "added over chunks; differentiate for the parameters"
                )
        task = functools.partial(_on_chunk, compiled)
        return reduce_over_rows(task, args, kwargs, mean=self._reduce == "mean")


def _on_chunk(compiled: Compiled, /, *args: Tree, **kwargs: Tree) -> Tree:
    with postponing_writes() as writes:
        result = compiled(*args, **kwargs)
        if writes:
            raise TraceError(
                "the function under data_parallel changes an object that outlives the call, and "
                "would do so once for each chunk; return the value instead"
            )
    return result
