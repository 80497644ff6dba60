"""The twin of simple_world_comm: a chase with food, forests to hide in, and a leader who sees all and speaks."""

import math
from dataclasses import dataclass

import numpy as np

from marlenv._errors import require_count
from marlenv.data.leaves import Array
from marlenv.fast.particles.chase import HUNTER, LANDMARK_REACH, OBSTACLE, prey, straying
from marlenv.fast.particles.physics import Body, length
from marlenv.fast.particles.views import View, table_of
from marlenv.fast.particles.world import SightedParticles, numbered, require_room_for
from marlenv.jit import kernel

_PREY, _FOOD, _FOREST = prey(0.045), Body(0.03), Body(0.3)
_TOUCHING, _EATING, _FOREST_RADIUS = _PREY.radius + HUNTER.radius, _PREY.radius + _FOOD.radius, _FOREST.radius
_LEADER, _WORDS = 0, 4
_TAG, _MEAL = 5.0, 2.0
_FEWEST = {"num_good": 1, "num_adversaries": 0, "num_obstacles": 0, "num_food": 1, "num_forests": 0}


@dataclass(eq=False, repr=False, kw_only=True)
class SimpleWorldComm(SightedParticles):
    """Hunters are paid to near and touch prey. Prey are paid to near and touch food, and fined as in simple_tag."""

    num_good: int = 2
    num_adversaries: int = 4
    num_obstacles: int = 1
    num_food: int = 2
    num_forests: int = 2

    def __post_init__(self) -> None:
        counts = {name: require_count(name, getattr(self, name), least) for name, least in _FEWEST.items()}
        self._hunters = hunters = counts["num_adversaries"]
        require_room_for(hunters + counts["num_good"], sum(counts.values()), **counts)
        agents = numbered("adversary", hunters - 1, HUNTER)
        agents |= numbered("agent", counts["num_good"], _PREY)
        # mpe2 makes the first agent the leader, even if it is a prey.
        agents = {"leadadversary_0": HUNTER if hunters else agents.pop("agent_0")} | agents
        obstacles = [OBSTACLE] * counts["num_obstacles"]
        food = [_FOOD] * counts["num_food"]
        forests = [_FOREST] * counts["num_forests"]

        self._agents = range(len(agents))
        self._landmarks = range(len(agents), len(agents) + len(obstacles + food + forests))
        self._food = self._landmarks[len(obstacles) : len(obstacles + food)]
        self._forests = self._landmarks[len(obstacles + food) :]
        views = [self._view(agent) for agent in self._agents]
        self._forest_columns = np.array([view.blanks[0].start for view in views])
        parts = table_of(views, "offset", "velocity")
        observer, body = parts["observer"], parts["body"]
        self._hideable_parts = parts[(observer != _LEADER) & (body != observer) & (body < len(agents))]
        self._declare(agents, obstacles + food + forests, views, speakers=[_LEADER], words=_WORDS)

    def _view(self, agent: int) -> View:
        view = View(agent).velocity().position().offsets(self._landmarks).offsets(self._agents)
        hunted = self._agents[self._hunters :]
        if agent in hunted and agent != _LEADER:
            return view.blank(len(self._forests)).velocities(hunted)
        return view.velocities(hunted).blank(len(self._forests)).message(_LEADER, _WORDS)

    def _set_up(self, ids: Array) -> None:
        self._scatter(ids, self._agents)
        for bodies in (self._landmarks, self._food, self._forests):  # mpe2 places food and forests twice.
            self._scatter(ids, bodies, LANDMARK_REACH)

    def _pay(self, ids: Array) -> None:
        _pay(ids, self._points, self.reward, self._hunters, self._food.start, self._food.stop)

    def _observe(self, ids: Array) -> None:
        super()._observe(ids)
        forests = self._forests.start, len(self._forests), self._forest_columns
        _show_forests(ids, self.observation, self._points, self._bodies, *forests, self._hideable_parts)


@kernel
def _pay(ids: Array, position: Array, reward: Array, hunters: int, first_food: int, food_stop: int) -> None:
    agents = reward.shape[1]
    for env in ids:
        all_tags = 0
        for hunted in range(hunters, agents):
            here, tags = position[env, hunted], 0
            for hunter in range(hunters):
                tags += length(here - position[env, hunter]) < _TOUCHING
            earned, nearest = -_TAG * tags - 2 * straying(here.real) - 2 * straying(here.imag), math.inf
            for food in range(first_food, food_stop):
                distance = length(here - position[env, food])
                earned += _MEAL * (distance < _EATING)
                nearest = min(nearest, distance)
            reward[env, hunted] = earned - 0.05 * nearest
            all_tags += tags
        for hunter in range(hunters):
            nearest = math.inf
            for hunted in range(hunters, agents):
                nearest = min(nearest, length(position[env, hunted] - position[env, hunter]))
            reward[env, hunter] = -0.1 * nearest
            for _ in range(all_tags):  # Each sum is rounded, so one product would differ.
                reward[env, hunter] += _TAG


@kernel
def _show_forests(
    ids: Array,
    observation: Array,
    position: Array,
    bodies: Array,
    first_forest: int,
    forests: int,
    forest_columns: Array,
    hideable_parts: Array,
) -> None:
    """Tell each agent which forests it is in, and hide another from it unless they share one or neither is in any."""
    inside = np.empty((len(forest_columns), forests), np.bool_)
    for env in ids:
        for agent in range(len(forest_columns)):
            for forest in range(forests):
                distance = length(position[env, agent] - position[env, first_forest + forest])
                inside[agent, forest] = distance < bodies[agent].radius + _FOREST_RADIUS
                observation[env, agent, forest_columns[agent] + forest] = 1 if inside[agent, forest] else -1
        for part in hideable_parts:
            both, either = False, False
            for forest in range(forests):
                both |= inside[part.observer, forest] & inside[part.body, forest]
                either |= inside[part.observer, forest] | inside[part.body, forest]
            if either and not both:
                observation[env, part.observer, part.column] = observation[env, part.observer, part.column + 1] = 0


parallel_env = SimpleWorldComm
