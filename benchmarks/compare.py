"""Check each tool's value and gradient on the workloads, then time them all in one run.

Each tool has its own process and runs while the others are suspended. They take turns for several
rounds; a time is the median call of the best round. The first call, which includes compiling, is
timed with empty disk caches, after the tool has been used once on another function. Peak memory is
the growth of the resident size during that call, with helper processes that outlive it.

Tables go to standard output as Markdown. The exit status is 1 if a tool failed or was wrong.
"""

import argparse
import contextlib
import sys
from collections import defaultdict
from statistics import geometric_mean

import numpy as np

from benchmarks.reference import Reference
from benchmarks.report import MISSING, describe_machine, digits, duration, megabytes, print_table
from benchmarks.tools import OURS, PEERS, TOOLS, VALUE_ONLY
from benchmarks.worker import ToolError, worker
from benchmarks.workloads import OTHER_FIELDS, UNTUNED, WITH_CONTROL_FLOW, WORKLOADS

MAIN = [name for name in WORKLOADS if name not in OTHER_FIELDS]
STRAIGHT = [name for name in MAIN if name not in WITH_CONTROL_FLOW]
WORKLOAD_GROUPS = {
    "main": MAIN,
    "straight": STRAIGHT,
    "loops": list(WITH_CONTROL_FLOW),
    "other": list(OTHER_FIELDS),
    "untuned": list(UNTUNED),
}
TOOL_GROUPS = {
    "all": list(TOOLS),
    "ours": list(OURS),
    "peers": list(PEERS),
    "quick": ["gradsmith", "jax", "autograd"],
}
TURN_SECONDS = 0.06


class Results:
    """Each figure is a mapping from tool to workload to number."""

    def __init__(self):
        self.seconds = defaultdict(dict)
        self.first_seconds = defaultdict(dict)
        self.peak_bytes = defaultdict(dict)
        self.failures = []

    @contextlib.contextmanager
    def noting_failure(self, tool, task):
        try:
            yield
        except ToolError as error:
            self.seconds[tool].pop(task, None)
            self.failures.append(f"{tool}, {task}: {error}")
            print(f"FAILED {self.failures[-1]}", file=sys.stderr)


def measure_workload(name, workers, options, results):
    objective, make_args = WORKLOADS[name]
    args = make_args(np.random.default_rng(0), options.scale)
    reference = Reference(objective, args)
    for tool, ask in workers.items():
        with results.noting_failure(tool, name):
            first = ask("first_call", objective, args)
            reference.check(first)
            results.first_seconds[tool][name] = first.seconds
            results.peak_bytes[tool][name] = first.peak_bytes
            results.seconds[tool][name] = np.inf
    for _ in range(options.rounds):
        for tool, ask in workers.items():
            best = results.seconds[tool]
            if name in best:
                with results.noting_failure(tool, name):
                    best[name] = min(best[name], ask("median_seconds", TURN_SECONDS))
    times = (f"{tool} {duration(by[name])}" for tool, by in results.seconds.items() if name in by)
    print(f"{name}: {', '.join(times)}", file=sys.stderr)


def measure(options):
    results = Results()
    with contextlib.ExitStack() as stack:
        workers = {}
        for tool in options.tools:
            with results.noting_failure(tool, "start-up"):
                workers[tool] = stack.enter_context(worker(tool, options.cache))
        for name in options.workloads:
            measure_workload(name, workers, options, results)
    return results


def print_figures(title, columns, names, show, with_means=True):
    rows = [
        [name, *(show(column[name]) if name in column else MISSING for column in columns.values())]
        for name in names
    ]

    def mean(column, group):  # over the whole group or not at all, so that a failure cannot flatter
        complete = all(name in column for name in group)
        return show(geometric_mean(column[name] for name in group)) if complete else MISSING

    straight = [name for name in names if name in STRAIGHT]
    groups = {"geometric mean, straight-line": straight} if straight != names else {}
    for label, group in {**groups, "geometric mean": names}.items():
        if with_means and len(group) > 1:
            rows.append([f"**{label}**", *(mean(column, group) for column in columns.values())])
    print_table(title, ["Workload", *columns], rows)


def speed_ups(tool, seconds, names):
    rivals = {other: times for other, times in seconds.items() if other != tool}
    if len(peers := [times for other, times in rivals.items() if other in PEERS]) > 1:
        timed = {name: [times[name] for times in peers if name in times] for name in names}
        rivals["fastest peer"] = {name: min(times) for name, times in timed.items() if times}
    own = seconds[tool]
    return {
        other: {name: times[name] / own[name] for name in times if name in own}
        for other, times in rivals.items()
    }


def report(results, options):
    def columns(figure):
        return {tool: figure[tool] for tool in options.tools}

    names, seconds = options.workloads, columns(results.seconds)
    print(f"{describe_machine()} Size factor {options.scale}, best of {options.rounds} rounds.")
    if VALUE_ONLY in seconds:
        print(f"`{VALUE_ONLY}` is the plain NumPy function alone, with no gradient.")
    print_figures("Time of value and gradient", seconds, names, duration)
    for tool in ("gradsmith", "gradsmith-native"):
        if tool in seconds and len(seconds) > 1:
            title = f"Speed of {tool} relative to each tool (above 1 is faster)"
            print_figures(title, speed_ups(tool, seconds, names), names, digits)
    title = "First call, with compiling" + (" (disk caches kept)" if options.cache else "")
    print_figures(title, columns(results.first_seconds), names, duration)
    title = "Peak memory added by the first call"
    print_figures(title, columns(results.peak_bytes), names, megabytes, with_means=False)
    if results.failures:
        print("\n### Failures\n", *(f"- {failure}" for failure in results.failures), sep="\n")


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    selections = {"tools": (TOOLS, TOOL_GROUPS), "workloads": (WORKLOADS, WORKLOAD_GROUPS)}
    for option, (members, groups) in selections.items():
        choices = [*groups, *members]
        parser.add_argument(
            f"-{option[0]}",
            f"--{option}",
            nargs="+",
            default=[next(iter(groups))],
            choices=choices,
            metavar="NAME",
            help=", ".join(choices),
        )
    parser.add_argument("--scale", type=int, default=1, help="make the problems this much larger")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each tool (default 5)")
    parser.add_argument("--cache", metavar="FOLDER", help="keep disk caches here between runs")
    options = parser.parse_args()
    if min(options.scale, options.rounds) < 1:
        parser.error("--scale and --rounds must be at least 1")
    for option, (_, groups) in selections.items():
        chosen = (name for word in getattr(options, option) for name in groups.get(word, [word]))
        setattr(options, option, list(dict.fromkeys(chosen)))
    return options


def main():
    options = parse_options()
    results = measure(options)
    report(results, options)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
