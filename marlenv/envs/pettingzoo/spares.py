"""The spare: an env that is made first, tried and closed, so that the user's envs need not be touched."""

import contextlib
import faulthandler
import math
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from marlenv._errors import ArgumentError
from marlenv.data.chance.seeds import GlobalGenerators, seed_global_generators
from marlenv.data.layout import Layout
from marlenv.data.options import Options
from marlenv.data.survey import Survey
from marlenv.envs.pettingzoo.player import RandomPlayer
from marlenv.envs.pettingzoo.survey import survey_env
from marlenv.envs.pettingzoo.wrappers import assign, is_parallel, unwrapped

_SEED = 0  # It is fixed, so that an env's keys do not depend on the user's seed.
_PROBE_STEPS = 200
_LONGEST_TIMEOUT = 1e6  # Seconds. A longer one counts as none.
_COMPILING = 600  # Seconds that a step gets on top of its timeout if numba may be at work.


@dataclass(frozen=True)
class Spare:
    """What a spare showed.

    Attributes:
        declared: What it said of itself before its first reset, and still said afterwards.
    """

    survey: Survey
    declared: dict[str, Any]

    @classmethod
    def study(cls, env: Any, options: Options, timeout: float) -> "Spare":
        """Try a new env, and close it. A step that takes more than `timeout` seconds ends the process."""
        with closing_spare(env):
            if getattr(unwrapped(env), "render_mode", None) == "human":  # Nobody wants to watch it.
                with contextlib.suppress(AttributeError):
                    assign(env, "render_mode", None)
            before = _declarations(env)
            with _seeded():
                survey = survey_env(env, options, _SEED)
                after = _declarations(env)
                _probe(env, survey, options, timeout)
        return cls(survey, {name: value for name, value in before.items() if _same(value, after.get(name))})

    def require_alike(self, env: Any, env_id: int) -> None:
        """Refuse an env that declares anything else. What only a reset reveals is checked by its sim, in play."""
        own = _declarations(env)
        for name, value in self.declared.items():
            if not _same(value, own.get(name)):
                raise ArgumentError(
                    f"Env {env_id} differs from the spare env that was made first, in `{name}`: {own.get(name)} "
                    f"against {value}. All envs of a task need the same API, agents and spaces. If a single env "
                    "cannot be made twice alike, pass probe_steps=0, which makes no spare."
                )


def survey_by_trial(env: Any, options: Options) -> Survey:
    """Survey an env that may be played like a spare, and leave it open."""
    with _seeded():
        survey = survey_env(env, options, _SEED)
        _probe(env, survey, options)
    return survey


@contextlib.contextmanager
def closing_spare(env: Any) -> Iterator[Any]:
    """Silence an env's warnings, and close it afterwards. The envs that are kept will tell of its faults."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield env
        finally:
            with _keeping_pygame(), contextlib.suppress(Exception):
                env.close()


def _probe(env: Any, survey: Survey, options: Options, timeout: float = math.inf) -> None:
    """Play at random, and add the info keys that this shows to `survey`."""
    if options.probe_steps == 0 or options.info_spaces is False:
        return
    player = RandomPlayer(env, Layout(survey, options))
    player.sim.watch_infos(survey.learn)
    # An env may refuse random actions and take the user's. A real fault is raised when the user's env meets it.
    with contextlib.suppress(Exception):
        player.reset(_SEED)
        for steps_left in reversed(range(options.probe_steps or _PROBE_STEPS)):
            with _exiting_after(timeout):
                has_ended = player.step()
            if has_ended:
                if options.probe_steps is None or not steps_left:
                    break
                player.reset(None)
    vars(player.sim).clear()  # Its cycles would keep alive an env that frees what it holds only as it is deleted.


def _declarations(env: Any) -> dict[str, Any]:
    """The API, agents and spaces of an env, as far as it can tell them now."""
    declared: dict[str, Any] = {"parallel": is_parallel(env)}
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        declared["agents"] = set(env.possible_agents)
        for name in ("observation_space", "action_space"):
            with contextlib.suppress(Exception):
                declared[f"{name}s"] = {agent: getattr(env, name)(agent) for agent in env.possible_agents}
    return declared


def _same(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # Arrays, given in the place of spaces.
        return False


@contextlib.contextmanager
def _exiting_after(seconds: float) -> Iterator[None]:
    """End a worker that hangs, with its traceback. The parent's own timeout does not cover start-up."""
    if seconds > _LONGEST_TIMEOUT:
        yield
        return
    faulthandler.dump_traceback_later(seconds + _COMPILING * ("numba" in sys.modules), exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Have even an env that draws from the global generators play the same game each time."""
    before = GlobalGenerators()
    try:
        seed_global_generators([_SEED])
        yield
    finally:
        before.put_back()


@contextlib.contextmanager
def _keeping_pygame() -> Iterator[None]:
    """Turn off `pygame.quit()`, with which many envs close. It would take the fonts and windows of all the others."""
    with contextlib.ExitStack() as afterwards:
        for name in ("pygame", "pygame.display", "pygame.font", "pygame.freetype"):
            if (module := sys.modules.get(name)) is not None:
                afterwards.callback(setattr, module, "quit", module.quit)
                vars(module)["quit"] = lambda: None
        yield
