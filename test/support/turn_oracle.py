"""What a `TurnCollector` must give, worked out by a `Collector`, a `League`, `AgentTransitions` and `EpisodeStats`."""

import torch
from helpers import assert_same

from marlenv import AgentTransitions, Collector, EpisodeStats, League, TurnCollector

FLAGS = ("done", "terminated", "truncated")


class Player(torch.nn.Module):
    """Goes by what it sees, and with a `memory` by what it saw. It chooses the actions of a `box` itself."""

    def __init__(self, *, memory=False, parts=1, box=None, key="state_value"):
        super().__init__()
        self.memory, self.parts, self.box, self.key = memory, parts, box, key
        self.weight = torch.nn.Parameter(torch.tensor(0.25))

    def signal(self, agents):
        seen = agents["observation"]
        seen = seen if isinstance(seen, torch.Tensor) else seen["observation"]
        seen = seen.reshape(*agents.shape, -1).float()
        total = (seen * torch.arange(1, seen.shape[-1] + 1).to(seen.device)).sum(-1, keepdim=True) % 7 * self.weight
        return total + agents.get("memory", 0) / 2

    def value(self, agents):
        return torch.cat([self.signal(agents) + part for part in range(self.parts)], -1)

    def forward(self, agents):
        signal = self.signal(agents)
        agents[self.key] = self.value(agents)
        if self.box:
            agents["action"] = torch.cat([signal / 8] * self.box, -1)
        else:
            mask = agents["action_mask"]
            agents["logits"] = (mask.cumsum(-1) * signal.view(-1, *[1] * (mask.ndim - 1))) % 2
        if self.memory:
            agents["next", "memory"] = signal
        return agents


def in_order(turns):
    """Turns by env, agent, episode and step, whichever batch each came in."""
    order = torch.arange(len(turns))
    for key in ("episode_step", "episode_seed", "agent", "env_id"):
        if key in turns.keys():
            order = order[turns[key][order].argsort(stable=True)]
    return turns[order]


def names(turns):
    keys = [key for key in ("env_id", "agent", "episode_seed", "episode_step") if key in turns.keys()]
    return list(zip(*(turns[key].tolist() for key in keys), strict=True))


def joined(parts):
    """Batches of turns as one. Those from before the learner first acted have none, and lack its keys."""
    return torch.cat([part for part in parts if len(part)] or parts[:1])


def assert_as_the_tools_give(make_env, make_policy, steps, batches=4, *, critic, after_death=None, keep=(), **options):
    """Compare one-step estimates, which do not depend on where batches end. Returns the turns by group."""
    settings = {"gamma": 0.5, "lmbda": 0, "after_death": after_death, "value_key": critic.key}
    with make_env() as env:
        frames = steps * env.batch_size.numel()
        sizes = {"frames_per_batch": frames, "total_frames": frames * batches}
        ours = list(TurnCollector(env, make_policy(), keep=keep, **settings, **sizes, **options))
    with make_env() as env, torch.no_grad():
        policy = make_policy()
        theirs = list(Collector(env, policy if isinstance(policy, League) else League(policy), **sizes))
        stats = EpisodeStats(keep=keep)
        for (_, episodes), batch in zip(ours, theirs, strict=True):
            assert_same(episodes, stats(batch))
        found = {group: in_order(joined([turns[group] for turns, _ in ours])) for group in ours[0][0]}
        for group, turns in found.items():
            for batch in theirs:
                for side in batch[group], batch["next", group]:
                    side[critic.key] = critic.value(side)
            transitions = AgentTransitions(group, **settings)
            assert_same_turns(turns, [transitions(batch) for batch in theirs], theirs[-1], group)
    return found


def assert_same_turns(turns, parts, last_batch, group):
    expected, ours = in_order(joined(parts)), set(names(turns))
    is_closed = torch.tensor([name in ours for name in names(expected)], dtype=torch.bool)
    late = expected[~is_closed]  # Only a turn whose agent acts straight after the last batch may still wait.
    assert not late["next", "done"].any()
    assert len(late) <= last_batch["next", group, "mask"].select(last_batch.ndim - 1, -1).sum()
    if len(expected := expected[is_closed]):
        expected["next"] = expected["next"].select("reward", *FLAGS)
        assert_same(turns, expected.exclude("logits") if "logits" not in turns.keys() else expected)
    assert len(turns) == len(expected)
