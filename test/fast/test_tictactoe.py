from twins import prove


def test_it_equals_the_plain_task():
    assert prove("tictactoe_v3", lambda rng: {"screen_height": 8}, rounds=8, steps=30, long_steps=100) > 50
