"""`AgentTransitions`: one entry for each turn, for replay buffers."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.env.table import TensorTable
from marlenv.env.tensors import Tensors, assign, flatten, nest
from marlenv.learn.carry import env_ids
from marlenv.learn.turns import GroupView, Turns


class AgentTransitions:
    """Turns consecutive batches into a flat TensorDict with one entry for each closed turn.

    An entry has the agent's own keys on the row where it acted and `"agent"`, its index in the
    group. Under `"next"` are its keys after the turn closed, with the summed `"reward"`. Both have
    `"state"` where there is one. Open turns wait for the next batch, by `"env_id"`.

    Args:
        group: The group whose turns to collect.
    """

    def __init__(self, group: str) -> None:
        self._group = group
        self.reset()

    def reset(self) -> None:
        """Drop the open turns."""
        self._waiting = TensorTable((0,))  # By env, `[agents]` of "open" and "reward".
        self._openings: TensorTable | None = None  # By env and agent, the row that opened the turn.

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDict:
        """The turns that close in `batch`, ordered by env, opening row and agent. There may be none."""
        view = GroupView(batch, self._group)
        done, terminated = view.endings()
        ids = env_ids(batch, self._waiting, done.device)
        openings = self._openings = self._openings or TensorTable((0, view.shape[2]))
        openings.resize(0, self._waiting.shape[0])
        turns = self._find_turns(view, ids, done)
        now, after = self._keys(view, batch), self._keys(view, batch["next"])
        after[("done",)], after[("terminated",)] = done[..., None], terminated[..., None]
        after[("truncated",)] = (done & ~terminated)[..., None]

        env, row, agent = turns.closed.nonzero(as_tuple=True)
        entries = {key: value[env, (row - 1).clamp(min=0), agent] for key, value in now.items()}
        carried = (row == 0).nonzero()[:, 0]
        if len(carried):
            stored = openings.get((ids[env[carried]], agent[carried]))
            for key, value in entries.items():
                assign(value, carried, stored.get(key, 0))
        last_row = turns.last_row[env, row, agent] - 1
        entries |= {("next", *key): value[env, last_row, agent] for key, value in after.items()}
        entries["next", "reward"] = turns.reward[env, row, agent, None]
        entries[("agent",)] = agent.contiguous()

        owed = torch.where(turns.unfinished, turns.reward, 0).sum(1)
        self._waiting.put(ids, {("open",): turns.unfinished.any(1), ("reward",): owed}, 1)
        env, row, agent = turns.unfinished[:, 1:].nonzero(as_tuple=True)
        openings.replace((ids[env], agent), {key: value[env, row, agent] for key, value in now.items()}, 1)
        return nest(entries, last_row.shape, {}, batch.device)

    def _find_turns(self, view: GroupView, ids: Tensor, done: Tensor) -> Turns:
        """The turns of the batch behind one more row, on which the waiting turns open."""
        waiting = self._waiting.get(ids)

        def behind(first: Tensor | None, rest: Tensor) -> Tensor:
            return torch.cat([torch.zeros_like(rest[:, :1]) if first is None else first[:, None], rest], 1)

        acting = view.acting()
        return Turns.find(
            behind(waiting.get(("open",)), acting),
            behind(None, view.acting("next") | done),
            # An agent that acts with a turn still waiting shows that rows were skipped.
            behind(acting[:, 0], view.root_flag("next", "failed").expand_as(acting)),
            behind(None, view.root_flag("is_init")),
            behind(waiting.get(("reward",)), view.per_agent("next", self._group, "reward")),
        )

    def _keys(self, view: GroupView, step: TensorDictBase) -> Tensors:
        """The agents' keys and the state, each `[envs, time, agents, ...]`."""
        tensors = {key: view.rows(value) for key, value in flatten(step[self._group]).items()}
        state = step.get("state", None)
        if taken := {key[0] for key in tensors} & ({"agent"} if state is None else {"agent", "state"}):
            raise ArgumentError(f"Transitions have {sorted(taken)} of their own. Rename that in group {self._group!r}.")
        if state is not None:
            leaves = {("state",): state} if isinstance(state, Tensor) else flatten(state, ("state",))
            for key, value in leaves.items():
                shared = view.rows(value)[:, :, None]
                tensors[key] = shared.expand(*view.shape, *shared.shape[3:])
        return tensors
