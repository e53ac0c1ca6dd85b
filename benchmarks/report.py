"""Markdown for the benchmarks' results."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

MISSING = "n/a"
PACKAGES = ("gradsmith", "numpy", "scipy", "llvmlite", "jax", "torch", "autograd", "pytensor")


def digits(number):
    """Three significant digits, and never an exponent for large numbers."""
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


def duration(seconds):
    if seconds < 1e-3:
        return f"{digits(seconds * 1e6)} µs"
    return f"{digits(seconds * 1e3)} ms" if seconds < 1 else f"{digits(seconds)} s"


def megabytes(size):
    return MISSING if size is None else f"{size / 1e6:,.1f} MB"


def print_table(title, header, rows):
    lines = [[str(cell) for cell in row] for row in [header, *rows]]
    first, *widths = (max(3, *map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    print(f"\n### {title}\n")
    for label, *cells in lines:
        padded = [label.ljust(first), *map(str.rjust, cells, widths)]
        print(f"| {' | '.join(padded)} |", flush=True)


def describe_machine():
    processor = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{processor}, {os.cpu_count()} cores; {', '.join(versions)}."
