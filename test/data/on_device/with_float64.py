"""Every placing of env and policy must give the CPU's results, in few copies. `test_devices.py` runs this."""

import contextlib
import copy
import functools

import emulated
import pytest
import torch
from helpers import assert_same, through_a_file
from tensordict import TensorDict
from torchrl.collectors import Collector as TorchRLCollector
from torchrl.envs import StepCounter, TransformedEnv
from torchrl.envs.utils import check_env_specs as check_torchrl_specs

import marlenv
from marlenv import Collector, League, PettingZooEnv, VectorEnv
from marlenv.interop import torchrl as adapters
from marlenv.interop.gymnasium import AgentEnv

emulated.install(has_float64=True)
CPU, DEVICE = torch.device("cpu"), torch.device(emulated.NAME, 0)

FOUR, TAG = "fast/connect_four_v3", "fast/simple_tag_v4"
PLACINGS = {  # Of the env, of the policy, and torch's default.
    "policy": (CPU, DEVICE, None),
    "env": (DEVICE, CPU, None),
    "both": (DEVICE, DEVICE, None),
    "default": (CPU, CPU, DEVICE),
    "all": (DEVICE, DEVICE, DEVICE),
}
placings = pytest.mark.parametrize("placing", PLACINGS)


class Player(torch.nn.Module):
    """A group's recurrent policy, whose actions follow from all that the agent has seen."""

    def __init__(self, salt=1.0):
        super().__init__()
        self.salt = torch.nn.Parameter(torch.tensor(float(salt)))

    def forward(self, group):
        assert {value.device for value in group.values(True, True)} == {self.salt.device}
        seen = group["observation"]
        seen = (seen["observation"] if isinstance(seen, TensorDict) else seen).reshape(*group.shape, -1)
        weights = torch.arange(seen.shape[-1], device=seen.device)
        hidden = (((seen > 0) * weights).sum(-1, keepdim=True) + self.salt + 3 * group.get("hidden", 0)) % 101
        legal = group["action_mask"]
        ranks = (hidden + 3) * torch.arange(1, legal.shape[-1] + 1, device=seen.device) % 11
        group["action"], group["state_value"] = ((ranks + 1) * legal).argmax(-1), hidden / 128
        group["next", "hidden"], group["next", "turns"] = hidden, group.get("turns", torch.zeros_like(hidden)) + 1
        return group


class Gambler(Player):
    """Draws its actions from the generator of its device."""

    def forward(self, group):
        legal = super().forward(group)["action_mask"]
        return group.set("action", (torch.rand(legal.shape, device=self.salt.device) + legal).argmax(-1))


class Place:
    """Makes envs and policies on the devices of a placing."""

    def __init__(self, env_device, policy_device, default):
        self.env_device, self.policy_device = env_device, policy_device
        self.default = default or contextlib.nullcontext()

    def env(self, task, num_envs=3, **options):
        options = {"seed": 0, "device": self.env_device} | ({"max_cycles": 5} if task == TAG else {}) | options
        return VectorEnv(task, num_envs, **options) if num_envs else PettingZooEnv(task, **options)

    def policy(self, env, salt=1, kind=Player):
        return {group: kind(salt).to(self.policy_device) for group in env.group_map}

    def league(self, env, opponents=2, kind=Player):
        league = League(self.policy(env, kind=kind), seed=0)
        league.freeze("frozen")
        for index in range(1, opponents):
            league.add(f"added {index}", self.policy(env, index + 1, kind))
        return league

    def player(self, env, is_league):
        return self.league(env) if is_league else self.policy(env)


ON_CPU = Place(CPU, CPU, None)
both_players = pytest.mark.parametrize("is_league", [False, True], ids=["policy", "league"])


@functools.cache
def on_cpu(play, *args):
    return play(ON_CPU, *args)


def assert_as_on_cpu(play, placing, *args):
    """`play` returns TensorDicts, which must be on the env's device."""
    place = Place(*PLACINGS[placing])
    with place.default:
        results = play(place, *args)
    for result, expected in zip(results, on_cpu(play, *args), strict=True):
        assert {result.device, *(value.device for value in result.values(True, True))} == {place.env_device}
        assert_same(result.detach().cpu(), expected.detach())


