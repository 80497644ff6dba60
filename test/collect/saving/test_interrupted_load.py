"""Ctrl-C inside `load_state_dict`, after which a user loads again."""

import contextlib
import itertools

import pytest
import torch
from helpers import assert_same
from interrupts import interrupt_before

from marlenv import Collector, League, VectorEnv

pytestmark = pytest.mark.slow

PLACES = 100  # Every line would take many minutes.


class Counter(torch.nn.Module):
    """Plays a legal move that depends on how many turns it has had in this game."""

    def forward(self, players):
        turns = players.get("turns", torch.zeros(len(players), 1))
        players["next", "turns"] = turns + 1
        return players.set("action", (players["action_mask"] * (1 + (torch.arange(9) + turns) % 9)).argmax(-1))


def test_a_leagues_state_loads_after_a_load_that_was_broken_off():
    league = League(Counter(), seed=0)
    league.freeze("first")
    league.freeze("second")
    with VectorEnv("fast/tictactoe_v3", 4, seed=0) as env:
        collector = Collector(env, league, frames_per_batch=12)
        next(iter(collector))
        league.remove("first")
        state = collector.state_dict()
        expected = next(iter(collector))
        assert expected["player", "league", "policy"].unique().tolist() == [0, 1, 2]
        assert expected["player", "turns"].any()

        def is_broken_off(line):
            with contextlib.suppress(KeyboardInterrupt), interrupt_before(line):
                collector.load_state_dict(state)
                return False
            collector.load_state_dict(state)
            assert_same(next(iter(collector)), expected)
            return True

        end = next(line for line in itertools.count(500, 500) if not is_broken_off(line))
        assert sum(map(is_broken_off, range(0, end, end // PLACES))) > PLACES / 2
    assert end > 500
