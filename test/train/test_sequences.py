"""Recurrent networks, run along `agent_sequences`, give the outputs that were collected."""

import pytest
import torch
from envs import knockout
from helpers import assert_same, refused
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from marlenv import AgentTransitions, Collector, PettingZooEnv, VectorEnv, agent_sequences


def second_batch(network):
    """Tic-tac-toe from the middle of games on. `network` reads `"board"` and writes `"output"`."""

    def policy(players):
        players["board"] = players["observation", "observation"].flatten(-3).float()
        network(players)
        return players.set("action", (torch.rand(players["action_mask"].shape) + players["action_mask"]).argmax(-1))

    torch.manual_seed(0)
    env = VectorEnv("tictactoe_v3", 6, seed=0)
    return list(Collector(env, {"player": policy}, frames_per_batch=6 * 13, total_frames=12 * 13))[1]


@pytest.mark.parametrize("length", [1, 3, 8])
def test_a_plain_gru(length):
    gru = torch.nn.GRU(18, 5, batch_first=True)

    def network(players):
        hidden = players.get("hidden", torch.zeros(*players.shape, 5))
        output, _ = gru(players["board"].reshape(-1, 1, 18), hidden.reshape(1, -1, 5))
        players["output"] = players["next", "hidden"] = output.reshape(hidden.shape)

    batch = second_batch(network)
    sequences = agent_sequences(batch, "player", length)
    output, _ = gru(sequences["board"], sequences["hidden"][None, :, 0])
    filled = sequences["filled"]
    torch.testing.assert_close(output[filled], sequences["output"][filled])
    assert filled.sum() == batch["player", "mask"].sum()
    assert sequences["action_mask"][~filled].all()


@pytest.mark.parametrize("length", [1, 3, 8])
@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
def test_torchrls_modules_in_recurrent_mode(kind, length):
    module = kind(input_size=18, hidden_size=5, num_layers=2, in_key="board", out_key="output")

    def network(players):
        inputs = players.copy().set("is_init", torch.zeros(*players.shape, 1, dtype=torch.bool))
        players.update(module(inputs).select(*module.out_keys))

    sequences = agent_sequences(second_batch(network), "player", length)
    with set_recurrent_mode(True):
        output = module(sequences.exclude("output"))["output"]
    filled = sequences["filled"]
    torch.testing.assert_close(output[filled], sequences["output"][filled])


def test_a_group_that_never_acts_has_no_sequences():
    data = PettingZooEnv(knockout, group_map={"in": ["p_0", "p_1"], "out": ["p_2"]}).rollout(9)
    assert agent_sequences(data, "out", 4).shape == (0, 4)


def test_a_key_that_sequences_need_for_themselves_is_refused():
    data = PettingZooEnv(knockout).rollout(9)
    with refused(ValueError, "'filled'", "Rename"):
        agent_sequences(data.set(("p", "filled"), data["p", "mask"]), "p", 4)


@pytest.mark.parametrize("length", [10**11, 10**30])
def test_a_length_that_cannot_fit_in_memory_is_refused(length):
    with refused(MemoryError, f"length={length:,}", "GB"):
        agent_sequences(PettingZooEnv("tictactoe_v3", seed=0).rollout(3), "player", length)


@pytest.mark.parametrize("reseed", [True, False])
@pytest.mark.parametrize("length", [2, 8])
def test_turns_give_the_sequences_that_their_steps_give(reseed, length):
    data = VectorEnv("leduc_holdem_v4", 3, seed=0, reseed=reseed).rollout(40, break_when_any_done=False)
    transitions = AgentTransitions("player")
    turns = torch.cat([transitions(piece) for piece in data.split(3, 1)])
    data["player", "mask"][:, -1] &= data["next", "done"][:, -1]  # Those turns are still open.
    expected, found = agent_sequences(data, "player", length), agent_sequences(turns, length=length)
    assert_same(found.select(*expected.keys()), expected)
    assert found["next", "reward"].abs().sum() == turns["next", "reward"].abs().sum() > 0
    assert found["next", "action_mask"][~found["filled"]].all()
    assert agent_sequences(turns[:0], length=length).shape == (0, length)


def test_turns_that_are_shuffled_or_no_turns_are_refused():
    data = PettingZooEnv("tictactoe_v3", seed=0).rollout(9)
    turns = AgentTransitions("player")(data)
    with refused(ValueError, "not in order"):
        agent_sequences(turns[[2, 1, 0, 3, 4]], length=4)
    with refused(ValueError, "name its group"):
        agent_sequences(data, length=4)
    with refused(ValueError, "length=8"):
        agent_sequences(turns, 4)
