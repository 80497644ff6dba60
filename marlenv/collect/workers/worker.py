"""A worker's side of a batch: the ordinary `Runner`, over an ordinary `Pool` on the worker's own host."""

import os
import pickle
from dataclasses import dataclass

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from marlenv._errors import WorkerError
from marlenv._warnings import Warner
from marlenv.collect.driver import Driver
from marlenv.collect.play.actor import Builder
from marlenv.collect.play.modes import before_each_call
from marlenv.collect.play.runner import MakeTape, Runner
from marlenv.collect.workers.check import CheckRequest, WorkerCopies
from marlenv.collect.workers.shared_memory import Address, Mappings, Plan, own_forms
from marlenv.collect.workers.tensors import Form, TensorPickler, raw_rows
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.tensors import flatten
from marlenv.data.transfer import CPU
from marlenv.data.values import name_envs
from marlenv.envs.pettingzoo.infos import OtherInfos, shifted
from marlenv.pool.batches import BatchEnd, BatchStart
from marlenv.pool.host import Failure, Host
from marlenv.pool.pool import Pool


@dataclass(frozen=True)
class Orders:
    """What all workers are told of a batch.

    Attributes:
        build: Makes the actor from the policies.
        seed: With a worker's first env, it seeds that worker's torch.
        memory: Where to write the keys of the plan, and the names of all segments, if memory is shared.
    """

    steps: int
    exploration: InteractionType
    build: Builder
    make_tape: MakeTape
    state_keys: set[Key]
    seed: int
    dtype: torch.dtype
    check: CheckRequest
    memory: tuple[Plan, Address, set[str]] | None


@dataclass(frozen=True)
class BatchPart:
    """A worker's part of a batch.

    Attributes:
        keys: The form of each key, and its bytes, unless they lie in the shared memory.
        actor: The pickled rows of its actor.
        report: What the parent's `CopyChecker` needs to know of the copies.
    """

    keys: dict[Key, tuple[Form, Array | None]]
    actor: bytes
    state_keys: set[Key]
    other_infos: OtherInfos
    report: bytes


class WorkerCollector:
    """The `BatchPlayer` of a worker. Its envs fail, and are restarted, as they would be in the parent's pool."""

    def __init__(self, host: Host, envs: range) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)
        self._host, self._envs, self._end = host, envs, BatchEnd()
        self._pool = Pool.on_host(host, envs, Warner(lambda *warning: self._end.warnings.append(warning)))
        self._pool.supervisor.log = lambda message: self._end.restarts.append(message)
        self._driver = Driver(self._pool, host.tasks.tolist(), CPU)
        self._mappings, self._copies = Mappings(), WorkerCopies()
        self._prepared: tuple[Runner, Orders] | None = None

    def prepare(self, parcels: list[bytes], common: Orders, start: BatchStart, actor_rows: bytes) -> None:
        """Load the policies that are new, and put the envs where the parent has them."""
        self._prepared = None
        torch.set_default_dtype(common.dtype)
        try:
            policies = self._copies.load(parcels, common.check)
        except Exception as error:
            error.add_note("A worker could not load its copy of the policy. What that uses must be importable there.")
            raise
        self._pool.book[:] = start.rows
        if start.settings is not None:
            self._pool.settings.follow(start.settings)
        if start.frames is not None:
            self._pool.buffers.current.put(self._driver.everyone.ids, start.frames)
        self._driver.state_keys = set(common.state_keys)
        actor = common.build(self._driver, policies)
        actor.memory[:] = pickle.loads(actor_rows)
        self._prepared = Runner(self._driver, actor, common.make_tape), common

    def play(self) -> BatchEnd | None:
        """Play the batch, unless `prepare` failed."""
        prepared, self._prepared, end = self._prepared, None, self._end
        if prepared is None:
            return None
        try:
            end.result = self._play(*prepared)
        except WorkerError as error:
            end.error = WorkerError(str(error), error.env_ids, error.seed, error.actions)
        except Exception as error:
            ids = np.array(self._envs)
            message = f"The policy failed in the worker of {name_envs(ids).lower()}. {Failure.of(None, error).message}"
            end.error = WorkerError(message, ids)
        end.rows, self._end = self._pool.book[:], BatchEnd()
        return end

    def _play(self, runner: Runner, orders: Orders) -> BatchPart:
        driver, shared, forms = self._driver, self._shared_rows(orders), orders.memory[0].forms if orders.memory else {}
        own = own_forms(driver.layout, orders.steps) if shared else {}
        into = {key: forms[key].tensor(shared[key]).numpy() for key in own if key in shared}
        torch.default_generator.manual_seed(
            int(np.random.SeedSequence([orders.seed, self._envs.start]).generate_state(1)[0])
        )
        runner.restart_finished()
        with torch.no_grad(), set_interaction_type(orders.exploration), self._copies.watched():
            batch = runner.run(orders.steps, until_done=False, into=into)
        keys: dict[Key, tuple[Form, Array | None]] = {}
        for key, tensor in flatten(batch).items():
            form = Form.of(tensor)
            if key not in into and forms.get(key) == form:
                shared[key][...] = raw_rows(tensor)
            keys[key] = form, None if forms.get(key) == form else raw_rows(tensor)
        actor = TensorPickler.dumps(runner.actor.memory[:])
        infos = OtherInfos(shifted(driver.pool.other_infos, envs=self._envs.start))
        with before_each_call(self._show_life):
            return BatchPart(keys, actor, driver.state_keys, infos, self._copies.report(orders.check))

    def _show_life(self, *_: object) -> None:
        """Give each of the check's calls the time of a step."""
        self._host.calls += 1

    def _shared_rows(self, orders: Orders) -> Arrays:
        if orders.memory is None:
            return {}
        plan, address, kept = orders.memory
        rows = plan.rows(self._mappings.find(address, kept))
        return {key: raw[self._envs.start : self._envs.stop] for key, raw in rows.items()}
