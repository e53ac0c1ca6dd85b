"""The seeded differential tests run a few seeds by default, and many under `make fuzz`."""

import os


def pytest_generate_tests(metafunc):
    """Give a test marked `seeds(quick=..., long=...)` its `seed` argument."""
    marker = metafunc.definition.get_closest_marker("seeds")
    if marker is not None:
        count = marker.kwargs["long" if os.environ.get("FUZZ") == "long" else "quick"]
        first = int(os.environ.get("FUZZ_FIRST_SEED", "0"))
        metafunc.parametrize("seed", range(first, first + count))
