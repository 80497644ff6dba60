"""What whole episodes show that an env may do, but that its author seldom means."""

from collections import Counter
from collections.abc import Collection

from marlenv.cli.findings import Findings
from marlenv.data.layout import Layout
from marlenv.data.leaves import Arrays, under
from marlenv.data.options import Agent

_BLANK, _STALE = "is all zeros", "is the one from the step before"


class Oddities:
    """Follows the frames of some games, and adds notes to the findings."""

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
