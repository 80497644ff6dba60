"""`agent_envs`: a `gymnasium.Env` for each agent of one game, each driven by its own thread."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium

from marlenv._errors import EnvStateError
from marlenv.data.options import Agent
from marlenv.interop.gymnasium._game import BaseAgentEnv, Game, Outcome

_HEARTBEAT = 0.2  # Seconds between looks at whether the other seats' threads are alive.
_HANDOVER = 2.0  # Seconds that a seat whose thread has ended gets to find a new one.
_DOUBT = 10.0  # Seconds to wait for a call that may come, but more likely has been forgotten.


def agent_envs(task: Any, **options: Any) -> dict[Any, gymnasium.Env[Any, Any]]:
    """A `gymnasium.Env` with `action_masks()` for each agent, all over one shared game.

    Drive each from its own thread. `reset` and `step` return when the agent's turn comes or the
    game ends. The game restarts once every seat has called `reset`; a seat that calls it in
    mid-game truncates the game for the others. If the game raises, or needs a seat that is closed
    or whose thread has ended, the others get an error.

    Args:
        task: As for `PettingZooEnv`.
        **options: As for `PettingZooEnv`.
    """
    return dict(_SharedGame(Game(task, options)).seats)


agent_envs.__module__ = "marlenv.interop.gymnasium"  # Where pickles look for it.


def _first(values: tuple[Any, ...]) -> Any:
    return next((value for value in values if value is not None), None)


class _SharedGame:
    """Runs the game in whichever thread completes a turn. Everything happens under `lock`."""

    def __init__(self, game: Game) -> None:
        self.game = game
        self.lock = threading.Condition()
        self.seats = {agent: _ThreadEnv(self, agent) for agent in game.players}
        self._running = False
        self._error: Exception | None = None

    def wait(self, seat: "_ThreadEnv") -> Any:
        """Play as far as the seats allow, then sleep until `seat` has its answer."""
        seat.thread = threading.current_thread()
        self._advance()
        since: dict[str, float] = {}  # When each trouble was first seen.
        while not seat.answers:
            if self._error is not None:
                raise EnvStateError(f"The shared game is over: {self._error}") from self._error
            troubles, now = dict(self._troubles(seat)), time.monotonic()
            since = {trouble: since.get(trouble, now) for trouble in troubles}
            if overdue := [trouble for trouble, patience in troubles.items() if now - since[trouble] >= patience]:
                self._fail(EnvStateError(overdue[0]))
            else:
                self.lock.wait(_HEARTBEAT)
        return seat.answers.popleft()

    def abandon(self) -> None:
        """Truncate the game for the seats that are still in it."""
        self._running = False
        for seat in self.seats.values():
            seat.truncate()
        self.lock.notify_all()

    def _troubles(self, waiting: "_ThreadEnv") -> Iterator[tuple[str, float]]:
        """What may keep a seat waiting for ever, and the seconds to put up with each."""
        for seat in self.seats.values():
            if seat.closed and (seat is waiting or self._needs(seat)):
                yield f"the seat of {seat.agent!r} was closed.", 0
            elif self._needs(seat) and seat.thread is not None and not seat.thread.is_alive():
                yield f"no thread drives the seat of {seat.agent!r} any more.", _HANDOVER
            elif self._needs(seat) and seat.thread is threading.current_thread():
                yield f"the thread that drove {seat.agent!r} waits for it. Give each seat its own thread.", _DOUBT

    def _needs(self, seat: "_ThreadEnv") -> bool:
        return seat.is_awaited if self._running else seat.reset_arguments is None

    def _advance(self) -> None:
        seats = self.seats.values()
        try:
            while self._error is None and not any(map(self._needs, seats)):
                if self._running:
                    self.game.step()
                else:
                    seeds, options = zip(*(seat.start() for seat in seats), strict=True)
                    self.game.reset(_first(seeds), _first(options))
                for seat in seats:
                    seat.hear()
                self._running = not self.game.is_over
        except Exception as error:
            self._fail(error)
            raise
        self.lock.notify_all()

    def _fail(self, error: Exception) -> None:
        self._error = error
        self.lock.notify_all()


class _ThreadEnv(BaseAgentEnv):
    """One agent's env.

    Attributes:
        in_game: Its `reset` has its answer, and the game is not over.
        is_awaited: The game waits for its `step`.
        reset_arguments: The seed and options, while it waits in `reset` for the next game.
        answers: What its calls are to return. The game may be cut before it reads the first.
    """

    def __init__(self, shared: _SharedGame, agent: Agent) -> None:
        super().__init__(shared.game, agent)
        self._shared, self.agent = shared, agent
        self.in_game = self.is_awaited = self.closed = False
        self.reset_arguments: tuple[Any, Any] | None = None
        self.answers: deque[Any] = deque()
        self._options: Any = None
        self.thread: threading.Thread | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the next game, and the agent's first turn in it. The first seat's seed counts."""
        super().reset(seed=seed)
        with self._shared.lock:
            if self.in_game:
                self._shared.abandon()
            self.answers.clear()
            self.reset_arguments, self._playing = (seed, options), False
            opening: tuple[Any, dict[str, Any]] = self._shared.wait(self)
            self._playing = True
            return opening

    def step(self, action: Any) -> Outcome:
        """Act, and wait until the agent acts again or the game ends."""
        with self._shared.lock:
            self._require_playing()
            if self.in_game and not self.closed:
                self._player.put(action)
                self.is_awaited = False
            outcome: Outcome = self._shared.wait(self)
            self._playing = not (outcome[2] or outcome[3])
            return outcome

    def render(self) -> Any:
        """What the game's `render` returns."""
        with self._shared.lock:
            return self._game.env.render()

    def close(self) -> None:
        """Leave the game. The last seat to leave closes it."""
        with self._shared.lock:
            self.closed = True
            if all(seat.closed for seat in self._shared.seats.values()):
                self._game.env.close()
            self._shared.lock.notify_all()

    def start(self) -> tuple[Any, Any]:
        """Sit down for a new game. Returns the seed and options asked for."""
        arguments, self.reset_arguments = self.reset_arguments or (None, None), None
        self._options = arguments[1]
        return arguments

    def hear(self) -> None:
        """Take note of a step or a reset of the game. One that gave it no turn is an episode of one step."""
        player, is_over = self._player, self._game.is_over
        if not (player.acts or is_over):
            return
        if not self.in_game:
            self.answers.append(player.opening())
        if self.in_game or is_over:
            self.answers.append(player.outcome())
        self.in_game, self.is_awaited, self._legal = not is_over, not is_over, player.legal()

    def truncate(self) -> None:
        """End the seat's game early. If it has had neither a turn nor a reward, it waits for the next."""
        player = self._player
        if self.in_game or player.reward.any():
            if not self.in_game:
                self.answers.append(player.opening())
            observation, reward, terminated, _, info = player.outcome()
            self.answers.append((observation, reward, terminated, not terminated, info))
        else:
            self.reset_arguments = None, self._options
        self.in_game = self.is_awaited = False
