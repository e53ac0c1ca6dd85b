"""Run a checker on the source laid out as it installs: `python .ci/staged.py mypy ...`.

Neither mypy nor import-linter follows setuptools' `package-dir` mapping, so the source is copied
to a temporary folder first. Paths in the checker's output are turned back into the checkout's.
"""

import fcntl
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run_staged(command: list[str]) -> int:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    sources = {
        package.replace(".", "/"): folder
        for package, folder in settings["tool"]["setuptools"]["package-dir"].items()
    }
    with tempfile.TemporaryDirectory() as stage:
        shutil.copy(ROOT / "pyproject.toml", stage)
        for installed, folder in sorted(sources.items()):
            shutil.copytree(
                ROOT / folder, Path(stage, installed), ignore=shutil.ignore_patterns("__pycache__")
            )
        done = subprocess.run(command, cwd=stage, stdout=subprocess.PIPE, text=True, check=False)
    output = done.stdout
    for installed, folder in sources.items():
        output = output.replace(f"{installed}/", f"{folder}/")
    print(output, end="")
    return done.returncode


if __name__ == "__main__":
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # runs take turns, since they share mypy's cache
        sys.exit(run_staged(sys.argv[1:]))
