"""`marlenv rollout`, and its video."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tqdm import tqdm

from marlenv._errors import ArgumentError, ArgumentTypeError, MissingPackageError
from marlenv.collect.env.base import driver_of
from marlenv.collect.env.single import PettingZooEnv
from marlenv.collect.env.vector import VectorEnv
from marlenv.data.tensors import step_mdp
from marlenv.envs.tasks import recipes
from marlenv.envs.tasks.twins import PREFIX
from marlenv.train.aside import eval_mode
from marlenv.train.episodes import EpisodeStats

_SLICE = 0.1  # Seconds of play between two looks at the clock. Only one slice is kept in memory.
_PATIENCE = 1.0  # Seconds before the progress bar appears, and between its updates.
_LONGEST_SIDE = 600  # Pixels. Frames wait in memory, so larger ones are thinned.


def roll_out(
    task: str, settings: dict[str, Any], steps: int, video_path: str | None, num_envs: int, policy_path: str | None
) -> None:
    """Play `steps` steps in each env, and print the keys, the returns and the speed."""
    if video_path and num_envs > 1:
        raise ArgumentError("--video films one env. Leave --envs out.")
    video = Video(video_path) if video_path else None
    policy = None if policy_path is None else _load_policy(policy_path, settings["seed"])
    with _make_env(task, settings, num_envs, to_film=video is not None) as env, eval_mode([policy]), torch.no_grad():
        print(env, end="\n\n", flush=True)
        stats, episodes = EpisodeStats(), 0
        blank = env.fake_tensordict()["next"]
        returns = {group: torch.zeros(blank[group, "reward"].shape[-2:]) for group in env.group_map}
        paid = {group: total.clone() for group, total in returns.items()}
        if driver_of(env).layout.env_spec.compiled:  # Compiling is not play, so it is kept off the clock.
            env.rollout(1)
            env.set_seed(settings["seed"])
        following: TensorDictBase = env.reset()
        taken, playing = 0, 0.0
        with tqdm(total=steps, unit="step", delay=_PATIENCE, mininterval=_PATIENCE) as progress:
            while taken < steps:
                if video:
                    video.add(env.render())
                size = 1 if video or not playing else max(1, min(steps - taken, int(_SLICE * taken / playing)))
                before = time.perf_counter()
                data = env.rollout(size, policy, break_when_any_done=False, tensordict=following)
                playing += time.perf_counter() - before
                taken, following, finished = taken + size, step_mdp(data[..., -1]), stats(data)
                episodes += len(finished)
                for group in returns:
                    returns[group] += finished[group, "return"].sum(0).reshape_as(returns[group]).cpu()
                    paid[group] += data["next", group, "reward"].flatten(0, -3).sum(0).cpu() / num_envs
                if video and following["done"] and taken < steps:
                    video.add(env.render())
                    following = env.reset()
                progress.update(size)

        print(f"Mean return over {episodes} episodes:" if episodes else "Return so far (no episode finished):")
        width = max(len(str(agent)) for members in env.group_map.values() for agent in members)
        for group, members in env.group_map.items():
            for agent, values in zip(members, returns[group] / episodes if episodes else paid[group], strict=True):
                print(f"  {agent!s:<{width}} ", *(f"{value:9.3f}" for value in values))
        print(f"{steps * num_envs:,} steps at {steps * num_envs / playing:,.0f} steps a second.")
        if video:
            video.add(env.render())
            video.save(getattr(env.unwrapped, "metadata", {}).get("render_fps", 10))


def _load_policy(path: str, seed: Any) -> Any:
    """The policy that `path` names. Torch is seeded first, since its file may make new networks."""
    if isinstance(seed, int):
        torch.manual_seed(seed % 2**64)
    policy = recipes.load_object(path, "--policy")
    if isinstance(policy, type):
        raise ArgumentError(
            f"--policy {path!r} is a class. Add `policy = {policy.__name__}(...)` to its file, and name that."
        )
    return policy


def _make_env(task: str, settings: dict[str, Any], num_envs: int, *, to_film: bool) -> Any:
    if num_envs > 1:
        return VectorEnv(task, num_envs, **settings)
    if not to_film:
        return PettingZooEnv(task, **settings)
    if task.strip().startswith(PREFIX):
        twin = recipes.resolve(task, settings["parallel"], {}).name
        task = twin.removeprefix(PREFIX)
        print(f"{twin} is filmed through its plain task, which gives the same data.", end="\n\n")
    drawing: dict[str, Any] = {"render_mode": "rgb_array"} | settings
    try:
        return PettingZooEnv(task, **drawing)
    except ArgumentTypeError as error:
        if "'render_mode'" not in str(error):
            raise
    env = PettingZooEnv(task, **settings)
    if not driver_of(env).layout.env_spec.batched:  # A batched env draws without a render mode.
        env.close()
        raise ArgumentError(f"--video needs a task that takes render_mode=, and {task!r} does not.")
    return env


class Video:
    """Frames on their way to a file. What would keep it from being written is refused at once."""

    def __init__(self, path: str) -> None:
        try:
            import imageio.v3
        except ImportError as error:
            raise MissingPackageError.of("--video", error, "imageio") from error
        self._write = imageio.v3.imwrite
        self._path = Path(path)
        self._frames: list[Any] = []
        if self._path.suffix.lower() != ".gif":
            raise ArgumentError(f"--video writes GIFs, so {path!r} must end in .gif.")
        if not self._path.parent.is_dir():
            raise ArgumentError(f"There is no folder {self._path.parent} for the video. Create it first.")

    def add(self, frame: Any) -> None:
        """Keep one rendered frame."""
        if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
            raise ArgumentError("--video needs an env whose render() gives an image with render_mode='rgb_array'.")
        stride = -(-max(frame.shape[:2]) // _LONGEST_SIDE)
        self._frames.append(frame[::stride, ::stride].astype(np.uint8))

    def save(self, frames_per_second: float) -> None:
        """Write the file."""
        self._write(self._path, self._frames, duration=max(20, 1000 / frames_per_second), loop=0)
        print(f"Wrote {len(self._frames)} frames to {self._path}.")
