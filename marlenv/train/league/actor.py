"""A league's games in one env."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch

from marlenv._errors import ArgumentError, EnvStateError
from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import Actor, Builder
from marlenv.collect.play.agents import AgentPolicy, Call, send
from marlenv.collect.play.logits import Chooser
from marlenv.collect.play.memory import Memory, Position, in_mid_episode
from marlenv.data.leaves import Array, Arrays
from marlenv.data.selection import Selection
from marlenv.data.table import TensorTable
from marlenv.data.tensors import Tensors, per_row, to_array
from marlenv.data.transfer import index_on
from marlenv.train.league import trials
from marlenv.train.league.lineups import LEARNER, Lineups, Rules
from marlenv.train.league.members import LeagueMembers, LeagueState, Member, playing_parts
from marlenv.train.league.routing import POLICY, GroupRouter, Shares, lineup_keys, load_actions


class LeagueActor(Actor):
    """Holds an env's lineups and the members that play in them.

    An env is played by one rollout or `Collector` at a time, so they take this actor over from one another. That is
    how a rollout that goes on in mid-episode finds the opponents' state, which is not recorded.
    """

    def __init__(self, state: LeagueState, driver: Driver) -> None:
        self._state, self._lock = state, driver.pool.lock
        self._driver = cast(Driver, weakref.proxy(driver))  # The league must not keep an env alive.
        self._chooser = Chooser(self._driver)
        self._start_afresh()
        state.on_change(self._update_members_if_idle)

    def _start_afresh(self) -> None:
        """Hold no games. All that it held is replaced and not changed, so that `set_aside` can put it back."""
        driver = self._driver
        self._seen = LeagueMembers((), {})  # The members of the league when it last looked.
        self.memory = Memory(driver)
        self._lineups = Lineups(self._state.rules, driver.layout.groups, driver.num_envs, self.memory)
        # The envs whose episodes have steps that the league did not see.
        self._missed = self.memory.arrays[("missed",)] = np.zeros(driver.num_envs, bool)
        self._routers = {group: GroupRouter(driver, group, self.memory) for group in driver.group_sizes}
        self._members: dict[int, Member] = {}  # With those that have left the league, but have games to finish.
        self._policies: dict[int, AgentPolicy] = {}
        self._seed: int | None = None
        self._paused_at: Position | None = None  # Where the opponents' state is from.
        self._untried: set[int] = set()  # The frozen members that may have had no trial.
        self._update_members()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        held = dict(vars(self))
        try:
            self._start_afresh()
            yield
        finally:
            vars(self).update(held)
        self._update_members_if_idle()

    def seed(self, seed: int) -> None:
        self._seed = seed

    def begin(self, given: Tensors | None) -> None:
        driver, lineups = self._driver, self._lineups
        ids = driver.everyone.ids
        policies = self._lineups_in(given or {})
        goes_on = in_mid_episode(driver.pool) & bool(policies)
        for group, own in policies.items():
            if strangers := set(np.unique(own[goes_on]).tolist()) - self._members.keys():
                raise ArgumentError(
                    f"The lineups in tensordict= have the policies {sorted(strangers)} for group {group!r}, which "
                    "this league does not hold. Go on from this env's latest input, or start with a reset."
                )
        known = goes_on & ~lineups.waiting & (self._paused_at is not None and self._paused_at.matches(driver.pool))
        for group, own in policies.items():
            known &= (own == lineups.policies[group]).all(1)
        missed = goes_on & ~known
        self._require_no_memory(missed, policies)
        for group, own in policies.items():
            lineups.policies[group][...] = own
        lineups.waiting[...] = ~goes_on
        self._missed[...] = missed
        self.memory.restart(ids[~known])
        lineups.seed(*(self._state.next_run() if self._seed is None else (self._seed, 0)))
        self._seed = None
        self._drop_retired()
        self._draw(ids[driver.pool.ready])
        self._take_learner_state(given)

    def refresh(self) -> None:
        if not self._is_in_workers():
            self._update_members()
        for policy in self._policies.values():
            policy.bind()
        self.memory.detach()
        # All are copies of one learner, so what has changed outside one has changed outside all.
        if tried := [member for member in self._members.values() if trials.has_answer(member)]:
            trials.repeat(tried[0], self._driver.device)

    def act(self, selection: Selection) -> Tensors:
        shares = self.make_calls(selection)
        rows_on = functools.cache(functools.partial(index_on, selection.index))
        before = self._learner_state(rows_on)
        self.play(selection, shares)
        extras = {}
        for router, (own, _) in shares.items():
            group, learners = router.group, own[0] if own and own[0].number == LEARNER else None
            shape = (*selection.batch_size, self._driver.group_sizes[group])
            for key, value in router.extras(learners, len(selection.ids)).items():
                extras[(group, *key)] = value.reshape(*shape, *value.shape[1:])
            for key, after in self._learner_state(rows_on, group).items():
                extras[("next", *key)] = after
                if key not in extras:
                    extras[key] = before[key] if key in before else torch.zeros_like(after)
        lineups = self.lineups(selection)
        return extras | lineups | {("next", *key): value for key, value in lineups.items()}

    def make_calls(self, selection: Selection) -> Shares:
        """The first half of `act`: the calls that these envs need, with their inputs sent."""
        self._update_members()
        self.memory.zero_restarted()
        ids, lineups = selection.ids, self._lineups.policies
        # Drawn only now, so that a change to the league between batches counts alike with and without `asynchronous`.
        self._draw(ids)
        shares = {
            router: router.make_calls(ids, lineups[group].take(ids, 0), self._policies)
            for group, router in self._routers.items()
        }
        send(calls := [call for own, _ in shares.values() for call in own])
        self._paused_at = None
        if self._untried:
            self._run_trials(calls)
        return shares

    def play(self, selection: Selection, shares: Shares) -> list[Call]:
        """The second half: make the calls and load the actions. Returns the calls for which marlenv drew those."""
        calls, learning = [call for own, _ in shares.values() for call in own], torch.is_grad_enabled()
        for call in calls:
            with torch.set_grad_enabled(learning and call.number == LEARNER):
                call.play()
        if self.memory.states and self._missed.any():  # An opponent may have shown only now that it has state.
            self._require_no_memory(self._missed, self._lineups.policies)
        load_actions(self._driver, selection, shares, drawn := self._chooser.for_calls(calls))
        return drawn

    def lineups(self, selection: Selection) -> Tensors:
        """A copy of these envs' lineups, by keys from the root."""
        return {
            (group, *key): torch.from_numpy(array)
            for group, policies in self._lineups.policies.items()
            for key, array in lineup_keys(policies[selection.index].copy()).items()
        }

    def learner_call(self, group: str, slots: Array, frames: Arrays) -> Call | None:
        """A call of the learner on `frames`, for those that it plays of these slots of all envs, if there are any."""
        learner, policies = self._policies[LEARNER], self._lineups.policies[group].take(slots)
        if (policy := learner.part_for(group)) is None or not (own := policies == LEARNER).any():
            return None
        arrays = self._routers[group].inputs(None, slots[own], frames) | lineup_keys(policies[own])
        return Call(policy, learner.name, self.memory, LEARNER, group, arrays)

    def learner_groups(self) -> list[str]:
        """The groups that the learner has a policy for, and may be drawn to play."""
        groups = self._lineups.learner_groups(self._seen.weights)
        return [group for group in groups if self._policies[LEARNER].part_for(group) is not None]

    def restart(self, ids: Array) -> None:
        self._end_lineups(ids)
        self._drop_retired()

    def pause(self) -> None:
        self._update_members()
        self._drop_retired()
        self._note_position()

    def state_dict(self) -> dict[str, Any]:
        self._update_members()
        lineups, memory = self._lineups, self.memory
        memory.zero_restarted()
        return {
            "league": self._state.state_dict(self._seen),
            "lineups": {group: torch.from_numpy(policies.copy()) for group, policies in lineups.policies.items()},
            "waiting": torch.from_numpy(lineups.waiting.copy()),
            "generators": torch.from_numpy(lineups.generators.view(np.int64).copy()),
            "retired": {index: self._members[index].state_dict() for index in self._retired()},
            "states": {
                index: {group: table.state_dict() for group, table in memory.states.get(index, {}).items()}
                for index in self._members
            },
            "blanks": {
                group: {key: blank.cpu() for key, blank in blanks.items()} for group, blanks in memory.blanks.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "league" not in state:
            raise ArgumentError("The state is that of a Collector without a League. Give this one the same policy.")
        self._update_members()
        lineups, learner = self._lineups, self._members[LEARNER].policy
        held = {member.name: member for member in self._members.values()}
        retired = {
            index: Member.restored(state["league"]["names"][index], saved, learner, held)
            for index, saved in state["retired"].items()
        }
        self._state.load_state_dict(state["league"], held)
        current = self._state.current
        members = {**current.members, **retired}
        policies = {index: self._agent_policy(member) for index, member in members.items()}
        states: dict[int, dict[str | None, TensorTable]] = {}
        for index in members:
            for group, saved in state["states"][index].items():
                if (table := TensorTable.from_state_dict(saved)).tensors:
                    states.setdefault(index, {})[group] = table
        self.memory.zero_restarted()
        # All at once, so that Ctrl-C cannot leave a member without its policy.
        self._seen, self._members, self._policies, self.memory.states = current, members, policies, states
        self._untried = {index for index, member in members.items() if member.frozen}
        self._missed[...] = False
        self._note_position()
        for group, lineup in lineups.policies.items():
            lineup[...] = to_array(state["lineups"][group])
            self.memory.blanks[group] = dict(state["blanks"][group])
        self._driver.state_keys.update(self.memory.state(LEARNER))
        lineups.waiting[...] = to_array(state["waiting"])
        lineups.generators[...] = to_array(state["generators"]).view(np.uint64)

    def for_workers(self) -> tuple[list[Any], Builder]:
        if self._untried and len(ids := np.flatnonzero(self._driver.pool.ready & ~self._lineups.waiting)):
            for group, router in self._routers.items():
                calls, _ = router.make_calls(ids, self._lineups.policies[group][ids], self._policies)
                send(calls := [call for call in calls if call.number in self._untried])
                self._run_trials(calls)
        build = functools.partial(
            _league_actor, self._state.rules, self._seen.names, self._seen.weights, [*self._members]
        )
        return [member.policy for member in self._members.values()], build

    def _is_in_workers(self) -> bool:
        """Whether workers are playing a batch. Then they have the true lineups, and changes wait for `pause`."""
        return self._driver.is_open and self._driver.pool.pending is not None

    def _note_position(self) -> None:
        self._paused_at = Position(self._driver.pool) if self._recurrent_opponents() else None

    def _update_members_if_idle(self) -> None:
        """Free a removed member at once. If another thread is playing, that does so on its next step."""
        with self._lock.attempt() as is_idle:
            if is_idle and not self._is_in_workers():
                self._update_members()

    def _update_members(self) -> None:
        """Take up any change to the league's members."""
        if (current := self._state.current) is self._seen:
            return
        for index, member in list(self._members.items()):
            if current.names[index : index + 1] != (member.name,):  # A loaded state has no such name there.
                self._end_lineups(np.flatnonzero(self._lineups.envs_of(index)))
                self._drop_member(index)
        for index, member in current.members.items():
            self._set_member(index, member)
        self._seen = current
        self._drop_retired()

    def _set_member(self, index: int, member: Member) -> None:
        if index not in self._members or self._members[index].policy is not member.policy:
            self._policies[index] = self._agent_policy(member)
            self._untried = self._untried | {index} if member.frozen else self._untried - {index}
        self._members[index] = member

    def _drop_member(self, index: int) -> None:
        self.memory.states.pop(index, None)
        self._untried.discard(index)
        del self._members[index], self._policies[index]

    def _agent_policy(self, member: Member) -> AgentPolicy:
        return AgentPolicy(playing_parts(member.policy), repr(member.name), self._driver)

    def _run_trials(self, calls: list[Call]) -> None:
        """Give the frozen members among these calls their trial, if they have had none."""
        for call in [call for call in calls if call.number in self._untried]:
            member = self._members[call.number]
            trials.first(member, call, self._members[LEARNER].policy, self._driver.device)
            if trials.is_tried(member):
                self._untried.discard(call.number)

    def _draw(self, ids: Array) -> None:
        if len(waiting := ids[self._lineups.waiting[ids]]):
            self._lineups.draw(waiting, self._seen.weights)

    def _end_lineups(self, ids: Array) -> None:
        self._lineups.waiting[ids] = True
        self._missed[ids] = False
        self.memory.restart(ids)

    def _retired(self) -> list[int]:
        return sorted(self._members.keys() - self._seen.members.keys())

    def _recurrent_opponents(self) -> list[int]:
        """The opponents that have recurrent state."""
        return [index for index in self.memory.states if index != LEARNER]

    def _drop_retired(self) -> None:
        """Let go of the retired members whose last game has ended."""
        for index in self._retired():
            under_way = self._driver.is_open and self._under_way()
            if not (self._lineups.envs_of(index) & under_way).any():
                self._drop_member(index)

    def _under_way(self) -> Array:
        under_way: Array = self._driver.pool.ready.copy()
        under_way[self._driver.pool.in_flight] = True
        return under_way

    def _require_no_memory(self, missed: Array, policies: dict[str, Array]) -> None:
        """Refuse to go on in the `missed` envs if these lineups have an opponent with recurrent state there."""
        for group, own in policies.items():
            if len(lost := np.intersect1d(own[missed], self._recurrent_opponents())):
                raise EnvStateError(
                    f"The opponent {self._members[lost[0]].name!r} has recurrent state, which is not in the data, and "
                    "the league did not leave these games where tensordict= goes on. Leave tensordict= out to start "
                    "new episodes, or go back with a Collector's state_dict, which holds that state. To play on with "
                    f"new lineups and opponents that remember nothing, pass tensordict.exclude(({group!r}, 'league'))."
                )

    def _lineups_in(self, given: Tensors) -> dict[str, Array]:
        """The lineups that an input holds. Nothing, unless it has those of all groups."""
        shapes = {group: policies.shape for group, policies in self._lineups.policies.items()}
        if not all((group, *POLICY) in given for group in shapes):
            return {}
        return {group: to_array(given[(group, *POLICY)]).reshape(shape) for group, shape in shapes.items()}

    def _learner_state(self, rows_on: Callable[[torch.device], Any], only: str | None = None) -> Tensors:
        """A copy of the learner's recurrent state, in all groups or in one, by keys from the root."""
        learner, tables = self._policies[LEARNER], self.memory.states.get(LEARNER, {})
        state: Tensors = {}
        for group in tables if only is None else tables.keys() & {only}:
            device = policy.device if (policy := learner.part_for(group)) else self._driver.device
            held = self._routers[str(group)].state(rows_on(device), device)
            state |= {(str(group), *key): value for key, value in held.items()}
        return state

    def _take_learner_state(self, given: Tensors | None) -> None:
        """The learner's state is recorded, so an input has the last word on it."""
        driver, memory = self._driver, self.memory
        state = {} if given is None else memory.state(LEARNER)
        for group, own in driver.layout.by_group(given or {}).items():
            others = torch.from_numpy(self._lineups.policies[group] != LEARNER)
            if given is None:
                memory.blanks[group] = {}
            for key, value in own.items():
                if key[0] not in ("league", "next") and (group, *key) not in driver.layout.leaves:
                    value = value if driver.everyone.batch_size else value[None]
                    state[(group, *key)] = value.masked_fill(per_row(others, value), 0)
        memory.set_state(LEARNER, state)


def _league_actor(
    rules: Rules, names: tuple[str, ...], weights: Array, indices: list[int], driver: Driver, policies: list[Any]
) -> Actor:
    """A worker's actor. Members that have left the league stay in it, with a weight of 0."""
    members = {at: Member(names[at], policy, weights[at]) for at, policy in zip(indices, policies, strict=True)}
    return LeagueActor(LeagueState(rules, LeagueMembers(names, members), seed=0), driver)
