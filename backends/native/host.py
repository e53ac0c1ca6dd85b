"""The vector registers of this processor. Code planned for them still runs on any other."""

from __future__ import annotations

try:
    from llvmlite.binding import get_host_cpu_features
except ImportError:  # explain() reads the costs even so
    get_host_cpu_features = dict

_FEATURES = get_host_cpu_features()

VECTOR_BYTES = 64 if _FEATURES.get("avx512f") else 32 if _FEATURES.get("avx") else 16
REGISTERS = 32 if _FEATURES.get("avx512f") or _FEATURES.get("neon") else 16
HAS_MASKS = bool(_FEATURES.get("avx512vl"))  # a load or store of some lanes costs what all do
