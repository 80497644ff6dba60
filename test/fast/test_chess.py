import random

import chess
import numpy as np
import pytest
from duels import play_both
from pettingzoo.classic.chess import chess_utils
from twins import LONG, prove

from marlenv.fast.chess.board import ACTIONS, BLACK, NOWHERE
from marlenv.fast.chess.moves import legal_moves, play

pytestmark = pytest.mark.slow

GOES_ON, DRAWN, WHITE_WINS, BLACK_WINS = None, [0, 0], [1, -1], [-1, 1]
WHITE_FORFEITS, BLACK_FORFEITS = [-1, 0], [0, -1]


def action_of(move, player):
    """PettingZoo's number for a move."""
    seen = chess_utils.mirror_move(move) if player else move
    file, rank = chess_utils.move_to_coord(seen)
    return (8 * file + rank) * 73 + chess_utils.get_move_plane(seen)


def state_of(board):
    """A python-chess position as the twin's arrays."""
    pieces = np.zeros(64, np.int8)
    for square, piece in board.piece_map().items():
        pieces[square] = piece.piece_type + BLACK * (piece.color == chess.BLACK)
    castling = sum(1 << bit for bit, right in enumerate("KQkq") if right in board.castling_xfen())
    return {"board": pieces, "castling": castling, "clock": board.halfmove_clock}


def ending(moves, fen=None):
    """Play on both. After a `fen`, the first action must be one that the opening position offered too."""
    actions = [action_of(chess.Move.from_uci(move), ply % 2) for ply, move in enumerate(moves.split())]
    set_up = fen and {"chess_v6": {"board": chess.Board(fen)}, "fast/chess_v6": state_of(chess.Board(fen))}
    return play_both("chess_v6", actions, set_up)


def test_it_equals_the_plain_task():
    assert prove("chess_v6", lambda rng: {"screen_height": 80}, rounds=4, steps=60, long_steps=600, slips=0.02) > 3


def perft(board, player, castling, passed, depth, rooms):
    count = legal_moves(board, player, castling, passed, rooms[depth])
    if depth == 1:
        return count
    total = 0
    for action in rooms[depth][:count].tolist():
        after = board.copy()
        total += perft(after, 1 - player, *play(after, player, castling, action), depth - 1, rooms)
    return total


@pytest.mark.parametrize(
    ("fen", "counts"),
    [
        (chess.STARTING_FEN, [20, 400, 8_902, 197_281, 4_865_609]),
        ("r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1", [48, 2_039, 97_862, 4_085_603]),
        ("8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1", [14, 191, 2_812, 43_238, 674_624]),
        ("r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq - 0 1", [6, 264, 9_467, 422_333]),
        ("rnbq1k1r/pp1Pbppp/2p5/8/2B5/8/PPP1NnPP/RNBQK2R w KQ - 1 8", [44, 1_486, 62_379]),
    ],
)
def test_perft_gives_the_published_counts(fen, counts):
    state, rooms = state_of(chess.Board(fen)), np.empty((6, ACTIONS), np.int64)
    depths = range(1, len(counts) + 1)
    assert [perft(state["board"], 0, state["castling"], NOWHERE, depth, rooms) for depth in depths] == counts


ROOKS = "r3k2r/8/8/8/8/8/P7/R3K2R w KQkq - 0 1"


@pytest.mark.parametrize(
    ("moves", "result"),
    [
        pytest.param("e8g8 e1c1", GOES_ON, id="short and long"),
        pytest.param("e8c8 e1g1", GOES_ON, id="long and short"),
        pytest.param("e8e7 a3a4 e7e8 a4a5 e8g8", BLACK_FORFEITS, id="the king has moved"),
        pytest.param("a8b8 h1h2 b8a8 h2h1 e8g8 e1g1", WHITE_FORFEITS, id="the rook has moved"),
        pytest.param("a8b8 h1h2 b8a8 h2h1 a8b8 e1c1", GOES_ON, id="only the other rook has moved"),
        pytest.param("a8a3 h1h8 e8e7 h8h1 a3a1", GOES_ON, id="the rooks are taken"),
        pytest.param("h8f8 e1g1", WHITE_FORFEITS, id="through check"),
        pytest.param("h8g8 e1g1", WHITE_FORFEITS, id="into check"),
        pytest.param("a8a4 h1h2 a4e4 e1c1", WHITE_FORFEITS, id="out of check"),
        pytest.param("a8b8 e1c1", GOES_ON, id="only the rook crosses an attacked square"),
    ],
)
def test_castling(moves, result):
    assert ending(f"a2a3 {moves}", ROOKS) == result


@pytest.mark.parametrize(
    ("fen", "moves", "result"),
    [
        pytest.param(None, "e2e4 a7a5 e4e5 d7d5 e5d6 a5a4 b2b4 a4b3", GOES_ON, id="by both"),
        pytest.param(None, "e2e4 a7a5 e4e5 d7d5 h2h3 h7h6 e5d6", WHITE_FORFEITS, id="too late"),
        pytest.param("8/8/8/8/k2p3R/8/4P3/4K3 w - - 0 1", "e2e4 d4e3", BLACK_FORFEITS, id="both pawns shield the king"),
        pytest.param("3k4/8/8/8/3p4/8/4P3/3RK3 w - - 0 1", "e2e4 d4e3", BLACK_FORFEITS, id="pinned"),
        pytest.param("8/8/1k6/8/3p4/8/4P3/4K1B1 w - - 0 1", "e2e4 d4e3", GOES_ON, id="along the pin"),
        pytest.param("8/8/8/5k2/3p4/8/4P3/4K3 w - - 0 1", "e2e4 d4e3", GOES_ON, id="out of check"),
    ],
)
def test_en_passant(fen, moves, result):
    assert ending(moves, fen) == result


