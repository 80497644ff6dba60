"""BenchMARL's experiments on `PettingZooTask`."""

import inspect
import math

import pytest

pytest.importorskip("benchmarl")

from batched_envs import Race
from benchmarl.algorithms import IqlConfig, MaddpgConfig, MappoConfig, QmixConfig
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.callback import Callback
from benchmarl.models import MlpConfig
from envs import Together
from gymnasium import spaces
from helpers import ROOT, assert_snippets_print_what_is_shown, refused

from marlenv.interop.benchmarl import PettingZooTask

pytestmark = pytest.mark.benchmarl


class Keep(Callback):
    def on_batch_collected(self, batch):
        self.batch = batch.clone()


def train(task, algorithm, folder):
    config = ExperimentConfig.get_from_yaml()
    config.save_folder, config.loggers, config.max_n_iters = str(folder), ["csv"], 3
    config.evaluation_interval, config.evaluation_episodes, config.checkpoint_interval = 200, 2, 0
    config.on_policy_collected_frames_per_batch = config.off_policy_collected_frames_per_batch = 100
    config.on_policy_n_envs_per_worker = config.off_policy_n_envs_per_worker = 4
    config.on_policy_n_minibatch_iters = config.off_policy_n_optimizer_steps = 2
    config.on_policy_minibatch_size, config.off_policy_memory_size = 50, 1000
    keep = Keep()
    experiment = Experiment(task, algorithm.get_from_yaml(), MlpConfig.get_from_yaml(), 0, config, callbacks=[keep])
    before = [weight.clone() for weight in experiment.policy.parameters()]
    experiment.run()
    assert (experiment.total_frames, keep.batch.shape) == (300, (4, 25))
    assert any((old != new).any() for old, new in zip(before, experiment.policy.parameters(), strict=True))
    assert math.isfinite(experiment.mean_return)
    return experiment, keep.batch


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (MappoConfig, {"num_workers": 2}),
        (MappoConfig, {"continuous_actions": True}),
        (QmixConfig, {"return_state": True}),
    ],
)
def test_simple_spread(algorithm, options, tmp_path):
    experiment, _ = train(PettingZooTask("simple_spread_v4", **options), algorithm, tmp_path)
    assert list(experiment.observation_spec.keys(True, True)) == [("agent", "observation")]
    assert -60 < experiment.mean_return < -10


@pytest.mark.parametrize("algorithm", [MappoConfig, IqlConfig])
def test_a_factory_with_masks_deaths_infos_and_discrete_observations(algorithm, tmp_path):
    def make():
        info = {"action_mask": [0, 1, 1], "x": 1, "deep": {"y": 2}}
        return Together(
            observation_space=spaces.Discrete(5),
            see=lambda agent, t: t,
            tell=lambda agent, t: info,
            events={2: {"a_0": "terminate"}},
        )

    experiment, batch = train(PettingZooTask(make, max_steps=4), algorithm, tmp_path)
    assert experiment.mean_return == 3
    assert batch["a", "action"][batch["a", "mask"]].min() == 1


def test_what_benchmarl_cannot_train_is_refused():
    with refused(ValueError, "max_steps"):
        PettingZooTask(Together)
    for space in (spaces.MultiDiscrete([2, 2]), spaces.Box(0, math.inf, (2,))):
        with refused(ValueError, "one Discrete or flat, bounded Box"):
            PettingZooTask(Together, max_steps=4, action_space=space)


def test_float64_actions(tmp_path):
    task = PettingZooTask(Together, max_steps=4, action_space=spaces.Box(-1, 1, (2,), "float64"))
    assert train(task, MaddpgConfig, tmp_path)[0].mean_return == 4


def test_the_released_signature():
    assert str(inspect.signature(PettingZooTask)).startswith(
        "(task: Any, *, max_steps: int | None = None, name: str | None = None, **options: Any)"
    )


def test_the_docs_example(tmp_path):
    assert_snippets_print_what_is_shown(ROOT / "docs/torchrl.md", tmp_path, needs="benchmarl")


def test_vector_rewards_are_refused():
    class TwoGoals(Together):
        def reward_space(self, agent):
            return spaces.Box(-9, 9, (2,))

    with refused(ValueError, "pays a vector"):
        PettingZooTask(lambda: TwoGoals(pay=lambda agent, t: [1, 2]), max_steps=4)


def test_a_batched_env_trains_on_legal_actions(tmp_path):
    _, batch = train(PettingZooTask(Race, max_episode_steps=10), MappoConfig, tmp_path)
    assert batch["runner", "action_mask"].gather(-1, batch["runner", "action"][..., None]).all()
    assert batch["next", "done"].any()
