from twins import prove


def test_it_equals_the_plain_task():
    assert (
        prove("connect_four_v3", lambda rng: {"screen_scaling": 2}, rounds=8, steps=50, long_steps=200, slips=0.5) > 30
    )
