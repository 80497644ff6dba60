import pytest
from duels import play_both
from twins import prove


@pytest.mark.slow
def test_it_equals_the_plain_task():
    ended = prove("connect_four_v3", lambda rng: {"screen_scaling": 2}, rounds=8, steps=50, long_steps=200, slips=0.5)
    assert ended > 30


@pytest.mark.parametrize(
    ("columns", "rewards"),
    [
        pytest.param("3344556", [1, -1], id="a row"),
        pytest.param("06160616", [-1, 1], id="a column"),
        pytest.param("01122323363", [1, -1], id="a rising diagonal"),
        pytest.param("65544343303", [1, -1], id="a falling diagonal"),
        pytest.param("5566041", None, id="no line goes round the side"),
        pytest.param("361313645534311043046626105524515600224220", [0, 0], id="a draw"),
        pytest.param("655061355543144051241204266231016324300362", [-1, 1], id="a win on the last square"),
        pytest.param("2222222", [-1, 0], id="a full column"),
    ],
)
def test_endings(columns, rewards):
    assert play_both("connect_four_v3", [int(column) for column in columns]) == rewards
