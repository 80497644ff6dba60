"""Evaluating without a trace: the games, streams and modes that training needs are set aside, and then put back."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.nn import Module

from marlenv._errors import EnvStateError, MarlEnvError
from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import PolicyLike, policies_in
from marlenv.collect.play.introspection import modules_in
from marlenv.collect.play.stateful import StatefulModules
from marlenv.collect.usage import Bookmark, games_if_possible, usage_of
from marlenv.data.chance.seeds import draw_seed


@contextlib.contextmanager
def eval_mode(policies: list[PolicyLike]) -> Iterator[None]:
    """Have these policies' Modules in eval mode, and then give each its own mode back."""
    modes = [(module, module.training) for module in _modules(policies)]
    try:
        for module, _ in modes:
            _set_mode(module, False)
        yield
    finally:
        for module, training in modes:  # A Module comes before those within it.
            _set_mode(module, training)
        for module, training in modes:  # One that several share was set by each of them.
            module.training = training


@contextlib.contextmanager
def set_aside(driver: Driver, policies: list[PolicyLike], seed: int | None) -> Iterator[int | None]:
    """Give a claimed env over to an evaluation, and yield the seed that it is to play from, if any.

    An env that has a `Collector` gets everything back. Any other gets its streams back, if there is a `seed`.
    """
    pool, usage, ids = driver.pool, usage_of(driver), driver.everyone.ids
    pool.require_idle(ids)
    collectors, episodes, streams = usage.collectors, usage.episodes, usage.streams
    state_keys, has_collector = set(driver.state_keys), bool(collectors)
    bookmark = _bookmark_for([*collectors], driver, policies) if has_collector else Bookmark(pool, None)
    actions, other_infos = pool.sampler.state_dict(), pool.other_infos
    entropy = [usage.evaluations, episodes, *actions["seeds"], *actions["taken"]]
    source = np.random.default_rng(entropy)
    try:
        usage.collectors, usage.evaluations = weakref.WeakSet(), usage.evaluations + 1
        if has_collector and streams is None:
            with contextlib.suppress(EnvStateError):  # Then no state can be taken.
                usage.streams = pool.state_dict()
        # The env's own streams would show the evaluation the very episodes that training plays next.
        yield draw_seed(source) if seed is None and has_collector else seed
    finally:
        usage.collectors, usage.episodes, usage.streams = collectors, episodes, streams
        pool.other_infos = other_infos
        if has_collector and not pool.is_closing:
            driver.state_keys = state_keys
            with _needs_second_env():
                bookmark.put_back()
            pool.book.seed_afresh(ids[~pool.has_game(ids)], [draw_seed(source), *entropy])
        elif seed is not None and not pool.is_closing:
            bookmark.put_back_streams()
            pool.book.seed_afresh(ids, entropy)  # With reseed=False, the envs' own generators were seeded.


def _bookmark_for(collectors: list[Any], driver: Driver, policies: list[PolicyLike]) -> Bookmark:
    """What these collectors need back. It refuses if one that has batches left could not go on."""
    pool, usage = driver.pool, usage_of(driver)
    unfinished = [collector._policy for collector in collectors if not collector._is_finished()]
    trained = {id(module) for module in _modules(unfinished)}
    if (module := StatefulModules(one for one in _modules(policies) if id(one) in trained).transformer) is not None:
        raise EnvStateError(
            f"A {type(module).__name__} keeps the episodes of this env's Collector inside itself, and an evaluation "
            "would overwrite them. Evaluate a copy.deepcopy of the policy."
        )
    with _needs_second_env():
        games = pool.save_games() if unfinished else games_if_possible(pool)
        bookmark = Bookmark(pool, games)
        if games is not None and not pool.layout.env_spec.batched and not usage.replays:
            try:
                bookmark.put_back()
            except MarlEnvError:
                if unfinished:
                    raise
                return Bookmark(pool, None)
            usage.replays = True
    return bookmark


@contextlib.contextmanager
def _needs_second_env() -> Iterator[None]:
    try:
        yield
    except MarlEnvError as error:
        error.args = (
            f"A Collector is using this env, and its games cannot be put back after an evaluation. Evaluate on a "
            f"second env. {error}",
        )
        raise


def _modules(policies: list[PolicyLike]) -> list[Module]:
    parts = (part for policy in policies for part in policies_in(policy))
    return list({id(module): module for part in parts for module in modules_in(part)}.values())


def _set_mode(module: Module, training: bool) -> None:
    if module.training != training:
        with contextlib.suppress(NotImplementedError):  # An exported program has one mode.
            module.train(training)
