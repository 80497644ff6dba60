"""Writing info dicts into their slots."""

from collections.abc import Callable, Mapping
from typing import Any

from marlenv.data.info_keys import Slots, is_empty
from marlenv.data.leaves import MASK, Arrays, Key, under
from marlenv.data.values import Misfit
from marlenv.data.writers import make_writer


class InfoWriter:
    """Writes the infos of one agent, or of the env, over views that are all zero.

    What has no slot, or does not fit its slot, goes to `write_other` with its key.
    """

    def __init__(
        self, slots: Slots, views: Arrays, write_other: Callable[[Key, Any], None], *, skip_mask: bool
    ) -> None:
        self._write_other = write_other
        self._skipped = (MASK,) if skip_mask else None
        self._slots = {}
        for key, slot in slots.items():
            values = under(views, "info", *key)
            write = make_writer(slot.space, values, exact=slot.exact)
            self._slots[key] = write, values, views[("info_mask", *key)]

    def __call__(self, info: Any, path: Key = ()) -> None:
        """Write `info`, which lies at `path` in the whole dict."""
        if type(info) is not dict and not isinstance(info, Mapping):
            if not is_empty(info):
                self._write_other(path, info)
            return
        for name, value in info.items():
            key = (*path, str(name))
            if key == self._skipped:
                continue
            slot = self._slots.get(key)
            if slot is None:
                self(value, key)
                continue
            if type(value) is not float and is_empty(value):
                continue
            write, values, present = slot
            try:
                write(value)
            except Misfit:
                for view in values.values():
                    view[...] = 0
                self._write_other(key, value)
            else:
                present[...] = True
