"""Pistonball, with PettingZoo's own physics and drawing, and without the time that it spends moving pixels about.

It is an ordinary PettingZoo env, so wrappers go round it. Each observation is a C-contiguous array of its own.
"""

import numbers
from typing import Any

import pygame
from pettingzoo.butterfly.pistonball import pistonball
from pettingzoo.utils import wrappers
from pettingzoo.utils.conversions import aec_to_parallel_wrapper

from marlenv._errors import ArgumentError
from marlenv._limits import require_room
from marlenv.data.leaves import Array

__all__ = ["env", "parallel_env"]

_RGB_MASKS = (0x0000FF, 0x00FF00, 0xFF0000, 0)
_CLEAR = (255, 0, 255)  # No sprite has this colour.
_BYTES_A_PISTON = 700_000  # For its part of the screen, and the bounds of the spaces.


def env(**kwargs: Any) -> Any:
    """Pistonball in the AEC API. It takes the arguments of `pistonball_v6`, and always draws its observations."""
    game = _Game(**kwargs)
    bounded = wrappers.ClipOutOfBoundsWrapper if game.continuous else wrappers.AssertOutOfBoundsWrapper
    return wrappers.OrderEnforcingWrapper(bounded(game))


def parallel_env(**kwargs: Any) -> Any:
    """Pistonball in the Parallel API. It takes the arguments of `pistonball_v6`, and always draws its observations."""
    return _AllAtOnce(env(**kwargs))


def _rgb_copy(surface: pygame.Surface) -> pygame.Surface:
    """`surface` with three bytes a pixel, in an observation's order. Each pixel must be opaque or fully clear."""
    copy = pygame.Surface(surface.get_size(), 0, 24, _RGB_MASKS)
    copy.fill(_CLEAR)
    copy.blit(surface, (0, 0))
    copy.set_colorkey(_CLEAR, pygame.RLEACCEL)
    return copy


class _Game(pistonball.raw_env):  # type: ignore[misc]
    """PettingZoo's game, on a screen whose bytes are already an RGB image, so that observing is a plain copy."""

    metadata = pistonball.raw_env.metadata | {"render_modes": ["rgb_array"], "has_manual_policy": False}

    screen: pygame.Surface
    piston_sprite: pygame.Surface
    piston_body_sprite: pygame.Surface
    render_rect: pygame.Rect

    def __init__(self, *, render_mode: str | None = None, **kwargs: Any) -> None:
        if render_mode not in (None, "rgb_array"):
            instead = " For a window, use the plain task 'pistonball_v6'." if render_mode == "human" else ""
            raise ArgumentError(f"This pistonball has the render_mode 'rgb_array' only, not {render_mode!r}.{instead}")
        if isinstance(pistons := kwargs.get("n_pistons"), numbers.Integral):
            require_room(int(pistons) * _BYTES_A_PISTON, f"n_pistons={pistons:,}", "Use fewer pistons.")
        super().__init__(render_mode="rgb_array", **kwargs)
        self.screen = _rgb_copy(self.screen)
        self.screen.set_colorkey(None)
        self.piston_sprite = _rgb_copy(self.piston_sprite)
        self.piston_body_sprite = _rgb_copy(self.piston_body_sprite)

    def _pixels(self) -> Array:
        """A view of the screen, `[height, width, 3]`."""
        return pygame.surfarray.pixels3d(self.screen).swapaxes(0, 1)

    def observe(self, agent: str) -> Array:
        height, width, _ = self.observation_spaces[agent].shape
        top, left = self.wall_width, self.piston_width * self.agent_name_mapping[agent]
        return self._pixels()[top : top + height, left : left + width].copy()

    def state(self) -> Array:
        return self._pixels().copy()

    def render(self) -> Array:
        self.draw_background()
        self.draw()
        return self.state()

    def draw_background(self) -> None:
        super().draw_background()
        self._wipe_from(0)

    def draw(self) -> None:
        super().draw()
        highest_piston = self.screen_height - self.wall_width - self.piston_height - self._piston_travel
        self._wipe_from(min(int(self.ball.position.y) - self.ball_radius - self.piston_radius, highest_piston))

    @property
    def _piston_travel(self) -> int:
        return int(self.n_piston_positions * self.pixels_per_position)

    def _wipe_from(self, y: int) -> None:
        """Have the next `draw` paint the arena white only from `y` down, because all above is white already."""
        wall, top = self.wall_width, max(y, self.wall_width)
        floor = self.screen_height - wall - self.piston_body_height
        self.render_rect = pygame.Rect(wall, top, self.screen_width - 2 * wall, floor - top)


class _AllAtOnce(aec_to_parallel_wrapper):  # type: ignore[misc]
    """The Parallel form, which observes each agent once a step where PettingZoo's converter does so twice."""

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        turns, game = self.aec_env, self.aec_env.unwrapped
        for agent in turns.agents:
            turns.step(actions[agent])
        observations = {agent: game.observe(agent) for agent in game.agents}
        # Rewards are zero until the last piston has moved, so the last ones are those of the whole step.
        outcome = [dict(each) for each in (game.rewards, game.terminations, game.truncations, game.infos)]
        while game.agents and (game.terminate or game.truncate):
            turns.step(None)
        self.agents = game.agents
        return observations, *outcome
