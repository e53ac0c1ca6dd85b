"""The text of `support.ll`, and the symbols by which kernels call it."""

from __future__ import annotations

import hashlib
import importlib.resources
import re

_SOURCE = importlib.resources.files(__package__).joinpath("support.ll").read_text("utf-8")

# Saved modules of several versions can meet in one process, where symbols are global.
PREFIX = f"gradsmith.{hashlib.sha256(_SOURCE.encode()).hexdigest()[:8]}."
TEXT = re.sub(r" *;(?! PAUSE).*", "", _SOURCE).replace("@$", f"@{PREFIX}")
ALLOCATE, HEED_SIGNALS, SHARE = (PREFIX + name for name in ("allocate", "heed_signals", "share"))
