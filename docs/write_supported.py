"""Writes supported.md from the registry of traced calls. Run it with `make supported`."""

import inspect
import itertools
import pkgutil
import textwrap
from pathlib import Path

import numpy as np

import gradsmith as gs
import gradsmith.symbolic.scipy_api
from gradsmith.solvers import load_solvers
from gradsmith.symbolic.tracer import registry

PAGE = Path(__file__).with_name("supported.md")
INTRODUCTION = """\
# Supported calls

`make supported` writes this page from the code. Each call is shown with the arguments that it
takes on traced values, and gives NumPy's or SciPy's shape, dtype, aliasing and errors. A call that
returns an array also takes `out=` as a keyword, and a ufunc takes `where=` and `dtype=`. Python's
operators and every kind of subscript work too, as do [sparse matrices](sparse.md) and their
solvers, and the frozen forms of the distributions.

`overwrite_*` and `workers` change no result, and may have any value. Any other argument may be
given at its default. Otherwise it raises a `gs.TraceError` that names it. A call that is not
listed may be [traced through its source, or run without a gradient](libraries.md). One whose
arguments are all constants needs no support: it runs as usual.

- A length may depend on data (`nonzero`, `unique`, `bincount`, `x[mask]`). It is then a traced
  integer. Like a named size, it never broadcasts as 1. `squeeze` compiles apart for a length of 1;
  in a symbolic graph, `gs.cond`, `gs.scan`, `gs.while_loop` or `vmap` it needs `axis` to drop one.
- Equal elements share the gradient of `median`, `quantile` and `maximum.accumulate`. In `sort`
  each keeps its own.
- A NaN that a `nan*` reduction skips has the gradient 0.
- The univariate [distributions of `scipy.stats`](special.md#scipystats) work too, and are not
  listed here.
- Splines, filters, cosine transforms, resampling and rotations are listed in
  [signals.md](signals.md).
- `empty` and `empty_like` give zeros.
- `apply_along_axis`, and `reduce` or `accumulate` of an uncommon ufunc such as `subtract`, run
  as a loop over the slices. `gs.vmap` is much faster than the first.
- `ufunc.at` runs as a loop over the indices, except for `add` and `subtract`.
- `ravel`, `flatten` and `reshape` refuse the orders "K" and "A", which depend on memory layout.
"""


def shown(name, function, skipped=0):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    names = [stars.get(p.kind, "") + p.name for p in parameters]
    passes_on = "*operands" in names or "**options" in names or names == ["*args", "**kwargs"]
    return name if passes_on else f"{name}({', '.join(names)})"


def section(title, entries):
    # A line may break between entries and not inside one.
    text = ", ".join(f"`{entry}`".replace(" ", "\0") for entry in sorted(entries, key=str.lower))
    lines = textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
    return f"## {title}\n\n" + lines.replace("\0", " ") + "\n"


def place(name):
    """The title that a registered call stands under, and its entry there."""
    library, _, short = name.rpartition(".")
    if name.startswith("scipy.stats."):
        library, short = "scipy.stats", name.removeprefix("scipy.stats.")
    elif name.startswith("numpy.polynomial."):
        library, short = "numpy.polynomial", name.removeprefix("numpy.polynomial.")
    library = library.replace("numpy.lib.scimath", "numpy.emath")
    try:
        is_ufunc = isinstance(pkgutil.resolve_name(name), np.ufunc)
    except (AttributeError, ImportError):  # not in every version or installation
        is_ufunc = False
    # Which of SciPy's functions are ufuncs changes between versions, and this page must not.
    if library == "numpy" and (is_ufunc or short in ("matvec", "vecmat")):
        return "numpy ufuncs", short
    if short in ("r_", "c_"):
        return library, f"{short}[...]"
    return library, shown(short, registry.OVERLOADS[name])


def page():
    load_solvers()
    # These stand for operators, and for the methods of frozen distributions and splines.
    hidden = ("operator.", "scipy.sparse.", "scipy.stats._", "scipy.interpolate._")
    placed = sorted(place(name) for name in registry.OVERLOADS if not name.startswith(hidden))
    sections = [
        section(title, [entry for _, entry in group])
        for title, group in itertools.groupby(placed, lambda pair: pair[0])
    ]
    attributes = ["dtype", "ndim", "shape", "size", *registry.PROPERTIES]
    sections += [
        section("ufunc methods", [shown(*item, 1) for item in registry.UFUNC_METHODS.items()]),
        section("ndarray methods", [shown(*item, 1) for item in registry.METHODS.items()]),
        section("ndarray attributes", attributes),
        section("gs.nn", [shown(name, getattr(gs.nn, name)) for name in gs.nn.__all__]),
    ]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