def roll_out(place, task, num_envs, is_league):
    env = place.env(task, num_envs)
    player = place.player(env, is_league)
    first = env.rollout(3, player)
    second = env.rollout(14, player, break_when_any_done=False, tensordict=marlenv.step_mdp(first[..., -1]))
    return [first, second, env.rollout(3)]


@placings
@both_players
@pytest.mark.parametrize(("task", "num_envs"), [(TAG, 3), ("tictactoe_v3", None)])
def test_rollouts(placing, task, num_envs, is_league):
    assert_as_on_cpu(roll_out, placing, task, num_envs, is_league)


def act(place, policy, given):
    for group, module in policy.items():
        given[group] = module(given[group].to(place.policy_device)).to(place.env_device)
    return given


def step_by_hand(place):
    env = place.env(TAG)
    policy, following, steps = place.policy(env), env.reset(), []
    for _ in range(6):
        stepped, following = env.step_and_maybe_reset(act(place, policy, following))
        steps.append(stepped)
    steps.append(env.step(env.rand_action(following[1:].clone())))
    some = env.reset(ids=torch.tensor([2], device=place.env_device))
    actions = env.by_agent(env.rand_action(some.clone()), "action")
    return [*steps, env.step(env.set_actions(some, actions))]


def send_and_receive(place):
    env = place.env(TAG)
    policy, following, steps = place.policy(env), env.reset(), []
    for _ in range(6):
        given = act(place, policy, following)
        env.send(given[2:])
        env.send(given[:2])
        stepped, following = env.recv(3)
        steps.append(stepped)
    return [*steps, following]


def restore_games(place):
    env = place.env(FOUR)
    env.rollout(4, place.policy(env))
    snapshot = through_a_file(env.snapshot())
    other = ON_CPU.env(FOUR, seed=1)
    other.restore(snapshot[torch.tensor([2, 0, 1], device=place.env_device)])
    given = env.restore(other.snapshot())
    return [given, env.rollout(3, place.policy(env), tensordict=given)]


def use_specs(place):
    env = place.env(TAG)
    marlenv.check_env_specs(env, 3)
    torch.manual_seed(0)
    drawn = env.observation_spec.rand()
    assert env.observation_spec.is_in(drawn)
    return [env.fake_tensordict(), drawn, env.action_spec.rand()]


def evaluate(place):
    env = place.env("fast/tictactoe_v3")
    return [marlenv.evaluate(env, place.league(env), episodes=4, seed=1, keep=[("player", "hidden")])]


def give_credit(place):
    env, results = place.env("fast/tictactoe_v3"), []
    tools = [marlenv.EpisodeStats(), marlenv.WholeEpisodes(), marlenv.AgentTransitions("player", gamma=0.5, lmbda=0.5)]
    for batch in Collector(env, place.league(env), frames_per_batch=21, total_frames=42):
        batch["next", "player", "state_value"] = batch["next", "player", "hidden"] / 128
        results += [tool(batch) for tool in tools]
        results.append(marlenv.agent_sequences(batch, "player", 3))
        results.append(marlenv.gae(batch, "player", gamma=0.5, lmbda=0.5, team=True))
        for tool in tools:
            tool.load_state_dict(through_a_file(tool.state_dict()))
    return results


@placings
@pytest.mark.parametrize("play", [step_by_hand, send_and_receive, restore_games, use_specs, evaluate, give_credit])
def test_results(placing, play):
    assert_as_on_cpu(play, placing)


def collect(place, task, is_league, asynchronous):
    """The state goes to the CPU for the second batch, and comes back for the third."""
    collectors = []
    for where in (place, ON_CPU):
        env = where.env(task)
        collectors.append(Collector(env, where.player(env, is_league), frames_per_batch=21, asynchronous=asynchronous))
    here, there = collectors
    batches = [next(iter(here))]
    for source, target in ((here, there), (there, here)):
        target.load_state_dict(through_a_file(source.state_dict()))
        batches.append(next(iter(target)).to(place.env_device))
    return batches


