"""What an env says of its own keys: their specs, and the text that it prints as."""

from marlenv.collect.driver import Driver
from marlenv.data.leaves import Leaves
from marlenv.data.specs import CompositeSpec, Spec
from marlenv.pool.base import Pool


def spec_of(driver: Driver[Pool], leaves: Leaves) -> CompositeSpec:
    """The spec of some of an env's leaves."""
    batch_size = driver.everyone.batch_size
    specs = {key: Spec(leaf, batch_size, driver.device) for key, leaf in leaves.items()}
    return CompositeSpec(specs, batch_size, driver.group_sizes, driver.device)


def summary(class_name: str, driver: Driver[Pool]) -> str:
    """An env's task, and the agents and keys of each group."""
    layout = driver.layout
    api = "Parallel" if layout.env_spec.parallel else "AEC"
    envs = f", {driver.num_envs} envs" if driver.everyone.batch_size else ""
    lines = [f"{class_name}({driver.tasks[0].name}, {api}{envs}, {driver.device})"]
    spec = spec_of(driver, layout.inputs | layout.actions | layout.rewards)
    for group, members in layout.groups.items():
        shown = members if len(members) <= 4 else [*members[:2], "...", members[-1]]
        lines.append(f"  {group}: {', '.join(map(str, shown))}")
        lines += [f"    {line}" for line in repr(spec[group]).splitlines()]
    root = spec_of(driver, {key: leaf for key, leaf in layout.inputs.items() if leaf.group is None})
    return "\n".join(lines + [f"  {line}" for line in repr(root).splitlines()])
