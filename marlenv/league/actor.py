"""A league's games in one env."""

import weakref
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from marlenv._errors import ArgumentError
from marlenv.layout.leaves import Array
from marlenv.league.bound_member import BoundMember
from marlenv.league.lineups import Lineups
from marlenv.league.members import LEARNER, Member
from marlenv.league.routing import IS_LEARNER, POLICY, GroupRouter
from marlenv.play.actor import Actor
from marlenv.pool.base import Pool
from marlenv.tensors.driver import Driver
from marlenv.tensors.flat import Tensors, per_row, to_array
from marlenv.tensors.selection import Selection
from marlenv.tensors.table import TensorTable

if TYPE_CHECKING:
    from marlenv.league.league import League


class LeagueActor(Actor):
    """Holds an env's lineups and the members that play in them.

    An env is played by one rollout or `Collector` at a time, so they take this actor over from one another. That is
    how a rollout that goes on in mid-episode finds the opponents' state, which is not recorded.
    """

    def __init__(self, league: "League", driver: Driver[Pool]) -> None:
        self._league = league
        self._driver = cast(Driver[Pool], weakref.proxy(driver))  # The league must not keep an env alive.
        self._lineups = Lineups(league._rules, driver.layout.groups, driver.num_envs)
        self._routers = {group: GroupRouter(self._driver, group) for group in driver.group_sizes}
        self._bound: dict[int, BoundMember] = {}
        self._retired: list[int] = []  # Members that have left the pool, but have games to finish.
        self.follow_pool()

    def follow_pool(self) -> None:
        """Catch up with a change to the league."""
        names, members = self._league._names, self._league._members
        for index, bound in list(self._bound.items()):
            if names[index : index + 1] != [bound.name]:  # A loaded state has no such name there.
                self._clear(np.flatnonzero(self._lineups.envs_of(index)))
                del self._bound[index]
        for index, member in members.items():
            if index not in self._bound or self._bound[index].member is not member:
                bound = BoundMember(member, self._driver)
                bound.states = self._bound.get(index, bound).states
                self._bound[index] = bound
        self._retired = [index for index in self._bound if index not in members]
        self._weights = np.array([members[index].weight if index in members else 0.0 for index in range(len(names))])
        self._release()

    def begin(self, given: Tensors | None) -> None:
        driver, lineups = self._driver, self._lineups
        ids = driver.everyone.ids
        policies = self._lineups_in(given or {})
        goes_on = driver.pool.ready & ~driver.arrays[("is_init",)][:, 0] & bool(policies)
        for group, own in policies.items():
            if strangers := set(np.unique(own[goes_on]).tolist()) - self._bound.keys():
                raise ArgumentError(
                    f"The lineups in tensordict= have the policies {sorted(strangers)} for group {group!r}, which "
                    "this league does not hold. Go on from this env's latest input, or start with a reset."
                )
        known = goes_on & ~lineups.waiting
        for group, own in policies.items():
            known &= (own == lineups.policies[group]).all(1)
            lineups.policies[group][...] = own
        for bound in self._bound.values():
            bound.detach()
            bound.forget(ids[~known])
        lineups.waiting[...] = ~goes_on
        lineups.seed(*self._league._next_run())
        self._release()
        self._draw(ids[driver.pool.ready])
        self._take_learner_state(given)

    def refresh(self) -> None:
        for bound in self._bound.values():
            bound.bind()

    def act(self, selection: Selection) -> Tensors:
        driver, ids = self._driver, selection.ids
        # Drawn only now, so that a change to the pool between batches counts alike with and without `asynchronous`.
        self._draw(ids)
        actions, extras, learner = {}, {}, self._bound[LEARNER]
        for group, router in self._routers.items():
            lineups, table = self._lineups.policies[group].take(ids, 0), learner.states[group]
            before = table.get(ids)
            chosen, written = router.act(ids, lineups, self._bound)
            shape = (*selection.batch_size, lineups.shape[1])
            for key, action in chosen.items():
                actions[(group, *key)] = torch.from_numpy(action.reshape(*shape, *action.shape[1:]))
            for key, value in written.items():
                extras[(group, *key)] = value.reshape(*shape, *value.shape[1:])
            for key, value in table.get(ids).items():
                if router.is_state(key, learner):
                    after = extras[("next", group, *key)] = value.reshape(*shape, *value.shape[2:])
                    extras[(group, *key)] = (
                        before[key].reshape(after.shape) if key in before else torch.zeros_like(after)
                    )
            lineups = lineups.reshape(shape)
            for key, value in driver.to_tensors({POLICY: lineups, IS_LEARNER: lineups == LEARNER}).items():
                extras[(group, *key)] = extras[("next", group, *key)] = value
        driver.load_actions(actions, selection)
        return extras

    def restart(self, ids: Array) -> None:
        self._clear(ids)
        self._release()

    def state_dict(self) -> dict[str, Any]:
        lineups = self._lineups
        return {
            "league": self._league.state_dict(),
            "lineups": {group: torch.tensor(policies) for group, policies in lineups.policies.items()},
            "waiting": torch.tensor(lineups.waiting),
            "generators": torch.tensor(lineups.generators.view(np.int64)),
            "retired": {index: self._bound[index].member.state_dict() for index in self._retired},
            "states": {
                index: {group: table.state_dict() for group, table in bound.states.items()}
                for index, bound in self._bound.items()
            },
            "blanks": {
                group: {key: blank.cpu() for key, blank in router.blanks.items()}
                for group, router in self._routers.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "league" not in state:
            raise ArgumentError("The state is that of a Collector without a League. Give this one the same policy.")
        driver, league, lineups = self._driver, self._league, self._lineups
        held = {bound.name: bound.member for bound in self._bound.values()}
        retired = {
            index: Member.restored(state["league"]["names"][index], saved, league["learner"], held)
            for index, saved in state["retired"].items()
        }
        league._load(state["league"], held)
        self._bound = {index: BoundMember(member, driver) for index, member in (league._members | retired).items()}
        self._retired = list(retired)
        for index, tables in state["states"].items():
            for group, saved in tables.items():
                table = self._bound[index].states[group] = TensorTable.from_state_dict(saved)
                table.move_to(driver.device)
        for group, router in self._routers.items():
            lineups.policies[group][...] = to_array(state["lineups"][group])
            router.blanks = {key: blank.to(driver.device) for key, blank in state["blanks"][group].items()}
            driver.state_keys.update((group, *key) for key in self._bound[LEARNER].states[group].tensors)
        lineups.waiting[...] = to_array(state["waiting"])
        lineups.generators = to_array(state["generators"]).view(np.uint64).copy()

    def _draw(self, ids: Array) -> None:
        if len(waiting := ids[self._lineups.waiting[ids]]):
            self._lineups.draw(waiting, self._weights)

    def _clear(self, ids: Array) -> None:
        self._lineups.waiting[ids] = True
        for bound in self._bound.values():
            bound.forget(ids)

    def _release(self) -> None:
        """Let go of the retired members whose last game has ended."""
        for index in list(self._retired):
            under_way = self._driver.is_open and self._under_way()
            if not (self._lineups.envs_of(index) & under_way).any():
                self._retired.remove(index)
                del self._bound[index]

    def _under_way(self) -> Array:
        under_way: Array = self._driver.pool.ready.copy()
        under_way[self._driver.pool.in_flight] = True
        return under_way

    def _lineups_in(self, given: Tensors) -> dict[str, Array]:
        """The lineups that an input holds. Nothing, unless it has those of all groups."""
        shapes = {group: policies.shape for group, policies in self._lineups.policies.items()}
        if not all((group, *POLICY) in given for group in shapes):
            return {}
        return {group: to_array(given[(group, *POLICY)]).reshape(shape) for group, shape in shapes.items()}

    def _take_learner_state(self, given: Tensors | None) -> None:
        """The learner's state is recorded, so an input has the last word on it."""
        driver, learner = self._driver, self._bound[LEARNER]
        for group, own in driver.layout.by_group(given or {}).items():
            table = learner.states[group]
            others = torch.from_numpy(self._lineups.policies[group] != LEARNER)
            if given is None:
                table.tensors, self._routers[group].blanks = {}, {}
            for key, value in own.items():
                if key[0] not in ("league", "next") and (group, *key) not in driver.layout.leaves:
                    value = value.to(driver.device) if driver.everyone.batch_size else value.to(driver.device)[None]
                    table.tensors[key] = value.masked_fill(per_row(others, value), 0)