@placings
@both_players
@pytest.mark.parametrize(("task", "asynchronous"), [("fast/tictactoe_v3", False), (TAG, True)])
def test_collectors_and_their_states(placing, task, is_league, asynchronous):
    assert_as_on_cpu(collect, placing, task, is_league, asynchronous)


def collect_turns(place, task, is_league):
    env = place.env(task, max_episode_steps=4)
    player = place.player(env, is_league)
    collector = marlenv.TurnCollector(env, player, frames_per_batch=15, total_frames=45, gamma=0.5, lmbda=0.5)
    first = next(iter(collector))
    collector.load_state_dict(through_a_file(collector.state_dict()))
    return [table for turns, episodes in [first, *collector] for table in (*turns.values(), episodes)]


@placings
@both_players
@pytest.mark.parametrize("task", ["tictactoe_v3", TAG])
def test_turn_collectors(placing, task, is_league):
    assert_as_on_cpu(collect_turns, placing, task, is_league)


def test_a_policy_may_move_between_batches():
    env, expected = ON_CPU.env(FOUR), ON_CPU.env(FOUR)
    league = ON_CPU.league(env)
    batches = iter(Collector(env, league, frames_per_batch=9))
    others = iter(Collector(expected, ON_CPU.league(expected), frames_per_batch=9))
    for device in (DEVICE, CPU, DEVICE):
        league["learner"]["player"].to(device)
        assert_same(next(batches), next(others))


def hold_tournament(place):
    env = place.env("fast/tictactoe_v3")
    result = marlenv.tournament(env, {"one": place.policy(env), "random": None}, episodes=12, seed=0)
    return result.returns.tolist(), result.score.tolist(), repr(result)


@placings
def test_tournaments(placing):
    place = Place(*PLACINGS[placing])
    with place.default:
        result = hold_tournament(place)
    assert result == on_cpu(hold_tournament)


def evaluate_gamblers(seed):
    env = ON_CPU.env("fast/tictactoe_v3")
    return marlenv.evaluate(env, {"player": Gambler().to(DEVICE)}, episodes=9, seed=seed)["length"].tolist()


def face(opponent, seed):
    with AgentEnv("connect_four_v3", "player_1", opponent) as env:
        return repr([env.reset(seed=seed)[0], *(env.step(column)[0] for column in (0, 1))])


def face_gambler(seed):
    return face(Gambler().to(DEVICE), seed)


def face_function_on_default_device(seed):
    with DEVICE:
        return face(lambda agent: agent.set("action", torch.randint(7, (1,))), seed)


@pytest.mark.parametrize("play", [evaluate_gamblers, face_gambler, face_function_on_default_device])
def test_a_seed_covers_the_devices_generator_and_leaves_it_as_it_was(play):
    results = []
    for outer, seed in enumerate((0, 0, 1)):
        torch.manual_seed(outer)
        expected = torch.rand(3, device=DEVICE).tolist()
        torch.manual_seed(outer)
        results.append(play(seed))
        assert torch.rand(3, device=DEVICE).tolist() == expected
    assert results[0] == results[1] != results[2]


@placings
def test_a_recurrent_opponent_of_an_agent_env(placing):
    place = Place(*PLACINGS[placing])
    with place.default:
        seen = face(Player().to(place.policy_device), 0)
    assert seen == face(Player(), 0)


def adapt(place):
    env = TransformedEnv(adapters.to_torchrl(place.env("fast/tictactoe_v3")), StepCounter())
    steps = env.rollout(11, break_when_any_done=False)
    whole_games = env.rollout(11, break_when_any_done=False, break_when_all_done=True)
    given = env.reset()
    assert given["player", "action_mask"].gather(-1, env.full_action_spec.rand()["player", "action"][..., None]).all()
    check_torchrl_specs(env)
    collector = TorchRLCollector(env, adapters.LegalRandomPolicy(env), frames_per_batch=33, total_frames=33)
    assert next(iter(collector))["next", "done"].any()
    return [steps, whole_games]


