"""Judge every function of the corpus: `python -m benchmarks.corpus [NAME...]`."""

from __future__ import annotations

import argparse
import collections
import importlib
import multiprocessing
import sys
from collections.abc import Iterator, Sequence

from benchmarks.corpus.case import REFUSED, RIGHT, WRONG, Case, judge

SETS = ("chosen", "unseen")


def cases_in(set_name: str) -> list[Case]:
    return importlib.import_module(f"benchmarks.corpus.{set_name}").CASES


def judge_at(set_name: str, position: int) -> tuple[str, str]:
    return judge(cases_in(set_name)[position])


def verdicts(set_name: str, positions: Sequence[int], seconds: float) -> Iterator[tuple[str, str]]:
    """Judge cases in a worker process, which is replaced when one of them runs out of time."""
    waiting = collections.deque(positions)
    while waiting:
        with multiprocessing.Pool(1) as worker:
            try:
                while waiting:
                    yield worker.apply_async(judge_at, (set_name, waiting.popleft())).get(seconds)
            except multiprocessing.TimeoutError:
                yield REFUSED, f"no answer in {seconds:g} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only functions whose name holds one of these")
    parser.add_argument("--set", choices=SETS, action="append", help="default: all of them")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each function")
    options = parser.parse_args()
    wrong = 0
    for set_name in options.set or SETS:
        cases = {
            position: case
            for position, case in enumerate(cases_in(set_name))
            if any(name in case.name for name in options.names or [""])
        }
        counts: collections.Counter[str] = collections.Counter()
        results = verdicts(set_name, list(cases), options.timeout)
        for case, (verdict, cause) in zip(cases.values(), results, strict=True):
            counts[verdict] += 1
            print(f"{verdict:8}{case.name}  {cause}".rstrip(), flush=True)
        packages = {case.package for case in cases.values()}
        score = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (RIGHT, REFUSED, WRONG))
        print(f"{set_name}: {len(cases)} functions of {len(packages)} packages: {score}")
        wrong += counts[WRONG]
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
