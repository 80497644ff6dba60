"""The arrays that a batched env is given, and those in which marlenv follows its agents."""

from typing import Any

import numpy as np

from marlenv.data.chance import pcg
from marlenv.data.chance.seeds import fresh_seeds
from marlenv.data.frames import Frames
from marlenv.data.leaves import Array, Arrays, Role
from marlenv.envs.batched.actions import Actions, LegalActions
from marlenv.envs.batched.copying import AgentArrays, agent_spans
from marlenv.envs.batched.declaration import Declaration
from marlenv.envs.batched.extras import InfosAndState

PRESENT, ACTS, TERMINATED, TRUNCATED = range(4)
"""The flags that the env writes."""
ALIVE, IS_TERMINATED, IS_TRUNCATED = range(4, 7)
"""The flags that marlenv made of those, on the last step."""


class EnvArrays:
    """All arrays of one batched env, each with a row for each of its envs.

    Attributes:
        flags: `[7, num_envs, n]`, in one array so that one call reads some rows of all.
        steps: The steps of each episode so far.
        observations: The copiers from the env's observations to the frames.
        firsts: Each array that a reset fills before the env's own `reset`, with the value.
        attributes: What the env gets, by name.
        game: Every array that, with the frames, makes up the games in progress.
    """

    def __init__(self, declaration: Declaration, frames: Frames) -> None:
        layout, self.num_envs, self.turn_based = frames.layout, len(frames.rows), declaration.turn_based
        shape, seen = (self.num_envs, len(layout.env_spec.agents)), layout.observation_spaces
        observations = AgentArrays(layout, self.num_envs, seen, lambda agent: layout.describe(seen[agent], ""))
        self.observations = observations.copiers(frames.arrays, "observation")
        self.latest = LatestObservations(frames)
        self.actions = Actions(frames, self.num_envs)
        self.legal = LegalActions(frames, self.num_envs, declaration.has_action_mask)
        self.extras = InfosAndState(frames, self.num_envs, declaration)
        self.flags, self.reward = np.zeros((7, *shape), bool), np.zeros(shape + declaration.reward_shape)
        self.steps, self.turn = np.zeros((2, self.num_envs), np.int64)
        self.flags[[PRESENT, ACTS]] = True

        cleared = {"reward": self.reward, "terminated": self.flags[TERMINATED], "truncated": self.flags[TRUNCATED]}
        raised = {"present": self.flags[PRESENT]}
        if self.turn_based:
            cleared["turn"] = self.turn
        else:
            raised["acts"] = self.flags[ACTS]
        self.firsts: list[tuple[Array, Any]] = [
            *((one, 0) for one in (*cleared.values(), *observations.arrays.values(), *self.extras.values.values())),
            *((one, 1) for one in (*raised.values(), *self.legal.authors.arrays.values(), *self.extras.masks.values())),
            *((frames.arrays[key], 0) for key in layout.with_role(Role.FAILED)),
            *self.legal.firsts,
            *((one, 0) for one in self.latest.arrays.values()),
        ]

        own = {name: np.repeat(first[None], self.num_envs, 0) for name, first in declaration.arrays.items()}
        own["rng"] = pcg.seeded(fresh_seeds(self.num_envs))
        self.attributes = {
            "num_envs": self.num_envs,
            "observation": observations.tree,
            "action": self.actions.authors.tree,
        }
        if self.legal.authors.arrays:
            self.attributes["action_mask"] = self.legal.authors.tree
        self.attributes |= self.extras.attributes | cleared | raised | own

        self.game: Arrays = {(name,): array for name, array in (own | cleared | raised).items()}
        self.game |= self.extras.values | self.extras.masks | self.latest.arrays
        for name, arrays in (("observation", observations.arrays), ("action_mask", self.legal.authors.arrays)):
            self.game |= {(name, *key): array for key, array in arrays.items()}
        lives = zip(("alive", "terminated", "truncated", "steps"), (*self.flags[ALIVE:], self.steps), strict=True)
        self.game |= {("lives", name): array for name, array in lives}


class LatestObservations:
    """The latest observation of each agent. It is kept only if the options hide waiting agents and cut episodes.

    Attributes:
        arrays: An array like each observation leaf, by its key among a game's arrays.
        pairs: For each span of agents, its part of a leaf, its part of such an array, and its place among all agents.
    """

    def __init__(self, frames: Frames) -> None:
        layout, options = frames.layout, frames.layout.options
        can_cut = options.done_on_any or options.max_episode_steps is not None
        is_needed = can_cut and options.observe == "acting" and not layout.env_spec.parallel
        keys = list(layout.with_role(Role.OBSERVATION)) if is_needed else []
        self.arrays: Arrays = {("latest", *key): np.zeros_like(frames.arrays[key], order="C") for key in keys}
        self.pairs = [
            (frames.arrays[key][:, span.in_group], self.arrays[("latest", *key)][:, span.in_group], span.in_env)
            for span in agent_spans(layout)
            for key in keys
            if key[0] == span.group
        ]

    def follow(self, ids: Array, observed: Array, truncated: Array) -> None:
        """Keep what the `observed` agents show, and show it again for those that were `truncated` unobserved."""
        for leaf, latest, agents in self.pairs:
            for target, source, chosen in (latest, leaf, observed), (leaf, latest, truncated & ~observed):
                places, members = chosen[:, agents].nonzero()
                target[ids[places], members] = source[ids[places], members]
