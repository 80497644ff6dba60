"""The twin of simple_tag: slow hunters chase fast prey round obstacles."""

from dataclasses import dataclass

from marlenv._errors import require_count
from marlenv.data.leaves import Array
from marlenv.fast.particles.chase import HUNTER, LANDMARK_REACH, OBSTACLE, prey, straying
from marlenv.fast.particles.physics import length
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import SightedParticles, numbered, require_room_for
from marlenv.jit import kernel

_PREY = prey(0.05)
_TOUCHING = _PREY.radius + HUNTER.radius
_TAG = 10.0


@dataclass(eq=False, repr=False, kw_only=True)
class SimpleTag(SightedParticles):
    """Each touch pays all hunters and costs the prey that was touched. Prey are also fined for leaving the field."""

    num_good: int = 1
    num_adversaries: int = 3
    num_obstacles: int = 2
    curriculum: bool = False
    terminate_on_success: bool = False

    def __post_init__(self) -> None:
        self._hunters = require_count("num_adversaries", self.num_adversaries, 0)
        hunted = require_count("num_good", self.num_good, 0 if self._hunters else 1)
        obstacles = require_count("num_obstacles", self.num_obstacles, 0)
        counts = {"num_good": hunted, "num_adversaries": self._hunters, "num_obstacles": obstacles}
        require_room_for(self._hunters + hunted, sum(counts.values()), **counts)
        self._agents = agents = range(self._hunters + hunted)
        self._obstacles = range(len(agents), len(agents) + obstacles)
        self._declare(
            numbered("adversary", self._hunters, HUNTER) | numbered("agent", hunted, _PREY),
            [OBSTACLE] * len(self._obstacles),
            [
                View(agent)
                .velocity()
                .position()
                .offsets(self._obstacles)
                .offsets(agents)
                .velocities(agents[self._hunters :])
                for agent in agents
            ],
        )

    def _set_up(self, ids: Array) -> None:
        self._scatter(ids, self._agents)
        self._scatter(ids, self._obstacles, LANDMARK_REACH)

    def _pay(self, ids: Array) -> None:
        _pay(ids, self._points, self.reward, self.terminated, self._hunters, bool(self.terminate_on_success))


@kernel
def _pay(ids: Array, position: Array, reward: Array, terminated: Array, hunters: int, can_win: bool) -> None:
    agents = reward.shape[1]
    for env in ids:
        all_tags, all_caught = 0, True
        for hunted in range(hunters, agents):
            here, tags = position[env, hunted], 0
            for hunter in range(hunters):
                tags += length(here - position[env, hunter]) < _TOUCHING
            reward[env, hunted] = -_TAG * tags - straying(here.real) - straying(here.imag)
            all_tags += tags
            all_caught &= tags > 0
        for hunter in range(hunters):
            reward[env, hunter] = _TAG * all_tags
        if can_win and all_caught:
            for agent in range(agents):
                terminated[env, agent] = True


parallel_env = SimpleTag
