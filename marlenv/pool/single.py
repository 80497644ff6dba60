"""The pool of one env in this process, whose exceptions reach the user as they are."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from marlenv._warnings import Warner
from marlenv.data.chance.seeds import SeedLike, seeds_for
from marlenv.data.frames import Buffers
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.data.options import Options
from marlenv.envs.block import Entries
from marlenv.envs.pettingzoo.infos import OtherInfos
from marlenv.envs.tasks.recipes import Task
from marlenv.pool.base import Pool
from marlenv.pool.host import Host
from marlenv.pool.values import objects


class SinglePool(Pool):
    """Calls its host directly, since a request would cost a tenth of a cheap move.

    Args:
        borrowed: The env is the user's own object, and theirs to try again with if building fails.
    """

    is_single = True

    def __init__(self, task: Task, options: Options, seed: SeedLike, warner: Warner, *, borrowed: bool = False) -> None:
        self.host, ids = Host(warner, _raise), np.arange(1)
        try:
            tasks, seeds = objects([task]), seeds_for(seed, ids, 1)
            spares = self.host.study(ids, tasks, range(1), [], options) if task.may_need_spare(options) else None
            survey = self.host.build(ids, tasks, seeds, objects(spares or [None]), range(1), [], 1, options)
            assert survey is not None  # A failure has raised.
            layout = Layout(survey, options)
            super().__init__(layout, Buffers(layout, range(1)), warner)
            self.host.attach(ids, self.buffers)
        except BaseException:
            if not borrowed:
                self.host.close()
            raise

    def ask(self, method: str, ids: Array, **arguments: Any) -> list[Any]:
        return getattr(self.host.block, method)(ids, **arguments)  # type: ignore[no-any-return]

    def _close(self) -> None:
        self.host.close()

    def _reset(self, ids: Array, options: Any) -> None:
        self.host.other_infos.clear()
        self.host.reset(ids, self.starts.seeds(ids), options)
        self.other_infos += OtherInfos.of(self.host.other_infos)

    def _step(self, ids: Array, autoreset: bool) -> Array:
        if found := self.host.other_infos:
            found.clear()
        ended = self.host.step(ids, self.starts.seeds(ids) if autoreset else None, autoreset)
        if found:
            self.other_infos += OtherInfos.of(found)
        return ended

    def _call(self, method: str, ids: Array, each: Mapping[str, Array], **shared: Any) -> object:
        return getattr(self.host, method)(ids, **each, **shared)

    def _snapshot(self, ids: Array, afresh: bool) -> Entries:
        return self.host.block.snapshot(ids, afresh)

    def _restore(self, ids: Array, entries: Entries, seeds: Array | None, shared: Mapping[str, Any] | None) -> None:
        self.host.restore(ids, entries, seeds, shared)


def _raise(_ids: Array, error: Exception) -> NoReturn:
    raise error
