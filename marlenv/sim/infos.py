"""Writing info dicts into their slots."""

from collections.abc import Mapping
from typing import Any

from marlenv._warnings import Warner
from marlenv.layout.info_keys import Slots, declaration, is_empty
from marlenv.layout.leaves import MASK, Arrays, Key, under
from marlenv.layout.values import Misfit, brief
from marlenv.layout.writers import make_writer


class InfoWriter:
    """Writes the infos of one agent, or of the env, over views that are all zero.

    What has no slot, or does not fit its slot, is left out with a note.
    """

    def __init__(self, slots: Slots, views: Arrays, warner: Warner, *, at_root: bool, skip_mask: bool) -> None:
        self._warner = warner
        self._at_root = at_root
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
                self._leave_out(path, info, "it has no place in the layout")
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
            except Misfit as misfit:
                for view in values.values():
                    view[...] = 0
                self._leave_out(key, value, f"the env gave {misfit.given}, but {misfit.expected}")
            else:
                present[...] = True

    def _leave_out(self, key: Key, value: Any, reason: str) -> None:
        if ("info", key) in self._warner:
            return
        if not key:
            self._warner.warn(("info", key), f"The info {brief(value)} was left out. Make each agent's info a dict.")
            return
        if source := declaration({key: [value]}):
            advice = f"Keep it with info_spaces={f'{{None: {source}}}' if self._at_root else source}"
        else:
            advice = "To keep it, make it numbers or a string and declare it in info_spaces="
        name = key[0] if len(key) == 1 else key
        self._warner.warn(("info", key), f"Info {name!r} was left out: {reason}. {advice}, or pass info_spaces=False.")
