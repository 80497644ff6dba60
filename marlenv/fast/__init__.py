"""Twins: stock tasks written again, to give the same data sooner. Ask for one as `"fast/<task>"`.

The module of a twin is named for its task, and has an `env` if it is turn-based or a `parallel_env` if it is not.
"""

TWINS = (
    "chess_v6",
    "connect_four_v3",
    "go_v6",
    "pistonball_v6",
    "simple_adversary_v3",
    "simple_crypto_v3",
    "simple_push_v3",
    "simple_reference_v3",
    "simple_speaker_listener_v4",
    "simple_spread_v4",
    "simple_tag_v4",
    "simple_v3",
    "simple_world_comm_v3",
    "tictactoe_v3",
)
"""The tasks that have a twin."""
