"""The frame that an env reports for a step on which it was lost."""

from marlenv.layout.layout import Layout
from marlenv.layout.leaves import MASK, Array


def mark_failed(layout: Layout, rows: Array) -> None:
    """Turn `rows`, the last good frames of some envs, into truncated steps that pay nothing."""
    views = layout.views(rows)
    for key, view in views.items():
        grouped = key[0] in layout.groups
        if layout.offsets[key] < len(layout.blank) and not (grouped and key[1] == MASK):
            view[...] = 0
        elif grouped and key[1] == "observation":
            view[~views[key[0], "alive"]] = 0
    for group in layout.groups:
        views[group, "truncated"] |= ~views[group, "done"]
        views[group, "done"][...] = True
        views[group, "alive"][...] = False
    for name in ("done", "truncated", "failed"):
        views[(name,)][...] = True
