"""The twin of simple_crypto: Alice tells Bob a secret, with a key that the eavesdropper Eve does not have."""

from dataclasses import dataclass, field

import numpy as np

from marlenv.data.leaves import Array
from marlenv.fast.particles.physics import Body
from marlenv.fast.particles.views import View
from marlenv.fast.particles.world import Particles
from marlenv.jit import kernel

_EVE, _BOB, _ALICE = _AGENTS = range(3)
_WORDS = 4
_SECRETS = np.eye(2, _WORDS)  # A secret or a key is one of the first two words.


@dataclass(eq=False, repr=False, kw_only=True)
class SimpleCrypto(Particles):
    """Eve pays for the error of her guess. Alice and Bob earn that, less the error of Bob's.

    Attributes:
        secret: `[num_envs]`, the word to guess.
    """

    secret: Array = field(init=False)

    def __post_init__(self) -> None:
        eve = View(_EVE).message(_ALICE, _WORDS)
        bob = View(_BOB).blank(_WORDS).message(_ALICE, _WORDS)
        alice = View(_ALICE).blank(_WORDS).blank(_WORDS)
        (self._bobs_key,), (self._alices_secret, self._alices_key) = bob.blanks, alice.blanks
        agents = dict.fromkeys(["eve_0", "bob_0", "alice_0"], Body())
        self._declare(agents, [Body()] * 2, [eve, bob, alice], speakers=_AGENTS, words=_WORDS, arrays={"secret": 0})

    def _set_up(self, ids: Array) -> None:
        self.secret[ids] = secret = self._choose(ids, len(_SECRETS))
        key = _SECRETS[self._choose(ids, len(_SECRETS))]
        super()._set_up(ids)  # Nobody sees the positions, but mpe2 draws them.
        self.observation[ids, _ALICE, self._alices_secret] = _SECRETS[secret]
        self.observation[ids, _ALICE, self._alices_key] = self.observation[ids, _BOB, self._bobs_key] = key

    def _pay(self, ids: Array) -> None:
        _pay(ids, self.message, self.secret, self.reward)


@kernel
def _error(guess: Array, secret: int) -> float:
    """The squared error of a guess. In mpe2, a guess of all zeros has none."""
    error, silent = 0.0, True
    for word in range(_WORDS):
        miss = np.float64(guess[word]) - (word == secret)
        error += miss * miss
        silent &= guess[word] == 0
    return 0.0 if silent else error


@kernel
def _pay(ids: Array, message: Array, secret: Array, reward: Array) -> None:
    for env in ids:
        eves_error = _error(message[env, _EVE], secret[env])
        reward[env, _EVE] = -eves_error
        reward[env, _BOB] = reward[env, _ALICE] = eves_error - _error(message[env, _BOB], secret[env])


parallel_env = SimpleCrypto
