"""What `lower()` gives: one compilation, to read, measure and save."""

from __future__ import annotations

import functools
import io
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gradsmith.compiler.cache import Variant
from gradsmith.compiler.export import StandaloneWriter
from gradsmith.compiler.singular_warning import with_singular_warning
from gradsmith.explain.report import Report
from gradsmith.explain.source_view import Source
from gradsmith.symbolic.errors import GradsmithError
from gradsmith.symbolic.ir.graph import Graph


class Lowered:
    """One compilation of a function, as its `lower()` gives it.

    Attributes
    ----------
    name : str
        The name of the function in `source`.
    graph : Graph
        The optimised graph, with `op_counts()`. A notebook draws it.
    rules_fired : dict
        The number of matches of each rule, by its name.
    cost : float
        Modelled nanoseconds.
    optimal : bool
        Whether a solver proved that cost the least in the e-graph.
    """

    def __init__(self, variant: Variant, inputs: Sequence[object] = (), bound: int = 0) -> None:
        program = variant.plain_program()
        # A module by itself holds the values that its caller does not pass: those in the first
        # `bound` arguments (a method's instance), and those read from outside.
        signature = program.call.signature
        end = sum(len(child.paths()) for child in signature.structure.children[0].children[:bound])
        own = sum(position < end for position in signature.traced_positions())
        held = [*inputs[:own], *inputs[len(inputs) - program.call.captured :]]
        constants = [np.array(value, order="C") for value in held]
        self._program = program
        self._counting = variant.program if variant.program.counts_hits else None
        self._write = functools.partial(StandaloneWriter, constants=constants, bound=bound)
        self.name = program.name
        self.graph = Graph(program.lowering.outputs)
        self.rules_fired = dict(program.session.rules_fired)
        self.cost = program.lowering.cost
        self.optimal = program.lowering.optimal

    @functools.cached_property
    def source(self) -> str:
        """A whole module. Its function `name` is called as the compiled function is.

        The function comes first, with the user's names and lines. A notebook shows it alone.

        Examples
        --------
        >>> "def grad_sin(" in gs.grad(np.sin).lower(0.0).source
        True
        """
        return Source(self._write(self._program, beside=False).text)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the module, with its large arrays in a .npz of the same name, and return its path.

        Parameters
        ----------
        path : str or path-like

        Examples
        --------
        >>> gs.grad(np.sin).lower(0.0).save("slope.py").name
        'slope.py'
        """
        path = Path(path)
        if path.suffix == ".npz":
            raise ValueError("save() writes a Python module; give a path that ends in .py")
        module = self._write(self._program, beside=True)
        if module.program.call.identities:
            raise GradsmithError(
                "cannot save: the function tests an argument with `is`; pass a flag"
            )
        if module.program.call.generators:
            raise GradsmithError(
                "cannot save: the function draws from a random generator that it does not make; "
                "pass it a seed for np.random.default_rng, or the numbers"
            )
        if write_back := module.program.call.write_back:
            raise GradsmithError(
                f"cannot save: the function changes {', '.join(write_back.labels)}, which a "
                "module by itself does not have; return the new values instead"
            )
        if module.missing:
            raise GradsmithError(
                f"cannot save: the code needs {', '.join(module.missing)}, which cannot be "
                "imported by name; define an op's function at the top level of a module"
            )
        if self._counting:
            module = self._write(with_singular_warning(self._counting), beside=True)
        files = {}
        if module.arrays:
            buffer = io.BytesIO()
            np.savez(buffer, **module.arrays)
            files[path.with_suffix(".npz")] = buffer.getvalue()
        _write_files({path: module.text.encode(), **files})
        return path

    def explain(self) -> Report:
        """What the optimiser did: costs, rules, passes, and the time of each stage.

        Examples
        --------
        >>> print(gs.grad(np.sin).lower(0.0).explain())
        grad_sin, for numpy, optimize=default...
        """
        return Report(self._program, lambda: self.source)

    def _repr_html_(self) -> str:
        return Source(self.source)._repr_html_()

    def __repr__(self) -> str:
        return f"<lowered {self.name}: {sum(self.graph.op_counts().values())} ops>"


def _write_files(files: Mapping[Path, bytes]) -> None:
    """Replace the files only once all are written, so that a failure leaves the old ones."""
    drafts = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}") for path in files}
    try:
        for path, draft in drafts.items():
            try:
                draft.write_bytes(files[path])
            except OSError as error:
                raise type(error)(error.errno, error.strerror, str(path)) from None
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