@pytest.mark.parametrize("piece", "nbrq")
@pytest.mark.parametrize("file", "abc")
def test_promotion(file, piece):
    fen = "n1n5/1P6/7k/8/8/6K1/1p5P/N1N5 w - - 0 1"
    assert ending(f"h2h3 b2{file}1{piece} b7{file}8{piece} h6h5", fen) == GOES_ON


SHUFFLE = "g1f3 g8f6 f3g1 f6g8"
TRIANGLES = "a8b8 a1b1 b8a8 b1b2 a8b8 b2a1 b8a8 a1b1 a8b8 b1b2 b8a8 b2a1"
KINGS_SHUFFLE = "d8c8 e1f1 c8d8 f1e1 d8c8 e1f1 c8d8"


@pytest.mark.parametrize(
    ("fen", "moves"),
    [
        pytest.param(None, f"{SHUFFLE} g1f3 g8f6 f3g1", id="one move before the third time"),
        pytest.param(None, f"{SHUFFLE} b1c3 b8c6 c3b1", id="by another path"),
        pytest.param(ROOKS, "a2a3" + " h8h7 h1h2 h7h8 h2h1" * 2 + " h8h7", id="castling rights set positions apart"),
        pytest.param("3k4/8/8/8/3p4/8/4P3/4K3 w - - 0 1", f"e2e4 {KINGS_SHUFFLE} f1e1", id="so does en passant"),
        pytest.param("3k4/8/8/8/3p4/8/4P3/3RK3 w - - 0 1", f"e2e4 {KINGS_SHUFFLE}", id="unless it is illegal"),
        pytest.param(
            "k7/8/8/8/8/8/P7/K7 w - - 0 1",
            f"a2a3 {TRIANGLES} a8b8 a1b1 b8a8",
            id="the same board with the other player to move",
        ),
    ],
)
def test_repetition_draws(fen, moves):
    assert ending(moves, fen) == DRAWN


@pytest.mark.parametrize(
    ("fen", "moves", "result"),
    [
        pytest.param("k7/8/8/8/8/8/4R3/K7 w - - 96 80", "e2e3 a8b8 e3e4", DRAWN, id="one move before the fiftieth"),
        pytest.param("k7/p7/8/8/8/8/4R3/K7 w - - 97 80", "e2e3 a7a6 e3e4", GOES_ON, id="a pawn moves in time"),
        pytest.param("k7/2K4p/8/1N6/8/8/4R3/8 w - - 98 80", "e2e3 h7h6", GOES_ON, id="only a pawn can move"),
        pytest.param("k7/8/1K6/8/8/8/4R3/8 w - - 96 80", "e2e3 a8b8 e3e8", WHITE_WINS, id="mate comes first"),
    ],
)
def test_the_fifty_move_rule(fen, moves, result):
    assert ending(moves, fen) == result


@pytest.mark.parametrize(
    ("last_ranks", "result"),
    [
        pytest.param("k7/8", DRAWN, id="bare kings"),
        pytest.param("kn6/8", DRAWN, id="a knight"),
        pytest.param("kb1b1B2/8", DRAWN, id="bishops on one colour"),
        pytest.param("kb2B3/8", GOES_ON, id="bishops on both colours"),
        pytest.param("kn2N3/8", GOES_ON, id="a knight each"),
        pytest.param("knn5/8", GOES_ON, id="two knights"),
        pytest.param("kn2B3/8", GOES_ON, id="a knight and a bishop"),
        pytest.param("k7/p7", GOES_ON, id="a pawn"),
    ],
)
def test_insufficient_material(last_ranks, result):
    assert ending("e2e3", f"{last_ranks}/8/8/8/8/4K3/8 w - - 0 1") == result


def test_mate_and_stalemate():
    assert ending("f2f3 e7e5 g2g4 d8h4") == BLACK_WINS
    assert ending("e2e4 f7f6 d2d4 g7g5 d1h5") == WHITE_WINS
    stalemate = "e2e3 a7a5 d1h5 a8a6 h5a5 h7h5 h2h4 a6h6 a5c7 f7f6 c7d7 e8f7 d7b7 d8d3 b7b8 d3h7 b8c8 f7g6 c8e6"
    assert ending(stalemate) == DRAWN


def whole_game(seed, weigh):
    """The moves of a game in which `weigh(board, move)` says how likely each is, and how python-chess ends it."""
    board, rng = chess.Board(), random.Random(seed)
    while not (outcome := board.outcome(claim_draw=True)):
        moves = list(board.legal_moves)
        board.push(*rng.choices(moves, [weigh(board, move) for move in moves]))
    return " ".join(move.uci() for move in board.move_stack), outcome.termination


def test_fifty_whole_moves():
    moves, termination = whole_game(0, lambda board, move: 1e-9 if board.is_zeroing(move) else 1)
    assert termination == chess.Termination.FIFTY_MOVES
    assert ending(moves) == DRAWN


@pytest.mark.parametrize("seed", range(4 + LONG // 500))
def test_games_of_players_who_like_to_go_back(seed):
    def weigh(board, move):
        return 30 if any(move.to_square == past.from_square for past in board.move_stack[-2:-7:-2]) else 1

    assert ending(whole_game(seed, weigh)[0]) != GOES_ON
