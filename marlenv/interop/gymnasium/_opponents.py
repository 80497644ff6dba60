"""The policies that play the other agents of an `AgentEnv`."""

import contextlib
from typing import Any

import numpy as np
import torch

from marlenv.collect.play.agents import AgentPolicy, Call, gather, send
from marlenv.collect.play.logits import Chooser
from marlenv.collect.play.memory import Memory
from marlenv.collect.play.modes import OwnGenerators, exploring
from marlenv.collect.play.policy import parts_of
from marlenv.data.chance import seeds
from marlenv.data.options import Agent
from marlenv.data.transfer import download
from marlenv.interop.gymnasium._game import Game

_NAME = "opponents="


class Opponents:
    """Chooses the actions of everyone but one agent. Those without a policy play at random."""

    def __init__(self, game: Game, learner: Agent, policies: Any) -> None:
        self._driver, self._policies = game.driver, policies
        names = {one: (agent, str(agent), one.group) for agent, one in game.players.items() if agent != learner}
        known = dict.fromkeys(name for own in names.values() for name in own)
        opponents = AgentPolicy(policies, _NAME, game.driver, known)
        self._seats = [(player, policy) for player in names if (policy := opponents.part_for(*names[player]))]
        self._memory = Memory(game.driver)  # Each seat's state is kept under its place in the list.
        self._chooser = Chooser(game.driver)
        self._generators: OwnGenerators | None = None

    def reset(self, seed: int | None) -> None:
        """Zero the recurrent state. A seed covers what the policies draw from torch's generators."""
        self._memory.restart(self._driver.everyone.ids)
        if seed is not None:
            own_seed = seeds.draw_seed(seeds.stream(seed, seeds.OPPONENTS))
            self._generators = OwnGenerators(own_seed, self._driver.device, parts_of(self._policies).values())

    def act(self) -> None:
        """Put an action for every agent in the env's row."""
        driver = self._driver
        driver.load_random_actions(driver.everyone)
        for number, (player, policy) in enumerate(self._seats):
            if player.acts:
                arrays = gather(driver, player.group, driver.everyone.ids, np.array([player.index]))
                send([call := Call(policy, _NAME, self._memory, number, player.group, arrays)])
                generators = self._generators.in_use() if self._generators else contextlib.nullcontext()
                with torch.no_grad(), exploring(), generators:
                    call.play()
                    self._chooser.for_calls([call])
                player.put_arrays({key: action[0, ...] for key, action in download(call.actions(driver)).items()})
