"""`League`: a learner and a pool of opponents."""

import numbers
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from marlenv._errors import ArgumentError, ArgumentTypeError, UnknownNameError, require_count
from marlenv.chance.seeds import fresh_seeds
from marlenv.league.actor import LeagueActor
from marlenv.league.lineups import Rules, Teams, as_teams
from marlenv.league.members import LEARNER, Member, MemberPolicy, checked_weight, frozen_copy
from marlenv.play.actor import ActorMaker
from marlenv.pool.base import Pool
from marlenv.saving.format import stamp, unstamp
from marlenv.tensors.driver import Driver


class League(ActorMaker):
    """Plays a learner against a pool of opponents. It goes wherever a policy does.

    As an episode starts, the learner gets one team and each other team draws an opponent from the pool. That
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
        self_play: The probability that the learner plays the other teams too. It always does if the pool is empty.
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
        self._rules = Rules(as_teams(teams), _team_indices(learner_teams), _probability(self_play))
        self._seed = int(fresh_seeds(1)[0]) if seed is None else require_count("seed", seed, minimum=0)
        self._runs = 0
        self._names = ["learner"]
        self._members = {LEARNER: Member("learner", learner)}
        self._actors: weakref.WeakKeyDictionary[Driver[Pool], LeagueActor] = weakref.WeakKeyDictionary()

    @property
    def names(self) -> list[str]:
        """`"learner"` and every name given since, removed ones too. The data holds indices into it."""
        return list(self._names)

    def add(self, name: str, policy: MemberPolicy, weight: float = 1.0) -> None:
        """Put a policy in the pool as it is, without a copy. Opponents are drawn in proportion to their weights."""
        self._require_new(name)
        self._enrol(Member(name, policy, checked_weight(name, weight)))

    def freeze(self, name: str, weight: float = 1.0) -> None:
        """Put a copy of the learner, as it is now, in the pool. The learner must be made of `torch.nn.Module`s."""
        self._require_new(name)
        self._enrol(Member(name, frozen_copy(self["learner"]), checked_weight(name, weight), frozen=True))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Change the weights of these opponents for later episodes. One of weight 0 is not drawn."""
        if not isinstance(weights, Mapping):
            raise ArgumentTypeError(f"weights must be a dict of {{name: weight}}, not {weights!r}.")
        checked = {self._opponent(name): checked_weight(name, weight) for name, weight in weights.items()}
        for index, weight in checked.items():
            self._members[index].weight = weight
        self._changed()

    def remove(self, name: str) -> None:
        """Take an opponent out of the pool. It finishes its games and is then freed. Its name stays used."""
        del self._members[self._opponent(name)]
        self._changed()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the names, the pool's weights, the frozen networks and the seed, for `torch.save`."""
        pool = {member.name: member.state_dict() for index, member in self._members.items() if index != LEARNER}
        return stamp("League", {"names": self.names, "pool": pool, "seed": str(self._seed), "runs": self._runs})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`. Policies that came from `add` must be added again first."""
        self._load(state, {member.name: member for member in self._members.values()})

    def __getitem__(self, name: str) -> Any:
        """The policy of that name."""
        return self._members[self._index(name)].policy

    def __contains__(self, name: object) -> bool:
        return any(member.name == name for member in self._members.values())

    def __repr__(self) -> str:
        pool = {member.name: member.weight for index, member in self._members.items() if index != LEARNER}
        return f"League(pool={pool}, self_play={self._rules.self_play})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_actors": None}  # The games under way stay with their envs.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _actors=weakref.WeakKeyDictionary())

    @classmethod
    def _between(cls, first: Member, second: Member, teams: Teams | None) -> "League":
        """A league in which `first` always plays the first team and `second` the others, under their own names."""
        league = cls(None, teams=teams, learner_teams=[0])
        league._names, league._members = [first.name], {LEARNER: Member(first.name, first.policy)}
        league._enrol(Member(second.name, second.policy, 1.0))
        return league

    def _make_actor(self, driver: Driver[Pool]) -> LeagueActor:
        if driver not in self._actors:
            self._actors[driver] = LeagueActor(self, driver)
        self._actors[driver].refresh()
        return self._actors[driver]

    def _next_run(self) -> tuple[int, int]:
        """The seed, and a number that no earlier rollout or `Collector` had."""
        self._runs += 1
        return self._seed, self._runs

    def _load(self, state: Mapping[str, Any], added: Mapping[str, Member]) -> None:
        fields = unstamp(state, "League", ["names", "pool", "seed", "runs"])
        names = list(fields["names"])
        pool = {
            names.index(name): Member.restored(name, saved, self["learner"], added)
            for name, saved in fields["pool"].items()
        }
        self._names, self._members = names, {LEARNER: self._members[LEARNER]} | pool
        self._seed, self._runs = int(fields["seed"]), fields["runs"]
        self._changed()

    def _enrol(self, member: Member) -> None:
        self._members[len(self._names)] = member
        self._names.append(member.name)
        self._changed()

    def _changed(self) -> None:
        for _, actor in list(self._actors.items()):  # The keys keep the envs alive meanwhile.
            actor.follow_pool()

    def _require_new(self, name: str) -> None:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"A policy's name must be a string, not {name!r}.")
        if name in self._names:
            raise ArgumentError(f"The name {name!r} is used, and recorded data may refer to it. Choose a new one.")

    def _index(self, name: str) -> int:
        if name not in self:
            problem = "was removed" if name in self._names else "is not in the league"
            raise UnknownNameError(f"{name!r} {problem}. It has {[one.name for one in self._members.values()]}.")
        return self._names.index(name)

    def _opponent(self, name: str) -> int:
        if (index := self._index(name)) == LEARNER:
            raise ArgumentError("The learner is not in the pool. self_play= sets how often it plays itself.")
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