def drop_in(place):
    results = []
    for task, parallel in (("tictactoe_v3", False), ("rps_v2", True)):
        options = {"use_mask": True, "categorical_actions": parallel, "seed": 0}
        env = adapters.PettingZooEnv(task, parallel, device=place.env_device, **options)
        results.append(env.rollout(6))
        check_torchrl_specs(env)
    return results


def move_adapter(place):
    env = adapters.to_torchrl(place.env("fast/tictactoe_v3", device=place.policy_device)).to(place.env_device)
    return [env.rollout(11, break_when_any_done=False), copy.deepcopy(env).rollout(2)]


@placings
@pytest.mark.parametrize("play", [adapt, drop_in, move_adapter])
def test_torchrl_adapters(placing, play):
    assert_as_on_cpu(play, placing)


class Copier(Gambler):
    """Returns a copy of its input, which has to be compared with what it was shown."""

    def forward(self, group):
        return super().forward(group.clone())


def waits_a_step(env, player, **options):
    """In a first batch of 16 steps, which also pays for starting."""
    batches = iter(Collector(env, player, frames_per_batch=16 * 64, **options))
    with emulated.counting() as events:
        next(batches)
    return events.total() / 16


@pytest.mark.parametrize("asynchronous", [False, True], ids=["in step", "asynchronous"])
@pytest.mark.parametrize(("task", "placing"), [(FOUR, "policy"), (FOUR, "env"), (FOUR, "both"), (TAG, "both")])
def test_a_step_takes_three_copies_and_five_with_a_league(task, placing, asynchronous):
    place = Place(*PLACINGS[placing])
    env = place.env(task, 64, **{"max_cycles": 1} if task == TAG else {})
    assert waits_a_step(env, place.policy(env, kind=Gambler), asynchronous=asynchronous) <= 3
    first_calls = 8 * 2 / 16  # Each opponent's first call is checked, in two copies.
    assert waits_a_step(env, place.league(env, 8, Gambler), asynchronous=asynchronous) - first_calls <= 5


def test_looking_for_changed_inputs_takes_few_copies():
    place = Place(*PLACINGS["both"])
    env = place.env(FOUR, 64)
    assert waits_a_step(env, place.policy(env, kind=Copier)) <= 3
    policy = place.policy(env, kind=Gambler)
    with torch.inference_mode():
        assert waits_a_step(env, policy) <= 3


def test_a_changed_input_is_noticed_on_the_device():
    env = Place(*PLACINGS["both"]).env(FOUR)

    def doubling(group):  # The first board is empty, so it stays the same.
        group["observation", "observation"] = group["observation", "observation"] * 2
        group["value"] = group["mask"].float()
        return group.set("action", group["action_mask"].long().argmax(-1))

    with pytest.raises(ValueError, match="other values"):
        env.rollout(4, {"player": doubling})


def test_a_step_by_hand_takes_three_copies():
    place = Place(*PLACINGS["both"])
    env = place.env(TAG, max_cycles=1)
    given = act(place, place.policy(env), env.reset())
    with emulated.counting() as events:
        env.step_and_maybe_reset(given)
    assert events.total() == 3


@pytest.mark.parametrize("task", [FOUR, TAG])
def test_the_credit_tools_wait_a_few_times_a_call(task):
    env = Place(*PLACINGS["both"]).env(task)
    group = next(iter(env.group_map))
    tools = {
        "EpisodeStats": marlenv.EpisodeStats(),
        "AgentTransitions": marlenv.AgentTransitions(group, gamma=0.5, lmbda=0.5),
        "gae": functools.partial(marlenv.gae, group=group, gamma=0.5, lmbda=0.5, team=task == FOUR),
        "agent_sequences": functools.partial(marlenv.agent_sequences, group=group, length=3),
    }
    for batch in Collector(env, frames_per_batch=48, total_frames=96):
        batch[group, "state_value"] = batch["next", group, "state_value"] = batch["next", group, "reward"]
        for name, tool in tools.items():
            with emulated.counting() as events:
                tool(batch)
            assert events.total() <= 4, name
