"""Choosing among the legal values by the softmax of their logits."""

import numpy as np

from marlenv.data.leaves import Array


def choose(logits: Array, legal: Array, noise: Array) -> tuple[Array, Array]:
    """A legal value for each row, and its log-probability. Both are worked out in float64.

    The log-probability is NaN if a legal logit is NaN or infinity, or if all are minus infinity. The value is then the
    first legal one.

    Args:
        logits: `[rows, values]`, in float64. Those of illegal values may be anything.
        legal: Flags of that shape, with at least one set in each row.
        noise: A number from [0, 1) for each row, which picks from the cumulative probabilities. If there are no numbers
            at all, each row gets the first of its best values.
    """
    starts = np.arange(0, logits.size, logits.shape[1])
    shifted = np.where(legal, logits, -np.inf)
    chosen = shifted.argmax(1)  # That of a NaN, if there is one.
    with np.errstate(all="ignore"):
        shifted -= shifted.take(starts + chosen)[:, None]
        sums = np.exp(shifted).cumsum(1)
        totals = sums[:, -1]
        if len(noise):
            chosen = (sums > (noise * totals)[:, None]).argmax(1)
        log_probs = shifted.take(starts + chosen) - np.log(totals)
    if np.count_nonzero(faulty := np.isnan(totals)):
        chosen[faulty] = legal[faulty].argmax(1)
    return chosen, log_probs
