"""`BatchedEnv`: the base class of an env that steps many games in one call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from marlenv._errors import ArgumentError, EnvAttributeError, EnvDataError
from marlenv.data.leaves import Array, Space
from marlenv.envs.batched import draws
from marlenv.envs.batched.declaration import UNDECLARED, Declaration


class BatchedEnv(ABC):
    """An env that steps many games in one call. Subclass it, and write `reset` and `step` over NumPy arrays.

    After `__init__`, marlenv gives the env the arrays below and those that it declared. Each has a row for each
    env. `n` is the number of agents, in the order of `agents`. Write into the arrays, and only into the rows `ids`.
    They keep their values from step to step, except `reward`. Keep all that changes in play in them.

    For a `Dict` or `Tuple` space, an attribute is a dict of such arrays. Agents whose spaces differ in size are
    padded to the largest. If they differ in more than size, it is a dict by agent, without the dimension `n`.

    The arrays exist from the first `reset` on, and cast as NumPy's do. An agent finishes at once, without retiring. An
    exception fails all the envs of that call, and a restart gives their arrays their first values again. `get_attr`
    and `set_attr` reach a declared array by row, and any other attribute is shared by all the envs. A method that
    `call` reaches gets `ids` first, and returns None or one entry for each id.

    Args:
        agents: Every agent that can appear.
        observation_space: One space for all agents, or `{agent: space}`.
        action_space: Likewise.
        arrays: The game's state, as `{name: one env's first value}`. Each becomes an attribute of that name, with
            that value's dtype and a row of its shape for each env. A reset leaves them to you.
        turn_based: One agent acts on each step, as in PettingZoo's AEC API.
        has_action_mask: Some discrete actions can be illegal.
        info_spaces: The keys of `info`, in the form that `PettingZooEnv` takes.
        state_space: The space of the global `state`.
        reward_space: A `Box` of shape `(k,)`, if a reward is `k` numbers.
        compiled: The env needs numba, so marlenv may use it too, to draw the same random actions faster.
        restorable: Its arrays hold all of each game. Pass False if it keeps state elsewhere, such as in another
            library's simulator. Its games can then not be saved.

    Attributes:
        num_envs: The number of rows. With workers, that is one worker's share of the envs.
        action: `[num_envs, n, ...]`, for you to read. An agent that does not act has its space's first action.
        observation: `[num_envs, n, ...]`. marlenv hides those of the agents that are not in the game.
        reward: `[num_envs, n]` float64, or `[num_envs, n, k]`. It is zero as each step begins. A reset pays nothing.
        terminated: `[num_envs, n]` bool, False at a reset. The episode ends when no agent is left.
        truncated: Likewise. An agent comes back if its flags are cleared.
        present: `[num_envs, n]` bool, True at a reset. Clear it in `reset` for an agent that joins later.
        turn: In a turn-based env, `[num_envs]` int64: the index of the agent to move. It is 0 at a reset.
        acts: In any other, `[num_envs, n]` bool, True at a reset. Clear it while an agent sits out.
        action_mask: With `has_action_mask`, `[num_envs, n, actions]` bool. It is True at a reset.
        info: A dict of `[num_envs, n, ...]` arrays. Those declared under `None` are there too, without `n`.
        info_mask: A bool array for each info key, True at a reset. Clear it while the key has no value.
        state: `[num_envs, ...]`, or None if the user did not ask for it.
        rng: Each env's random generator, as a row for the functions of `marlenv.jit`.
    """

    num_envs: int
    action: Any
    observation: Any
    reward: Array
    terminated: Array
    truncated: Array
    present: Array
    turn: Array
    acts: Array
    action_mask: Any
    info: dict[Any, Any]
    info_mask: dict[Any, Any]
    state: Any
    rng: Array

    def __init__(
        self,
        agents: Sequence[Any],
        observation_space: Space | Mapping[Any, Space],
        action_space: Space | Mapping[Any, Space],
        *,
        arrays: Mapping[str, Any] | None = None,
        turn_based: bool = False,
        has_action_mask: bool = False,
        info_spaces: Mapping[Any, Any] | None = None,
        state_space: Space | None = None,
        reward_space: Space | None = None,
        compiled: bool = False,
        restorable: bool = True,
    ) -> None:
        self._declaration = Declaration(
            agents,
            observation_space,
            action_space,
            arrays,
            taken={*dir(type(self)), *BatchedEnv.__annotations__, "_declaration", *vars(self)},
            turn_based=turn_based,
            has_action_mask=has_action_mask,
            info_spaces=info_spaces,
            state_space=state_space,
            reward_space=reward_space,
            compiled=compiled,
            restorable=restorable,
        )

    @abstractmethod
    def reset(self, ids: Array, options: Any) -> None:
        """Start a new game in the envs `ids`, and write what the agents observe.

        Args:
            ids: An int array that names each env once, in any order.
            options: The reset options of all these envs, or None.
        """

    @abstractmethod
    def step(self, ids: Array) -> None:
        """Play `action` in the envs `ids`, and write what follows."""

    def on_seed(self, ids: Array, seeds: Array) -> None:  # noqa: B027 - most envs draw from `rng` alone
        """Write it if the env keeps another kind of generator in its arrays. By default it does nothing.

        It is called when the envs `ids` get these `seeds`, before their `reset` or after `restore(seed=)`.
        An env whose first reset has no seed gets a random one.
        """

    def random(self, ids: Array, *shape: int) -> Array:
        """`[len(ids), *shape]` draws from [0, 1): for each env, what its `default_rng(seed).random(shape)` gives.

        An env that `ids` names again gets its next draws.
        """
        return draws.random(self.rng, ids, shape)

    def integers(self, ids: Array, limit: int | Array, *shape: int) -> Array:
        """`[len(ids), *shape]` draws from 0 to `limit - 1`, as `default_rng(seed).integers(limit, size=shape)` gives.

        `limit` is one number up to 2**32, one for each id, or `[len(ids), *shape]` with one for each draw. An env that
        `ids` names again gets its next draws.
        """
        return draws.integers(self.rng, ids, limit, shape)

    def permutation(self, ids: Array, n: int) -> Array:
        """`[len(ids), n]`: for each env, 0 to `n - 1` in the order that its `default_rng(seed).permutation(n)` gives.

        An env that `ids` names again gets its next draws.
        """
        return draws.permutation(self.rng, ids, n)

    def render(self, ids: Array) -> Sequence[Any]:
        """A picture of each of these envs. Write it if you want `render` to work."""
        raise EnvAttributeError(f"{type(self).__name__} has no render(ids) of its own, so it cannot be drawn.")

    def close(self) -> None:  # noqa: B027 - most envs hold nothing
        """Free what the env holds."""

    def _check_setting(self, name: str, value: Any) -> None:  # noqa: B027 - only twins refuse any
        """Raise if `set_attr` must not give the env this value."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy is as the env was before marlenv built it: copied arrays would be linked to no frames."""
        arrays = vars(self)["_declaration"].arrays if "num_envs" in vars(self) else {}
        provided = {*BatchedEnv.__annotations__, *arrays}
        return {name: value for name, value in vars(self).items() if name not in provided}

    def __setattr__(self, name: str, value: Any) -> None:
        declaration = vars(self).get("_declaration")
        reserved = name in BatchedEnv.__annotations__ or (declaration and name in declaration.arrays)
        if reserved and (name not in vars(self) or value is not vars(self)[name]):
            raise EnvDataError(
                f"{type(self).__name__} assigns to self.{name}, which marlenv provides. Write into the array, as in "
                f"self.{name}[ids] = ..., or give your attribute another name."
            )
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

        def __getattr__(self, name: str) -> Any:
            declaration = vars(self).get("_declaration")
            if "num_envs" in vars(self):
                hint = UNDECLARED.get(name, "State arrays are declared with arrays={name: first value}.")
            elif name in BatchedEnv.__annotations__ or (declaration and name in declaration.arrays):
                hint = "The arrays exist only once marlenv has built the env, so use them in reset and step."
            else:
                hint = ""
            raise EnvAttributeError(f"{type(self).__name__} has no attribute {name!r}. {hint}".strip())


def declaration_of(env: BatchedEnv) -> Declaration:
    """What an env said of itself."""
    if "_declaration" not in vars(env):
        raise ArgumentError(
            f"{type(env).__name__}.__init__ must call super().__init__(agents, observation_space, action_space, ...)."
        )
    return env._declaration
