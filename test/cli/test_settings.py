"""`read_settings`, as a user's script calls it. The command's own tests cover the forms of a value."""

import pytest

from marlenv import MarlEnvError, read_settings


def test_words_become_keywords():
    words = ["N=3", "observe=acting", "continuous_actions=true", "size=(2, 3)"]
    assert read_settings(words) == {"N": 3, "observe": "acting", "continuous_actions": True, "size": (2, 3)}


def test_a_word_without_a_name_is_refused():
    with pytest.raises(MarlEnvError, match="NAME=VALUE"):
        read_settings(["3"])
