"""The framer of a compiled env: the rules of `Framer` in one kernel, and all copies in another."""

from collections.abc import Iterator

import numpy as np

from marlenv.data.frames import Buffers
from marlenv.data.leaves import Array
from marlenv.envs.batched.arrays import (
    ACTS,
    ALIVE,
    IS_TERMINATED,
    IS_TRUNCATED,
    PRESENT,
    TERMINATED,
    TRUNCATED,
    EnvArrays,
    LatestObservations,
)
from marlenv.envs.batched.compiled.copies import ARE_COMPILED, Copy, RowCopies, copy_rows
from marlenv.envs.batched.copying import ALL, Index, LeafCopier
from marlenv.envs.batched.framer import Framer
from marlenv.jit import kernel

_MASK, _DONE, _HIDDEN, _NO_MOVES, _IN_VIEW, _OBSERVED, _REPEATED = range(7)  # What is worked out for each agent.


class CompiledFramer(Framer):
    """Writes the same frames as `Framer`, in a fraction of the calls."""

    def __init__(self, arrays: EnvArrays, buffers: Buffers) -> None:
        super().__init__(arrays, buffers)
        shape, options = arrays.flags.shape[1:], buffers.current.layout.options
        self._found, root = np.zeros((7, *shape), bool), np.zeros((4, shape[0]), bool)
        reward = arrays.reward.reshape(*shape, -1)
        paid, self._stuck = np.zeros(reward.shape, np.float32), np.zeros(1, np.int64)
        legal, choices = arrays.legal.as_one_array()
        self._rules = (
            *(arrays.flags, arrays.steps, arrays.turn, reward, legal, choices, self._found, root, paid, self._stuck),
            *(arrays.turn_based, self._observe_all, bool(options.done_on_any), options.max_episode_steps or -1),
        )
        by_group = {
            "alive": arrays.flags[ALIVE],
            "mask": self._found[_MASK],
            "done": self._found[_DONE],
            "reward": paid,
        }
        by_group |= {"terminated": arrays.flags[IS_TERMINATED], "truncated": arrays.flags[IS_TRUNCATED]}
        self._showing = RowCopies(
            [
                *(copy for copier in arrays.observations for copy in _shown(copier, self._found[_HIDDEN])),
                *_followed(arrays.latest, self._found),
                *(copy for copier in arrays.legal.copiers for copy in _shown(copier, self._found[_NO_MOVES])),
                *((leaf, flags, None) for leaf, flags in zip(self._root.values(), root, strict=True)),
                *(
                    (leaf.array, values[:, agents].reshape(leaf.array.shape), None)
                    for name, values in by_group.items()
                    for leaf, agents in self._by_group[name]
                ),
            ]
        )
        self._clearing = RowCopies(
            (array, np.full_like(array[:1], first, order="C"), None) for array, first in arrays.firsts
        )
        self._preparing = None
        if not any(one_hot or copier.start is not None for copier, _, one_hot in arrays.actions.copiers):
            acting = (copy for copier, acts, _ in arrays.actions.copiers for copy in _acting(copier, acts.array))
            self._preparing = RowCopies([(arrays.reward, np.zeros_like(arrays.reward), None), *acting])
        self._keeping = RowCopies(
            (buffers.final.arrays[key], leaf, None) for key, leaf in buffers.current.arrays.items()
        )

    @staticmethod
    def suits(arrays: EnvArrays) -> bool:
        """Whether all that is shown is a plain copy, and kernels are compiled."""
        is_plain = arrays.legal.is_one_array and all(copier.start is None for copier in arrays.observations)
        return is_plain and ARE_COMPILED

    def clear(self, ids: Array, index: Index) -> None:
        """See `Framer.clear`."""
        copy_rows(self._clearing.table, ids, index is ALL)

    def prepare(self, ids: Array, index: Index) -> None:
        """See `Framer.prepare`."""
        if self._preparing is None:
            super().prepare(ids, index)
        else:
            copy_rows(self._preparing.table, ids, index is ALL)

    def keep_final(self, ids: Array) -> None:
        """See `Framer.keep_final`."""
        copy_rows(self._keeping.table, ids, len(ids) == self._arrays.num_envs)

    def show(self, ids: Array, index: Index, *, is_init: bool) -> Array:
        """See `Framer.show`."""
        ended = _frame(ids, index is ALL, is_init, self._showing.table, *self._rules)
        if (stuck := self._stuck.item()) >= 0:
            self._refuse_turn(self._arrays.turn[stuck], self._arrays.flags[ALIVE, stuck])
        if self._arrays.extras.has_any:
            self._arrays.extras.show(ids, index, self._found[_IN_VIEW, index])
        return ended


