"""Arrays of env ids."""

import numpy as np

from marlenv.data.selection import same_ids


def test_ids_are_compared_by_value_whatever_their_dtype():
    assert same_ids(np.array([0, 1, 2], np.int32), np.array([0, 1, 2], np.int64))
    assert not same_ids(np.array([0, 1], np.int32), np.array([2**32], np.int64))
    assert not same_ids(np.array([0, 1]), np.array([1, 0]))
