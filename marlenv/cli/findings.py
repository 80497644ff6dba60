"""What `marlenv check` has found, and how it finds what is wrong with a frame or odd about an episode."""

import contextlib
import traceback
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from marlenv.data.layout import Layout
from marlenv.data.leaves import MASK, Arrays, Space, corner, parts, under
from marlenv.data.options import Agent

Faults = Iterator[tuple[Hashable, str]]
_BLANK, _STALE = "is all zeros", "is the one from the step before"


@dataclass
class Findings:
    """Faults, and notes which are no faults, by topic so that each is told once; and how many steps were played."""

    faults: dict[Hashable, str] = field(default_factory=dict)
    notes: dict[Hashable, str] = field(default_factory=dict)
    steps: int = 0

    def add_fault(self, topic: Hashable, message: str) -> None:
        """Keep the first fault on a topic."""
        self.faults.setdefault(topic, message)

    def add_note(self, topic: Hashable, message: str) -> None:
        """Keep the first note on a topic."""
        self.notes.setdefault(topic, message)

    @contextlib.contextmanager
    def closing(self, env: Any) -> Iterator[Any]:
        """Close `env` afterwards. If that fails it is a fault, which hides no other and does not end the check."""
        try:
            yield env
        finally:
            try:
                env.close()
            except (Exception, SystemExit) as error:
                self.add_fault("close", describe(error, "as it was closed"))


def describe(error: BaseException, when: str) -> str:
    """What an env raised, and where."""
    trace = "".join(traceback.format_exception(error, limit=-3))
    if isinstance(error, SystemExit):
        return (
            f"The env called sys.exit() {when}, which would end a training run or a worker. "
            f"Return instead, or raise an exception if something is wrong:\n{trace}"
        )
    return f"The env raised {error!r} {when}:\n{trace}"


def frame_faults(layout: Layout, views: Arrays) -> Faults:
    """The faults of a frame, each with a topic that is the same wherever it recurs."""
    everyone_is_observed = layout.env_spec.parallel or layout.options.observe == "all"
    for group, members in layout.groups.items():
        observations = under(views, group, "observation")
        for index, agent in enumerate(members):
            rewards = views[group, "reward"][index]
            for reward in rewards[~np.isfinite(rewards)]:
                yield (group, "reward"), f"the reward of {agent!r} is {_spelled(reward)}. Pay finite numbers only."
            own = {key: view[index, ...] for key, view in observations.items()}
            # Zeros may stand for an agent that was not observed. Anything else came from the env.
            shown = views[group, "alive" if everyone_is_observed else "mask"][index]
            if shown or any(view.any() for view in own.values()):
                space = layout.observation_spaces[agent]
                yield from _outside(layout, space, own, (group, "observation"), f"the observation of {agent!r}")
    if layout.env_spec.state_space is not None:
        yield from _outside(layout, layout.env_spec.state_space, under(views, "state"), ("state",), "the state")


def stray_faults(space: Space, value: Any, what: str) -> Faults:
    """What a value has beyond its space that the stored frame does not show."""
    if isinstance(space, spaces.Dict) and (strays := [key for key in value if key not in (*space.spaces, MASK)]):
        yield ("keys", *strays), f"{what} has the keys {strays}, which are left out. Add them to its space."
    if isinstance(space, spaces.Text) and (letters := sorted(set(value) - space.character_set)):
        yield "charset", f"{what} is outside its space: it has the characters {letters}. Add them to its charset."
    for _, key, part in parts(space) or ():
        yield from stray_faults(part, value[key], what)


def _outside(layout: Layout, space: Space, views: Arrays, topic: tuple[str, ...], what: str) -> Faults:
    for key, leaf in layout.describe(space, what).items():
        values = views[key][corner(leaf.shape)]
        if "values" in key and (length := views.get((*key[: key.index("values")], "length"))) is not None:
            leaf = leaf.with_zero() if length.ndim or key.count("values") > 1 else leaf
            values = values if length.ndim else values[: int(length)]
        where = f"{what} under {'.'.join(key)!r}" if key else what
        if np.isnan(values).any():
            yield (*topic, *key, "NaN"), f"{where} holds NaN. Look for a 0/0, or a value that was never set."
        elif (wrong := (values < leaf.low) | (values > leaf.high)).any():
            value, low, high = (
                np.broadcast_to(array, values.shape)[wrong][0] for array in (values, leaf.low, leaf.high)
            )
            counted = " (counted from its start)" if leaf.kind == "discrete" else ""
            yield (
                (*topic, *key),
                f"{where} is outside its space: {value:g} is not in [{low:g}, {high:g}]{counted}. "
                "Widen the space, or clip the value.",
            )


