"""The kernels of one generated module, each as Python to read and as LLVM IR to compile."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence

from gradsmith.backends.common.module import Module
from gradsmith.backends.native import ir
from gradsmith.backends.native.llvm import support
from gradsmith.backends.native.llvm.function import Unit
from gradsmith.backends.native.llvm.kernels import render
from gradsmith.backends.native.loops.python import as_python
from gradsmith.backends.native.runtime.compiling import machine_code


class Library:
    def __init__(self, module: Module) -> None:
        self._module, self._unit = module, Unit()
        self._decorator = module.fresh("compiled")
        self._definitions: list[str] = []

    def add(self, kernel: ir.Kernel, result: str) -> str:
        """The name by which the module calls the kernel, whose last result is called `result`."""
        name = self._module.fresh(f"kernel_{result}")
        symbol, failures = render(kernel, self._unit)
        args = [repr(symbol), repr(_letters(kernel.inputs)), str(len(kernel.buffers))]
        args += [f"results={_letters(kernel.results)!r}"] * bool(kernel.results)
        listed = [(*failure, "".join(x.char for x in dtypes)) for failure, dtypes in failures]
        args += [f"failures={self._module.value(listed)}"] * bool(failures)
        args += ["is_brief=True"] * kernel.is_brief
        self._definitions.append(
            f"@{self._decorator}({', '.join(args)})\n{as_python(name, kernel)}"
        )
        return name

    def finish(self) -> None:
        if not self._definitions:
            return
        lines = [
            f"{self._decorator} = {self._module.helper(machine_code)}(",
            f"    {support.PREFIX!r},",
            "    # LLVM IR, compressed: what all kernels share, and then the kernels below.",
            f"    {_packed(support.TEXT)!r},",
            f"    {_packed(self._unit.text())!r},",
            ")",
        ]
        self._module.definitions += ["\n".join(lines), *self._definitions]


def _letters(values: Sequence[ir.Expr]) -> str:
    """How the entry converts each: as an array, or by the kind of its dtype."""
    return "".join("a" if x.is_pointer else x.dtype.kind for x in values)


def _packed(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()
