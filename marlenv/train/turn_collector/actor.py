"""The actor of a `TurnCollector` without a league."""

from typing import Any

from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import Actor, Builder, PolicyActor
from marlenv.collect.play.agents import AgentPolicy, Call, send
from marlenv.data.frames import NO_IDS
from marlenv.data.leaves import Array, Arrays
from marlenv.data.selection import Selection
from marlenv.data.tensors import Tensors
from marlenv.train.league.lineups import LEARNER
from marlenv.train.league.routing import GroupRouter, Shares, load_actions


class SelfPlayActor(PolicyActor):
    """Plays all envs as a league does whose learner has no opponent, without the cost of drawing lineups.

    It remembers and saves what a `PolicyActor` does. Only a `TurnTape` plays it: not by `act`, but by the
    methods that a `LeagueActor` has too.
    """

    def __init__(self, driver: Driver, policy: Any) -> None:
        self._learner = AgentPolicy(policy, "'learner'", driver)
        super().__init__(driver, policy)
        self._routers = {group: GroupRouter(driver, group, self.memory) for group in driver.group_sizes}

    def refresh(self) -> None:
        """See `Actor.refresh`."""
        self._learner.bind()
        self._parts = {group: self._learner.part_for(group) for group in self._driver.group_sizes}
        self.memory.detach()

    def pause(self) -> None:
        """Do nothing: no policy that is shown single agents may keep state inside itself."""

    def for_workers(self) -> tuple[list[Any], Builder]:
        """See `Actor.for_workers`."""
        return [self._policy], _self_play_actor

    def make_calls(self, selection: Selection) -> Shares:
        """See `LeagueActor.make_calls`."""
        shares: Shares = {}
        for group, router in self._routers.items():
            slots = self._driver.arrays[group, "mask"].ravel().nonzero()[0]
            if (policy := self._parts[group]) is None or not len(slots):
                shares[router] = [], slots
            else:
                arrays = router.inputs(None, slots)
                shares[router] = [Call(policy, self._learner.name, self.memory, LEARNER, group, arrays)], NO_IDS
        send([call for calls, _ in shares.values() for call in calls])
        return shares

    def play(self, selection: Selection, shares: Shares) -> list[Call]:
        """See `LeagueActor.play`."""
        calls = [call for own, _ in shares.values() for call in own]
        for call in calls:
            call.play()
        load_actions(self._driver, selection, shares, drawn := self._chooser.for_calls(calls))
        return drawn

    def learner_call(self, group: str, slots: Array, frames: Arrays) -> Call | None:
        """See `LeagueActor.learner_call`."""
        if (policy := self._parts[group]) is None:
            return None
        arrays = self._routers[group].inputs(None, slots, frames)
        return Call(policy, self._learner.name, self.memory, LEARNER, group, arrays)

    def learner_groups(self) -> list[str]:
        """See `LeagueActor.learner_groups`."""
        return [group for group, policy in self._parts.items() if policy is not None]

    def lineups(self, selection: Selection) -> Tensors:
        """Nothing, since there are none to record."""
        return {}


def _self_play_actor(driver: Driver, policies: list[Any]) -> Actor:
    return SelfPlayActor(driver, policies[0])
