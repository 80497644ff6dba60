"""Timing contenders side by side. They take turns in short slices, so that noise hits them alike."""

import contextlib
import os
import statistics
import sys
import time
from dataclasses import dataclass


@dataclass
class Times:
    """Microseconds for one env step in each round: on the clock, and of this process's CPU time."""

    rounds: list[float]
    cpu: list[float]

    def __str__(self):
        return spread(self.rounds, ",.0f")

    @property
    def rate(self):
        """The median of the steps a second."""
        return 1e6 / statistics.median(self.rounds)

    def over(self, other):
        """The ratio to another contender, round by round."""
        return [mine / theirs for mine, theirs in zip(self.rounds, other.rounds, strict=True)]


def spread(values, form=".2f"):
    """The median and its quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:{form}} ({low:{form}}-{high:{form}})"


def speedup(times, name, base, form=".2f"):
    """How many times as fast as `base` a contender is."""
    return spread(times[base].over(times[name]), form) if {name, base} <= times.keys() else "-"


def rate(times, name):
    """A contender's steps a second."""
    return f"{times[name].rate:,.0f}" if name in times else "-"


def cpu_share(times, name, base, form=".3f"):
    """The CPU time that this process spends on a contender's step, over what it spends on a step of `base`."""
    if not {name, base} <= times.keys():
        return "-"
    return spread([mine / theirs for mine, theirs in zip(times[name].cpu, times[base].cpu, strict=True)], form)


@contextlib.contextmanager
def one_core():
    """Keep this process, and those that it starts, on one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def race(contenders, rounds, seconds=0.2, least=1):
    """Time each of `{name: context manager}`, which yields `run(n)`: take n steps, return the env steps taken.

    A contender that raises is reported and left out.
    """
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, contender in contenders.items():
            try:
                run = stack.enter_context(contender)
                run(1)
                runs[name] = run, _steps_for(run, seconds, least)
            except Exception as error:
                print(f"{name} failed: {error!r:.200}", file=sys.stderr)
        times = {name: Times([], []) for name in runs}
        for _ in range(rounds):
            for name, (run, steps) in runs.items():
                started, used = time.perf_counter(), time.process_time()
                taken = run(steps)
                times[name].rounds.append((time.perf_counter() - started) / taken * 1e6)
                times[name].cpu.append((time.process_time() - used) / taken * 1e6)
    return times


def _steps_for(run, seconds, least):
    steps = 1
    while True:
        started = time.perf_counter()
        run(steps)
        if (elapsed := time.perf_counter() - started) > seconds / 4:
            return max(least, round(steps * seconds / elapsed))
        steps *= 4


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