def _spelled(number: float) -> str:
    return "NaN" if np.isnan(number) else str(number)


class EpisodeNotes:
    """Follows the frames of some games, and notes what an env may do but its author seldom means."""

    def __init__(self, layout: Layout, findings: Findings) -> None:
        self._layout, self._findings = layout, findings
        self._paid = self._outlasted_a_step = False
        self._views: dict[tuple[int, Agent], bytes] = {}  # What each live agent of each game last showed.
        self._was_done: dict[tuple[int, Agent], bool] = {}
        # For each agent, how often its observation was blank, stale or neither: as it played on, and when truncated.
        self._in_play: dict[Agent, Counter[str | None]] = {agent: Counter() for agent in layout.env_spec.agents}
        self._at_the_end: dict[Agent, Counter[str | None]] = {agent: Counter() for agent in layout.env_spec.agents}

    def add(self, game: int, views: Arrays, asked: Collection[Agent], when: str) -> None:
        """Take in a game's next frame, on which the env wants actions from `asked`."""
        is_init = bool(views[("is_init",)][0])
        self._outlasted_a_step |= not (is_init or views[("truncated",)][0])
        for group, members in self._layout.groups.items():
            self._paid |= bool(views[group, "reward"].any())
            observations = under(views, group, "observation").values()
            for index, agent in enumerate(members):
                alive = views[group, "alive"][index]
                self._note_late_reward(game, agent, views, (group, index), when)
                if alive and agent in asked and not views[group, "mask"][index]:
                    self._findings.add_note(
                        "no legal move",
                        f"{when}: {agent!r} is to move but has no legal action, so the env is sent its first action, "
                        "and nothing is learned from that turn. Allow it a pass, skip its turn, or end its game.",
                    )
                view = b"".join(leaf[index, ...].tobytes() for leaf in observations)
                before = self._views.pop((game, agent), None)
                if alive:
                    self._views[game, agent] = view
                if before is not None and not is_init and (alive or views[group, "truncated"][index]):
                    kind = _BLANK if view == bytes(len(view)) else _STALE if view == before else None
                    (self._in_play if alive else self._at_the_end)[agent][kind] += 1

    def _note_late_reward(self, game: int, agent: Agent, views: Arrays, place: tuple[str, int], when: str) -> None:
        group, index = place
        is_done = bool(views[group, "done"][index, 0])
        if is_done and self._was_done.get((game, agent)) and views[group, "reward"][index].any():
            self._findings.add_note(
                "late reward",
                f"{when}: {agent!r} was paid after it finished. That counts in its return, and the tools for turns "
                "will ask for after_death=. If you did not mean it, pay only the agents that are in the game.",
            )
        self._was_done[game, agent] = is_done

    def conclude(self) -> None:
        """Note what held in all the games."""
        if not self._paid:
            self._findings.add_note(
                "never paid",
                "Every reward was 0. Make sure that step pays its rewards and does not clear them afterwards. "
                "If they are only rare in random play, raise --episodes or --steps.",
            )
        if not self._outlasted_a_step and self._layout.options.max_episode_steps != 1:
            self._findings.add_note(
                "cut at once",
                "Every episode was truncated on its first step. Look at the env's time limit and at what counts "
                "towards it. If the game really has one step, end it as terminated.",
            )
        if self._layout.options.observe == "acting" and not self._layout.env_spec.parallel:
            return  # A waiting agent shows its latest observation, whatever the env does.
        for agent, last in self._at_the_end.items():
            usual = self._in_play[agent]
            for kind in (_BLANK, _STALE):
                if 1 < last[kind] == last.total() and usual[kind] < usual.total() / 4:
                    self._findings.add_note(
                        "last observation",
                        f"Whenever {agent!r} is truncated, its last observation {kind}, and gae or a critic would "
                        "estimate its future rewards from that. Write its observation on that step too.",
                    )
