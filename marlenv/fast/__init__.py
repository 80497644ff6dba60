"""Twins: stock tasks written again, to give the same data sooner. Ask for one as `"fast/<task>"`.

The module of a twin has an `env` if it is turn-based, or a `parallel_env` if it is not.
"""

TWINS = {
    "chess_v6": "marlenv.fast.chess.game",
    "connect_four_v3": "marlenv.fast.connect_four",
    "go_v6": "marlenv.fast.go.game",
    "hanabi_v5": "marlenv.fast.hanabi.game",
    "leduc_holdem_v4": "marlenv.fast.poker.leduc",
    "pistonball_v6": "marlenv.fast.pistonball",
    "rps_v2": "marlenv.fast.rps",
    "simple_adversary_v3": "marlenv.fast.mpe.simple_adversary",
    "simple_crypto_v3": "marlenv.fast.mpe.simple_crypto",
    "simple_push_v3": "marlenv.fast.mpe.simple_push",
    "simple_reference_v3": "marlenv.fast.mpe.simple_reference",
    "simple_speaker_listener_v4": "marlenv.fast.mpe.simple_speaker_listener",
    "simple_spread_v4": "marlenv.fast.mpe.simple_spread",
    "simple_tag_v4": "marlenv.fast.mpe.simple_tag",
    "simple_v3": "marlenv.fast.mpe.simple",
    "simple_world_comm_v3": "marlenv.fast.mpe.simple_world_comm",
    "texas_holdem_no_limit_v6": "marlenv.fast.poker.no_limit",
    "texas_holdem_v4": "marlenv.fast.poker.limit",
    "tictactoe_v3": "marlenv.fast.tictactoe",
}
"""The tasks that have a twin, and the module of each twin."""

RULES_FROM = {"chess_v6": ("chess", 2, "a mate on the fiftieth move")}
"""For a task whose rules lie in another package: its name, the major release that the twin follows, and what is new."""
