"""One agent's share of an env's row."""

import functools
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError
from marlenv.data.accessors import Writer, make_reader, make_writer
from marlenv.data.layout import Layout
from marlenv.data.leaves import MASK, Arrays, Space, under
from marlenv.data.options import Agent
from marlenv.data.values import Misfit, as_number, as_vector
from marlenv.envs.pettingzoo.infos import InfoWriter, OtherInfoWriter
from marlenv.envs.pettingzoo.masks import is_packed, make_mask_writer, mask_in


class AgentRow:
    """Writes one agent's data and reads its action.

    Flags and rewards are one-element memoryviews, which are set in a third of the time of arrays.

    Attributes:
        gone: The agent finished on an earlier step, and has not come back.
        paid: What it has been paid since its last turn. Kept by AEC sims.
        has_vector: Its reward is several numbers. `reward[0]` is then an array.
    """

    def __init__(self, layout: Layout, group: str, index: int, group_views: Arrays, others: OtherInfoWriter) -> None:
        self.agent: Agent = layout.groups[group][index]
        self.gone = False
        self.paid: Any = 0.0
        self.alive, self.acts, self.done, self.terminated, self.truncated = (
            _cell(group_views[(name,)][index : index + 1])
            for name in ("alive", "mask", "done", "terminated", "truncated")
        )
        reward = group_views[("reward",)][index : index + 1, : layout.env_spec.reward_sizes.get(self.agent, 1)]
        self.has_vector = reward.size > 1
        self.reward = reward if self.has_vector else _cell(reward)

        views = {key: view[index, ...] for key, view in group_views.items()}
        action_space = layout.env_spec.action_spaces[self.agent]
        discrete = layout.discrete_actions(self.agent)
        masked = layout.reads_mask(self.agent)
        self._is_keyed = "observation" in getattr(layout.observation_spaces[self.agent], "spaces", ())
        self._unpacks = False  # Its space has turned out to describe only the "observation" beside a mask.
        observation = under(views, "observation")
        # The bytes of each leaf in the row, those that it last had before it was hidden, and as many zeros.
        self._observation_bytes = [
            (view.reshape(-1).view(np.uint8).data, bytearray(view.nbytes), _zeros(view.nbytes))
            for view in observation.values()
            if view.size
        ]
        self._is_shown = self._was_shown = self._is_repeated = False
        self._action = under(views, "action")
        self._own_actions = [
            (views[(MASK, *path)], layout.choices[(group, "action", *path)][index]) for path in discrete
        ]
        self.write_observation = make_writer(layout.observation_spaces[self.agent], observation)
        self._write_mask = make_mask_writer(action_space, under(views, MASK)) if masked else None
        self._read_action = make_reader(action_space, self._action, one_hot=not layout.options.categorical_actions)
        self.write_info: Writer | None = None
        if layout.options.info_spaces is not False:
            write_other = functools.partial(others.write, self.agent)
            self.write_info = InfoWriter(layout.info_slots[group], views, write_other, skip_mask=masked)
        if self.agent in layout.joint_masks and layout.joint_masks[self.agent][0][1] == "info":
            self.write_info = self._keeping_mask(layout.info_slots[group][(MASK,)].space, views)

    def _keeping_mask(self, space: Space, views: Arrays) -> Writer:
        """A writer of infos that holds on to a joint mask: it is kept where infos are off, and never left out."""
        write_all, write_mask = self.write_info, make_writer(space, under(views, "info", MASK))

        def write(info: Any) -> None:
            if (mask := mask_in(info)) is not None:
                try:
                    write_mask(mask)
                except Misfit as misfit:
                    raise EnvDataError(f"Agent {self.agent!r} was given {misfit.explain(MASK)}.") from None
                views["info_mask", MASK][...] = True
            if write_all is not None:
                write_all(info)

        return write

    def action(self) -> Any:
        """The action to send: the one in the row, or the first if the agent has no legal one."""
        if not self.acts[0]:
            for view in self._action.values():
                view[...] = 0
        return self._read_action()

    def as_reward(self, given: Any) -> Any:
        """A reward from the env as a float, or as an array if the agent's rewards are vectors."""
        try:
            return as_vector(given, self.reward.size) if self.has_vector else as_number(given)
        except Misfit as misfit:
            raise EnvDataError(f"Agent {self.agent!r} was given {misfit.explain('reward')}.") from None

    def show(self, observation: Any, info: Any) -> None:
        """Write what the agent observes, if anything, and its info."""
        if observation is not None:
            self._is_shown = True
            if self._unpacks and is_packed(observation):
                observation = observation["observation"]
            try:
                self.write_observation(observation)
            except Misfit as misfit:
                if not self._unpacks and is_packed(observation) and not self._is_keyed:
                    self._unpacks = True
                    self.show(observation, info)
                    return
                raise EnvDataError(f"Agent {self.agent!r} observed {misfit.explain('observation')}.") from None
        if self.write_info is not None and (info if type(info) is dict else info is not None):
            self.write_info(info)

    def show_legal(self, observation: Any, info: Any) -> bool:
        """Write the agent's legal actions, and say whether it has any."""
        if self._write_mask is None:
            return True
        mask = mask_in(observation)
        if mask is None and (mask := mask_in(info)) is None:
            return True
        try:
            if self._write_mask(mask):
                return True
        except Misfit as misfit:
            raise EnvDataError(f"Agent {self.agent!r} was given {misfit.explain(MASK)}.") from None
        self.allow_all()
        return False

    def allow_all(self) -> None:
        """Show all the agent's own actions as legal."""
        for view, own in self._own_actions:
            view[...] = own

    def join(self) -> None:
        """Mark the agent as in the game."""
        self.alive[0] = True
        self.gone = self.done[0] = self.terminated[0] = self.truncated[0] = False

    def finish(self, truncated: bool) -> None:
        """Mark the agent as out of the game."""
        self.alive[0], self.done[0] = False, True
        self.terminated[0], self.truncated[0] = not truncated, truncated

    def forget(self) -> None:
        """Forget the last episode. The row is all zeros."""
        self.gone = self._is_shown = self._was_shown = self._is_repeated = False
        self.paid = 0.0

    def hide(self) -> None:
        """Zero the observation, and keep it as the agent's latest."""
        if self._is_shown:
            self._is_shown, self._was_shown, self._is_repeated = False, True, False
            for shown, latest, zeros in self._observation_bytes:
                latest[:] = shown
                shown[:] = zeros

    def show_latest(self) -> None:
        """Show the agent's latest observation of this episode again, unless it shows one."""
        if self._was_shown and not self._is_shown:
            self._is_shown = self._is_repeated = True
            for shown, latest, _ in self._observation_bytes:
                shown[:] = latest

    def blank_extras(self) -> None:
        """Zero a reward that came after the agent finished, and an observation that `show_latest` wrote."""
        if self.gone:
            self.reward[0] = 0
        for shown, _, zeros in self._observation_bytes if self._is_repeated else ():
            shown[:] = zeros


@functools.cache
def _zeros(size: int) -> bytes:
    return bytes(size)


def _cell(view: Any) -> Any:
    return memoryview(view.reshape(1))