def _shown(copier: LeafCopier, hidden: Array) -> Iterator[Copy]:
    leaf = copier.leaf.array
    yield leaf, copier.authors.array, None
    blank = np.full(leaf.shape[2:], copier.blank, leaf.dtype)
    for place, agent in enumerate(range(copier.agents.start, copier.agents.stop)):
        yield leaf[:, place], blank, hidden[:, agent]


def _followed(latest: LatestObservations, found: Array) -> Iterator[Copy]:
    for leaf, kept, agents in latest.pairs:
        for place, agent in enumerate(range(agents.start, agents.stop)):
            yield kept[:, place], leaf[:, place], found[_OBSERVED, :, agent]
            yield leaf[:, place], kept[:, place], found[_REPEATED, :, agent]


def _acting(copier: LeafCopier, acts: Array) -> Iterator[Copy]:
    action = copier.authors.array
    yield action, np.zeros_like(action, order="C"), None
    for place in range(action.shape[1]):
        yield action[:, place], copier.leaf.array[:, place], acts[:, place]


@kernel
def _frame(
    ids: Array,
    is_all: bool,
    is_init: bool,
    copies: Array,
    flags: Array,
    steps: Array,
    turn: Array,
    reward: Array,
    legal: Array,
    choices: Array,
    found: Array,
    root: Array,
    paid: Array,
    stuck: Array,
    turn_based: bool,
    observe_all: bool,
    done_on_any: bool,
    max_steps: int,
) -> Array:
    """Write the frames of these envs, and return those whose episode has ended. Names are as in `AgentStatus`."""
    agents, ended, count = np.uint64(flags.shape[2]), np.empty(len(ids), np.intp), 0
    stuck[0] = -1  # The first env whose turn goes to no agent in the game.
    for signed in ids:
        env = np.uint64(signed)  # It spares each index the test for a negative one.
        steps[env] = 0 if is_init else steps[env] + 1
        any_staying = any_left = False
        for agent in range(agents):
            stays = flags[PRESENT, env, agent] & ~(flags[TERMINATED, env, agent] | flags[TRUNCATED, env, agent])
            any_staying |= stays
            any_left |= flags[ALIVE, env, agent] & ~stays
        is_cut = (not is_init) & ((done_on_any & any_left) | (steps[env] == max_steps))
        env_done, any_truncated, any_asked = is_cut | (not any_staying), False, False
        for agent in range(agents):
            terminated, truncated = flags[TERMINATED, env, agent], flags[TRUNCATED, env, agent]
            stays = flags[PRESENT, env, agent] & ~(terminated | truncated)
            was_out = (not is_init) & ~stays
            left, cut, alive = flags[ALIVE, env, agent] & was_out, stays & is_cut, stays & (not is_cut)
            timed_out = left & truncated & ~terminated
            was_terminated = flags[IS_TERMINATED, env, agent] & was_out
            was_truncated = flags[IS_TRUNCATED, env, agent] & was_out
            is_terminated = was_terminated | (left ^ timed_out)
            is_truncated = was_truncated | timed_out | cut | (env_done & ~is_terminated)
            any_truncated |= timed_out | cut
            asked = stays & (turn[env] == np.int64(agent) if turn_based else flags[ACTS, env, agent])
            any_asked |= asked
            observed = (stays if observe_all else asked) | left
            wants_moves, can_move = (asked | timed_out | cut) & observed, choices[agent] == 0
            for choice in range(choices[agent] if wants_moves else 0):
                if legal[env, agent, np.uint64(choice)]:
                    can_move = True
                    break
            flags[ALIVE, env, agent] = alive
            flags[IS_TERMINATED, env, agent], flags[IS_TRUNCATED, env, agent] = is_terminated, is_truncated
            found[_MASK, env, agent], found[_DONE, env, agent] = asked & alive & can_move, is_terminated | is_truncated
            found[_HIDDEN, env, agent], found[_NO_MOVES, env, agent] = not observed, not (wants_moves & can_move)
            found[_IN_VIEW, env, agent] = stays | left
            found[_OBSERVED, env, agent], found[_REPEATED, env, agent] = observed, cut & (not observed)
            for part in range(np.uint64(reward.shape[2])):
                amount = np.float32(reward[env, agent, part]) + np.float32(0)  # Adding 0 turns -0 into 0.
                paid[env, agent, part] = np.float32(0) if is_init else amount
        if turn_based & any_staying & (not any_asked) & (stuck[0] < 0):
            stuck[0] = signed
        root[0, env], root[1, env] = is_init, env_done
        root[2, env], root[3, env] = env_done & (not any_truncated), env_done & any_truncated
        ended[count] = signed
        count += env_done
    copy_rows(copies, ids, is_all)
    return ended[:count]
