"""Actions on their way to a batched env, and its legal actions on their way to the frames."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.frames import Frames
from marlenv.data.layout import mask_key
from marlenv.data.leaves import MASK, Array, Leaf, Leaves
from marlenv.data.options import Agent
from marlenv.envs.batched.copying import AgentArrays, LeafCopier, RowAccessor, any_over_last_axis


class Actions:
    """Fills the author's `action`, in the agents' own spaces.

    Attributes:
        copiers: Each with whether its agents act, and whether its leaf is one-hot.
    """

    def __init__(self, frames: Frames, num_envs: int) -> None:
        layout, own_spaces = frames.layout, frames.layout.env_spec.action_spaces
        self.authors = AgentArrays(layout, num_envs, own_spaces, lambda agent: layout.describe(own_spaces[agent], ""))
        self.copiers = [
            (
                LeafCopier(authors, leaf, span.in_env, getattr(space, "start", 0)),
                RowAccessor(frames.arrays[span.group, "mask"][:, span.in_group]),
                layout.leaves[(span.group, "action", *key)].kind == "one_hot",
            )
            for authors, leaf, span, space, key in self.authors.pairs(frames.arrays, "action")
        ]

    def read(self, index: Any) -> None:
        """Copy these envs' actions. An agent that does not act gets its first, whatever the user left there."""
        for copier, acts, one_hot in self.copiers:
            action, acting = copier.leaf.get(index), acts.get(index)
            if one_hot:
                action = action.argmax(-1)
            if np.count_nonzero(acting) < acting.size:
                acting = acting.reshape(acting.shape + (1,) * (action.ndim - 2))
                action = np.where(acting, action, 0) if action.dtype.kind == "f" else action * acting
            copier.authors.put(index, action if copier.start is None else action + copier.start)


class LegalActions:
    """Shows the author's `action_mask`, or, if there is none, all of each agent's own actions.

    Attributes:
        firsts: Each mask in the frames, and what it holds when all actions are legal.
        is_one_array: There is no mask, or one array holds that of every agent's whole action.
    """

    def __init__(self, frames: Frames, num_envs: int, declared: bool) -> None:
        layout = frames.layout
        self.firsts = [(frames.arrays[mask_key(key)], own) for key, own in layout.choices.items()]

        def masks_of(agent: Agent) -> Leaves:
            discrete = layout.discrete_actions(agent) if declared and layout.reads_mask(agent) else {}
            return {key: Leaf.flag(*leaf.choices().shape) for key, leaf in discrete.items()}

        own_spaces = layout.env_spec.action_spaces
        self.authors = AgentArrays(layout, num_envs, own_spaces, masks_of)
        self._copiers: list[tuple[LeafCopier, bool]] = []  # Each says whether it is the agents' whole action.
        for authors, leaf, span, space, key in self.authors.pairs(frames.arrays, MASK):
            own = layout.discrete_actions(span.first)[key].choices()
            self._copiers.append(
                (LeafCopier(authors, leaf, span.in_env, blank=own), not key and isinstance(space, spaces.Discrete))
            )
        self._always_free = np.array(  # An action with a part that has no mask is always possible.
            [len(masks_of(agent)) < len(layout.describe(own_spaces[agent], "")) for agent in layout.env_spec.agents]
        )
        self.copiers = [copier for copier, _ in self._copiers]
        self.is_one_array = not self._copiers or (
            () in self.authors.arrays and all(whole for _, whole in self._copiers)
        )

    def as_one_array(self) -> tuple[Array, Array]:
        """If `is_one_array`, the masks as `[num_envs, n, actions]`, and how many actions of each agent they cover."""
        choices = np.zeros(len(self._always_free), np.int64)
        for copier in self.copiers:
            choices[copier.agents] = len(copier.blank)
        return self.authors.arrays.get((), np.zeros((0, 0, 0), bool)), choices

    def show(self, ids: Array, index: Any, shown: Array) -> Array | bool:
        """Write the masks of the agents that are `shown`, and say which agents have a legal action."""
        if not self._copiers:
            return True
        can_move = np.zeros_like(shown)
        if self._always_free.any():
            can_move |= self._always_free
        for copier, is_whole in self._copiers:
            legal = copier.authors.get(index)
            can_move[:, copier.agents] |= any_over_last_axis(
                legal if is_whole else (legal & copier.blank).reshape(*legal.shape[:2], -1)
            )
        hidden = ~(shown & can_move)
        for copier, is_whole in self._copiers:
            copier.show(ids, index, hidden if np.count_nonzero(hidden) else None)
            if not is_whole:  # A part with no legal value offers its first.
                legal = copier.leaf.get(index) & copier.blank
                legal[..., 0] |= ~legal.any(-1)
                copier.leaf.put(index, legal)
        return can_move
