"""Measure marlenv beside bare PettingZoo and its peers, and print Markdown tables.

python benchmarks/run.py [SUITE ...] [--tasks TASK ...] [--rounds 9] [--against COMMIT]
"""

import argparse
import logging
import os
import warnings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

import bare
import copies
import earlier
import learning
import scaling
import search
import torch
import turns
import twins
import wrapping

SUITES = {
    suite.__name__: suite
    for suite in (
        *(wrapping.single, wrapping.many, wrapping.by_id, wrapping.asynchronous),
        *(wrapping.interop, wrapping.start_up, wrapping.growth),
        *(twins.twins, twins.with_policy, twins.cards, twins.seeds, twins.blocks, twins.first_step, twins.snapshots),
        *(learning.league, learning.credit, learning.whole, turns.training_data, turns.turns, search.search),
        *(scaling.on_processes, scaling.on_ray, scaling.lag, scaling.sleeping, copies.sending, copies.checking),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--tasks", nargs="+", choices=bare.TASKS, help="by default, those that suit each suite")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--against", metavar="COMMIT", help="compare with that commit, and run only the suites named")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no suite {sorted(unknown)}; choose from {', '.join(SUITES)}")
    if arguments.rounds < 2:
        parser.error("quartiles take at least 2 rounds")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if arguments.against:
        earlier.compare(arguments)
    for suite in arguments.suites or ([] if arguments.against else SUITES):
        torch.set_num_threads(1)  # TorchRL raises it when it closes a batch of envs.
        SUITES[suite](arguments)
