"""The loop behind `rollout` and `Collector`: act, record, step."""

import numpy as np
import torch
from tensordict import TensorDict

from marlenv._errors import ArgumentError
from marlenv.env import recurrent
from marlenv.env.engine import Engine, Selection
from marlenv.env.memory import require_room
from marlenv.env.policy import PolicyLike, Team
from marlenv.env.table import TensorTable
from marlenv.env.tape import Tape
from marlenv.env.tensors import Tensors
from marlenv.pool.supervisor import Supervisor


class Runner:
    """Plays a policy in an env. Each run goes on where the last one stopped.

    Attributes:
        state: The policy's recurrent state, for all envs.
    """

    def __init__(self, engine: Engine, policy: PolicyLike) -> None:
        self.state: Tensors = {}
        self.team = Team(engine, policy)
        self._engine = engine
        self._some_random = len(self.team.action_keys) < len(engine.layout.actions)

    def restart_finished(self) -> None:
        """Reset the envs that cannot step."""
        if ids := sorted(self._engine.unready):
            self._engine.reset(ids)
            self.state = recurrent.forget(self.state, self._engine.everyone, ids)

    def run(self, steps: int, *, until_done: bool) -> TensorDict:
        """Step all envs together. They are reset as they finish, except by the last step."""
        engine, everyone = self._engine, self._engine.everyone
        engine.require_ready(everyone.ids)
        tape = Tape(engine, None if until_done else steps)
        for step in range(steps):
            self.state, extras = self._act(everyone, self.state)
            tape.record(step)
            if extras:
                tape.record_extras(everyone, step, extras)
            restarted = engine.step(everyone.ids, not until_done and step < steps - 1)
            for env_id in restarted:
                tape.record_final(env_id, step)
            if restarted and self.state:
                self.state = recurrent.forget(self.state, everyone, restarted)
            if engine.unready:
                break
        return tape.finish(step + 1)

    def run_apart(self, pool: Supervisor, steps: int) -> TensorDict:
        """Step each env as soon as it is ready, until all have taken `steps`."""
        engine = self._engine
        engine.require_ready(engine.everyone.ids)
        engine.moves += 1
        tape, taken = Tape(engine, steps), np.zeros(engine.num_envs, np.intp)
        states = TensorTable((engine.num_envs,))
        states.put(slice(None), self.state, 1)
        ready = engine.everyone.ids
        try:
            while ready or pool.in_flight:
                if ready:
                    selection = Selection.of(ready)
                    state, extras = self._act(selection, states.get(selection.index))
                    states.replace(selection.index, state, 1)
                    tape.record_some(selection.index, taken[selection.index])
                    tape.record_extras(selection, taken[selection.index], extras)
                    pool.send(ready)
                ready, restarted = pool.recv(1, None)
                for env_id in restarted:
                    tape.record_final(env_id, taken[env_id])
                if restarted:
                    states.replace(restarted, {}, 1)
                taken[ready] += 1
                ready = [env_id for env_id in ready if taken[env_id] < steps]
        except BaseException:
            pool.abandon()
            engine.unready.update(engine.everyone.ids)
            raise
        self.state = states.tensors
        return tape.finish(steps)

    def require_room(self, steps: int) -> None:
        """Refuse a run that cannot fit in memory."""
        require_room(self._engine.layout, steps * self._engine.num_envs)

    def _act(self, selection: Selection, state: Tensors) -> tuple[Tensors, Tensors]:
        """Put actions in the rows. Returns the next recurrent state, and the other keys to record."""
        engine = self._engine
        if self._some_random:
            engine.load_random_actions(selection)
        if self.team.is_empty:
            return {}, {}
        inputs = engine.inputs(selection) | {key: value.clone() for key, value in state.items()}
        written = self.team(inputs, selection.batch_size)
        engine.load_actions(written, selection, self.team.action_keys)

        known = engine.layout.leaves
        extras = {key: value for key, value in written.items() if key not in known and key[0] != "next"}
        following = recurrent.advance(engine, selection, written, state)
        for key, value in following.items():
            # Record the state that the policy was given, even if it wrote over it.
            extras[key] = state[key] if key in state else torch.zeros_like(value)
            extras[("next", *key)] = value
        for key, value in extras.items():
            group_size = engine.group_sizes.get(key[0])
            start = selection.batch_size if group_size is None else (*selection.batch_size, group_size)
            if value.shape[: len(start)] != start:
                raise ArgumentError(
                    f"The policy wrote {key} with shape {tuple(value.shape)}. It must start with {start}."
                )
        return following, extras
