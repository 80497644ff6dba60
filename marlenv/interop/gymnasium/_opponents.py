"""The policies that play the other agents of an `AgentEnv`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from marlenv._errors import ArgumentError
from marlenv.chance import seeds
from marlenv.interop.gymnasium._game import Game, Player
from marlenv.layout.options import Agent
from marlenv.play.policy import BoundPolicy
from marlenv.tensors.flat import Tensors, to_array


class Opponents:
    """Chooses the actions of everyone but one agent. Those without a policy play at random."""

    def __init__(self, game: Game, learner: Agent, policies: Any) -> None:
        self._driver = game.driver
        others = [player for agent, player in game.players.items() if agent != learner]
        if isinstance(policies, torch.nn.ModuleDict):
            policies = dict(policies.items())
        elif not isinstance(policies, Mapping):
            policies = dict.fromkeys((player.agent for player in others), policies)
        names = {name: None for player in others for name in (player.agent, str(player.agent), player.group)}
        if strangers := [name for name in policies if name not in names]:
            raise ArgumentError(f"opponents names {strangers}, but the other agents and groups are {list(names)}.")
        self._policies: dict[Player, BoundPolicy] = {}
        for player in others:
            names_it = [name for name in (player.agent, str(player.agent), player.group) if name in policies]
            if names_it and policies[names_it[0]] is not None:
                self._policies[player] = BoundPolicy(policies[names_it[0]], game.driver.device)
        self._states: dict[Player, Tensors] = {}
        self._generator_state: torch.Tensor | None = None

    def reset(self, seed: int | None) -> None:
        """Zero the recurrent state. A seed covers what the policies draw from torch's CPU generator."""
        for state in self._states.values():
            state.update({key: torch.zeros_like(value) for key, value in state.items()})
        if seed is not None:
            own_seed = seeds.draw_seed(seeds.stream(seed, seeds.OPPONENTS))
            self._generator_state = torch.Generator().manual_seed(own_seed).get_state()

    def act(self) -> None:
        """Put an action for every agent in the env's row."""
        driver = self._driver
        driver.load_random_actions(driver.everyone)
        for player, policy in self._policies.items():
            if player.acts:
                own = {
                    key: view[None].copy()
                    for key, view in player.views.items()
                    if (player.group, *key) in driver.layout.inputs
                }
                state = self._states.setdefault(player, {})
                with torch.no_grad(), self._own_generator():
                    written = policy(driver.to_tensors(own) | state, (1,), {})
                state.update({key[1:]: value for key, value in written.items() if key[0] == "next"})
                player.put_arrays(
                    {key: to_array(value)[0, ...] for key, value in written.items() if key[0] == "action"}
                )

    @contextlib.contextmanager
    def _own_generator(self) -> Iterator[None]:
        if self._generator_state is None:
            yield
            return
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator_state)
            yield
            self._generator_state = torch.get_rng_state()
