"""The released names, arguments and flags. A line of `public_api.txt` goes only with a step in docs/upgrading.md."""

import contextlib
import enum
import inspect
import io
import re

from helpers import ROOT, run_python

import marlenv
import marlenv.interop.gymnasium
import marlenv.interop.torchrl
import marlenv.jit
from marlenv.cli.main import main


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(name, kind):
    """What marlenv itself gives a class."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "marlenv"]
    for member in sorted({member for base in ours for member in vars(base)}):
        value = inspect.getattr_static(kind, member)
        if member[0] != "_" or member in ("__call__", "__enter__", "__getitem__", "__iter__", "__len__"):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def surface():
    for module in (marlenv, marlenv.jit, marlenv.interop.gymnasium, marlenv.interop.torchrl):
        for short in module.__all__:
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            if isinstance(thing, enum.EnumType):
                yield from (f"{name}.{member}" for member in thing.__members__)
            elif isinstance(thing, type):
                yield name + ("" if thing in (marlenv.EnvBase, marlenv.MarlEnvError) else signature(thing.__init__))
                yield from members(name, thing)
            else:
                yield name + signature(thing)
    spec = marlenv.PettingZooEnv("tictactoe_v3").action_spec
    yield from members("composite spec", type(spec))
    yield from members("spec", type(spec["player", "action"]))
    for command in ("list", "rollout", "check"):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        yield from (f"marlenv {command} {flag}" for flag in sorted(set(re.findall(r"--\w+", text.getvalue()))))


def test_the_public_api_is_the_released_one():
    assert list(surface()) == (ROOT / "test/public_api.txt").read_text().splitlines()


def test_type_checkers_see_the_names_that_load_on_first_use():
    source = (ROOT / "marlenv/__init__.py").read_text()
    imported = ", ".join(re.findall(r"^    from marlenv\S+ import (.+)$", source, re.M))
    assert sorted(imported.split(", ")) == sorted(marlenv.__all__)
    assert run_python("-c", "import marlenv; print(*dir(marlenv))").stdout.split() == sorted(
        [*marlenv.__all__, "__version__"]
    )
