"""`read_settings`: the `NAME=VALUE` words of a command line."""

import ast
import math
import re
from collections.abc import Iterable
from typing import Any

from gymnasium import spaces

from marlenv._errors import ArgumentError
from marlenv.data.options import MarlGroupMapType

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null")),
    **dict.fromkeys(("inf", "infinity"), math.inf),
    "nan": math.nan,
}
_NAMES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (bool, int, float, spaces.Box, spaces.Discrete, spaces.Text)},
    **MarlGroupMapType.__members__,
}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def read_settings(words: Iterable[str]) -> dict[str, Any]:
    """Read `NAME=VALUE` words as the `marlenv` command does, into keywords for `PettingZooEnv` or `VectorEnv`.

    It lets a script of your own take the same arguments: `read_settings(["N=3", "observe=acting"])` gives
    `{"N": 3, "observe": "acting"}`. A value is evaluated as Python, so pass only words that you would run.

    `true`, `yes`, `on`, their opposites, `none`, `null`, `inf` and `nan` may be in any case. `10,000` is a number, but
    `1,500` is refused, since it could be a pair. What is no Python expression is a string.
    """
    settings = {}
    for word in words:
        name, equals, source = word.partition("=")
        if not equals or not name.isidentifier():
            raise ArgumentError(f"Cannot read {word!r}. Give task arguments as NAME=VALUE, such as n_pistons=5.")
        if name in settings:
            raise ArgumentError(f"{name} is given twice. Give it once.")
        if name == "task":
            raise ArgumentError(f"The name 'task' is taken. Pass it on with \"task_kwargs={{'task': {source!r}}}\".")
        settings[name] = _value(name, source)
    return settings


def _value(name: str, source: str) -> Any:
    """A number with commas, a Python expression that may use everyday words, or failing those a string."""
    if _THOUSANDS.fullmatch(source):
        digits = source.replace(",", "")
        if ",0" not in source:  # Nobody writes a tuple's items with leading zeros.
            raise ArgumentError(f"{name}={source} could be one number or several. Write {digits} or ({source}).")
        source = digits
    try:
        nodes = list(ast.walk(ast.parse(source.strip(), mode="eval")))
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        words = {word: _WORDS[word.lower()] for word in used if word.lower() in _WORDS}
        if words and any(isinstance(node, ast.BinOp) for node in nodes):
            return source  # "on-off" is no subtraction.
        return eval(source, {"__builtins__": {}}, _NAMES | words)
    except Exception:
        return source
