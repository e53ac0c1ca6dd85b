"""The program of the helper process, and the only place that touches egglog or HiGHS.

It reads pickled (function name, arguments) requests from its parent and ends when the parent does.
It imports nothing of gradsmith, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import pickle
import sys
from typing import Any

Rows = list[tuple[int, ...]]
Reply = tuple[bool, Any]  # a result, or else the text of an error
_GRAPHS: dict[int, Any] = {}


@functools.cache
def _bindings() -> Any:
    # The package's own __init__ loads IPython and black, which takes ten times as long.
    spec = importlib.util.find_spec("egglog")
    if spec is None:
        raise ImportError("egglog is not installed")
    blank = importlib.util.module_from_spec(spec)
    sys.modules.setdefault("egglog", blank)
    try:
        return importlib.import_module("egglog.bindings")
    finally:
        if sys.modules["egglog"] is blank:  # as a thread, we share the modules with the user
            del sys.modules["egglog"]


def start() -> None:
    """Load egglog with one thread, which gives the same e-graph on every run."""
    before = os.environ.get("RAYON_NUM_THREADS")
    os.environ["RAYON_NUM_THREADS"] = "1"
    try:
        graph = _bindings().EGraph()
        graph.run_program(*graph.parse_program("(relation R (i64)) (R 0) (run 1)"))
    finally:
        del os.environ["RAYON_NUM_THREADS"]
        os.environ.update({} if before is None else {"RAYON_NUM_THREADS": before})


def _table_file(rows: Rows, files: contextlib.ExitStack) -> str:
    """The path of a file that holds the rows until `files` is closed."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        descriptor = os.memfd_create("table")  # leaves nothing behind even if we are killed
        path = f"/proc/self/fd/{descriptor}"
    else:
        import tempfile  # slow to import, and the parent imports this module too

        descriptor, path = tempfile.mkstemp(prefix="gradsmith-")
        files.callback(os.remove, path)
    files.callback(os.close, descriptor)
    with open(descriptor, "w", encoding="ascii", newline="", closefd=False) as file:
        file.writelines("\t".join(map(str, row)) + "\n" for row in rows)
    return path.replace("\\", "\\\\").replace('"', '\\"')


def run(
    key: int, declarations: str, tables: dict[str, Rows], schedule: str
) -> tuple[dict[str, int], int]:
    """Declare, load the tables and run. Gives the matches of each rule and the e-graph's size."""
    if key not in _GRAPHS:
        _GRAPHS[key] = _bindings().EGraph()
    graph = _GRAPHS[key]
    with contextlib.ExitStack() as files:
        # Loading by table is linear; a command for each row is quadratic.
        inputs = [f'(input {name} "{_table_file(rows, files)}")' for name, rows in tables.items()]
        # A line at a time, since egglog 13 gives each term a copy of all the text parsed with it.
        lines = [*declarations.splitlines(), *inputs, schedule, "(print-size)"]
        *reports, sizes = [
            x for line in lines for x in graph.run_program(*graph.parse_program(line))
        ]
    matches: dict[str, int] = {}
    for output in reports:
        for name, count in output.report.num_matches_per_rule.items():
            matches[name] = matches.get(name, 0) + count
    return matches, sum(size for name, size in sizes.sizes if name.startswith("Op"))


def read(key: int, prefixes: tuple[str, ...]) -> dict[str, Rows]:
    """The tables whose names start so. A constructor's rows end with (class, is subsumed)."""
    graph = _GRAPHS[key]
    classes: dict[Any, int] = {}
    integer = functools.cache(graph.value_to_i64)

    def class_number(value: object) -> int:
        return classes.setdefault(value, len(classes))

    tables: dict[str, Rows] = {}
    for name, table in sorted(graph.freeze().functions.items()):
        if name.startswith(prefixes):
            readers = [class_number if sort == "E" else integer for sort in table.input_sorts]
            tables[name] = rows = []
            for row in table.rows:
                values = [reader(value) for reader, value in zip(readers, row.inputs, strict=True)]
                if table.output_sort == "E":
                    values += (class_number(row.output), row.subsumed)
                rows.append(tuple(values))
    return tables


def drop(key: int) -> None:
    _GRAPHS.pop(key, None)


def solve(
    costs: list[int], entries: Rows, lowest: list[int], node_limit: int
) -> tuple[int, object]:
    """Minimise `costs @ x` over zeros and ones, where the sparse `entries @ x >= lowest`."""
    import numpy as np
    from scipy import optimize, sparse

    # Before SciPy 1.15, HiGHS takes only 32-bit indices.
    rows, columns, values = np.array(entries, np.int32).T
    matrix = sparse.csr_array((values, (rows, columns)), shape=(len(lowest), len(costs)))
    matrix.sum_duplicates()  # which SciPy 1.13.0 leaves undone
    result = optimize.milp(
        costs,
        integrality=[1] * len(costs),
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(matrix, lowest),
        options={"node_limit": node_limit, "mip_rel_gap": 0},
    )
    return result.status, None if result.x is None else result.x.tolist()


def answer(name: str, arguments: tuple[object, ...]) -> Reply:
    functions: dict[str, Any] = {f.__name__: f for f in (start, run, read, drop, solve)}
    try:
        return True, functions[name](*arguments)
    except BaseException as error:  # a Rust panic is not an Exception
        return False, f"{type(error).__name__}: {error}"


def _serve() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's stray print must not land among the replies
    try:
        sys.path[:] = pickle.load(requests)
        while True:
            pickle.dump(answer(*pickle.load(requests)), replies)
            replies.flush()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        os._exit(0)


if __name__ == "__main__":
    _serve()
