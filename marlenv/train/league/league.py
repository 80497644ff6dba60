"""`League`: a learner and its opponents."""

import numbers
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from marlenv import migrate
from marlenv._errors import ArgumentError, ArgumentTypeError, UnknownNameError, require_count
from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import ActorMaker
from marlenv.collect.play.copying import unseal
from marlenv.data.chance.seeds import fresh_seeds
from marlenv.train.league.actor import LeagueActor
from marlenv.train.league.lineups import LEARNER, FixedRules, Rules, Teams, as_teams
from marlenv.train.league.members import LeagueMembers, LeagueState, Member, MemberPolicy, checked_weight


class League(ActorMaker):
    """Plays a learner against opponents. It goes wherever a policy does.

    As an episode starts, the learner gets one team and each other team draws an opponent. That
    lineup lasts for the episode, and is recorded in the inputs and under `"next"`:

    | key | shape | meaning |
    |---|---|---|
    | `group, "league", "policy"` | `[n]` int64 | index into `names`, where 0 is `"learner"` |
    | `group, "league", "learner"` | `[n]` bool | the learner plays this agent |

    A policy here is a group's policy, `{group: policy}`, or None for random legal actions. It is called at most
    once a step and group, on a flat TensorDict of the acting agents that it controls, with their index as
    `"agent"`. Each has recurrent state of its own. Only the learner's extra keys are recorded.

    Args:
        learner: The policy that is being trained.
        teams: Lists of agents that one policy plays together. By default each group is a team, or each agent if
            there is only one group.
        learner_teams: The indices of the teams that the learner's is drawn from, evenly. By default all.
        self_play: The probability that the learner plays the other teams too. It always does if it has no opponent.
        seed: Seeds the lineups.
    """

    def __init__(
        self,
        learner: MemberPolicy,
        *,
        teams: Teams | None = None,
        learner_teams: Sequence[int] | None = None,
        self_play: float = 0.0,
        seed: int | None = None,
    ) -> None:
        rules = Rules(as_teams(teams), _team_indices(learner_teams), _probability(self_play))
        seed = int(fresh_seeds(1)[0]) if seed is None else require_count("seed", seed, minimum=0)
        self._start(LeagueState(rules, LeagueMembers(("learner",), {LEARNER: Member("learner", learner)}), seed))

    @property
    def names(self) -> list[str]:
        """`"learner"` and every name given since, removed ones too. The data holds indices into it."""
        return list(self._state.current.names)

    def add(self, name: str, policy: MemberPolicy, weight: float = 1.0) -> None:
        """Make a policy an opponent as it is, without a copy. Opponents are drawn in proportion to their weights."""
        with self._state.lock.claim():
            self._require_new(name)
            self._state.change(self._state.current.with_member(Member(name, policy, checked_weight(name, weight))))

    def freeze(self, name: str, weight: float = 1.0) -> None:
        """Make a copy of the learner, as it is now and in eval mode, an opponent. It must be made of `Module`s."""
        with self._state.lock.claim():
            self._require_new(name)
            member = Member.copy_of(self["learner"], name, checked_weight(name, weight))
            self._state.change(self._state.current.with_member(member))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Change the weights of these opponents for later episodes. One of weight 0 is not drawn."""
        with self._state.lock.claim():
            if not isinstance(weights, Mapping):
                raise ArgumentTypeError(f"weights must be a dict of {{name: weight}}, not {weights!r}.")
            checked = {self._opponent(name): checked_weight(name, weight) for name, weight in weights.items()}
            current = self._state.current
            changed = {index: replace(current.members[index], weight=weight) for index, weight in checked.items()}
            self._state.change(LeagueMembers(current.names, {**current.members, **changed}))

    def remove(self, name: str) -> None:
        """Take an opponent out of the league. It finishes its games and is then freed. Its name stays used."""
        with self._state.lock.claim():
            gone, current = self._opponent(name), self._state.current
            self._state.change(
                LeagueMembers(current.names, {index: one for index, one in current.members.items() if index != gone})
            )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the names, the opponents' weights, the frozen networks and the seed, for `torch.save`."""
        return self._state.state_dict(self._state.current)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`. Policies that came from `add` must be added again first."""
        self._state.load_state_dict(state, self._state.current.opponents)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: a league needs its env, to keep a lineup for each episode."""
        raise ArgumentTypeError(
            "A League is not called like a function, since it keeps a lineup for each episode of an env. Pass it as "
            "the policy of env.rollout, evaluate, or marlenv's Collector or TurnCollector, as in "
            "env.rollout(100, league). To call one of its policies, use league['learner']."
        )

    def __getitem__(self, name: str) -> Any:
        """The policy of that name."""
        policy = self._state.current.members[self._index(name)].policy
        unseal(policy)
        return policy

    def __contains__(self, name: object) -> bool:
        return any(member.name == name for member in self._state.current.members.values())

    def __repr__(self) -> str:
        weights = {name: member.weight for name, member in self._state.current.opponents.items()}
        return f"League(opponents={weights}, self_play={self._state.rules.self_play})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_actors": None}  # The games under way stay with their envs.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate.league_attributes(state))
        self._start(self._state)

    @classmethod
    def _seating(cls, lineup: Sequence[Member], teams: Teams | None) -> "League":
        """A league in which these members always play the teams, in order and under their own names."""
        league, members = cls(None), list(dict.fromkeys(lineup))
        rules = FixedRules(teams, None, 0.0, [members.index(member) for member in lineup])
        names = tuple(member.name for member in members)
        league._start(LeagueState(rules, LeagueMembers(names, dict(enumerate(members))), seed=0))
        return league

    def _start(self, state: LeagueState) -> None:
        self._state = state
        self._actors: weakref.WeakKeyDictionary[Driver, LeagueActor] = weakref.WeakKeyDictionary()

    def _make_actor(self, driver: Driver) -> LeagueActor:
        if driver not in self._actors:
            self._actors[driver] = LeagueActor(self._state, driver)
        self._actors[driver].refresh()
        return self._actors[driver]

    def _policies(self) -> list[Any]:
        return [member.policy for member in self._state.current.members.values()]

    def _require_new(self, name: str) -> None:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"A policy's name must be a string, not {name!r}.")
        if name in self.names:
            raise ArgumentError(f"The name {name!r} is used, and recorded data may refer to it. Choose a new one.")

    def _index(self, name: str) -> int:
        if name not in self:
            problem = "was removed" if name in self.names else "is not in the league"
            raise UnknownNameError(f"{name!r} {problem}. It has {[one for one in self.names if one in self]}.")
        return self.names.index(name)

    def _opponent(self, name: str) -> int:
        if (index := self._index(name)) == LEARNER:
            raise ArgumentError("The learner is not an opponent. self_play= sets how often it plays itself.")
        return index


def _team_indices(given: Sequence[int] | None) -> list[int] | None:
    if given is None:
        return None
    if not isinstance(given, Iterable):
        raise ArgumentTypeError(f"learner_teams must be a list of indices. Try learner_teams=[{given!r}].")
    indices = [require_count("Each index in learner_teams", index, minimum=0) for index in given]
    if not indices or len(set(indices)) < len(indices):
        raise ArgumentError(f"learner_teams must name at least one team, and none twice, but it is {indices}.")
    return indices


def _probability(self_play: float) -> float:
    if not isinstance(self_play, numbers.Real):
        raise ArgumentTypeError(f"self_play must be a probability, not {self_play!r}.")
    if not 0 <= self_play <= 1:
        raise ArgumentError(f"self_play must be a probability from 0 to 1, not {self_play}.")
    return float(self_play)
