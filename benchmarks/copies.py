"""What the copies of `Collector(policy_in_workers=True)` cost, in CPU time of the parent and two workers together."""

import collections
import contextlib
import functools
import statistics
import time

import contenders as play
import torch
from remote import Remote
from timing import print_table, spread

import marlenv

WORKERS = 2
RELEASE = "65cf1e4"  # Version 0.3.


class Heavy(torch.nn.Module):
    """Holds so many MB of weights, and spends no time on them."""

    def __init__(self, megabytes):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.rand(megabytes * 250_000))

    def forward(self, agents):
        return agents.set("action", agents["action_mask"].int().argmax(-1))


class Sampling(torch.nn.Sequential):
    def forward(self, agents):
        return agents.set("action", torch.distributions.Categorical(logits=self[0](agents["observation"])).sample())


def cpu_ms(pids):
    """The CPU time that these processes have used. The number is that of Linux's clock for a process."""
    return 1e3 * sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


@contextlib.contextmanager
def batches():
    """Yields `run((megabytes, opponents, in_workers))`: the ms of a one-step batch. A lone learner changes first."""
    with play.ours("tictactoe", WORKERS, WORKERS) as env:

        def run(case):
            megabytes, opponents, in_workers = case
            league = marlenv.League(learner := Heavy(megabytes), seed=0)
            for index in range(opponents):
                league.freeze(str(index))
            source = iter(marlenv.Collector(env, league, frames_per_batch=WORKERS, policy_in_workers=in_workers))
            times = []
            for _ in range(7):
                learner.weights.data[0] += not opponents
                started = cpu_ms([0, *env.worker_pids])
                next(source)
                times.append(cpu_ms([0, *env.worker_pids]) - started)
            return statistics.median(times[2:])

        yield run


def sending(args):
    """Beside `RELEASE`, with which it takes turns."""
    from earlier import checked_out  # The earlier commit imports this file too, and may lack what that one needs.

    cases = {
        "a learner of 50 MB that has changed": (50, 0, True),
        "40 frozen opponents of 5 MB": (5, 40, True),
        "1 frozen opponent of 5 MB": (5, 1, True),
        "40 frozen opponents, with the policy in the parent": (5, 40, False),
    }
    with (
        checked_out(RELEASE) as folder,
        Remote(root=folder) as earlier,
        Remote() as this,
        earlier.contender(batches) as then,
        this.contender(batches) as now,
    ):
        times = {name: [(then(case), now(case)) for _ in range(args.rounds)] for name, case in cases.items()}
    rows = [
        [name, *(spread(own, ".1f") for own in zip(*pairs, strict=True)), spread([new / old for old, new in pairs])]
        for name, pairs in times.items()
    ]
    print_table("CPU time of a batch of one step", ["policy", f"{RELEASE}, ms", "now, ms", "ratio"], rows)


def checking(args, envs=512, steps=32):
    """This process plays the workers' parts and the parent's, so that each part of the check can be timed."""
    from tensordict.nn import InteractionType

    from marlenv.collect.play.modes import before_each_call, call_hook
    from marlenv.collect.workers.check import CopyChecker, WorkerCopies

    def timed(part, call, *arguments):
        started = time.process_time()
        result = call(*arguments)
        spent[part] += time.process_time() - started
        return result

    rows = []
    layers = torch.nn.Sequential(torch.nn.Linear(18, 64), torch.nn.Tanh(), torch.nn.Linear(64, 5))
    policies = {"a Module": {"agent": Sampling(layers)}, "the MLP, which names a module": play.MLP("simple_spread")}
    for name, policy in policies.items():
        checker, shares = CopyChecker(torch.device("cpu"), InteractionType.RANDOM, False, None), []
        with play.ours("simple_spread", envs // WORKERS, twin=True) as env:
            workers = [WorkerCopies() for _ in range(WORKERS)]
            for seed in range(5 * args.rounds):
                spent, parcels, reports = collections.Counter(), [saved for _, saved in checker.pack([policy])], []
                check, judge = timed("check", checker.start_check, [policy], seed)
                for copies in workers:
                    source = marlenv.Collector(env, *copies.load(parcels, check), frames_per_batch=steps * env.num_envs)
                    with copies.watched(), before_each_call(functools.partial(timed, "notes", call_hook.get())):
                        timed("batch", next, iter(source))
                    reports.append(timed("check", copies.report, check))
                timed("check", judge, reports)
                check = spent["check"] + spent["notes"]
                shares.append((1e3 * check, 100 * check / (spent["batch"] - spent["notes"])))
        rows.append([name, *(spread(own, ".1f") for own in zip(*shares[2:], strict=True))])
    print_table(
        f"The check, on {steps} steps of {envs} twins of simple_spread",
        ["policy", "ms", "% of the batch's CPU time"],
        rows,
    )
