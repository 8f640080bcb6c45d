"""Environments in worker processes, several to a worker. None is ever made in the parent."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import random
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch

from rl.common.tree import Array
from rl.common.validation import require
from rl.envs.vector.base import LaneVecEnv, Origin, Outcome, Ownership, Start
from rl.envs.vector.local import LocalVecEnv, require_same_spaces
from rl.envs.wrappers.legacy import as_gymnasium
from rl.errors import EnvError, UsageError

STARTUP_SECONDS = 120.0  # a spawned worker imports torch before it can answer
CLOSE_SECONDS = 3.0


class WorkerVecEnv(LaneVecEnv):
    def __init__(
        self, factories: Sequence[Callable[[], Any]], workers: int, start_method: str | None, timeout: float
    ) -> None:
        require(workers <= len(factories), f"workers ({workers}) can't be more than num_envs ({len(factories)})")
        methods = multiprocessing.get_all_start_methods()
        start_method = start_method or ("fork" if sys.platform == "linux" else "spawn")
        require(start_method in methods, f"start_method must be one of {', '.join(methods)}")
        context: Any = multiprocessing.get_context(start_method)
        self._timeout = timeout
        self._groups: list[list[int]] = [part.tolist() for part in np.array_split(range(len(factories)), workers)]
        self._pipes: list[Connection] = []
        self.processes: list[Any] = []
        # Runs at exit before multiprocessing joins its children, which would wait for ever.
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._pipes, self.processes), exitpriority=10)
        self._lock = threading.Lock()  # a background learner asks for hindsight rewards while the actor steps
        with self._conversation():
            for lanes in self._groups:
                pipe, worker_pipe = context.Pipe()
                self._pipes.append(pipe)
                own: Any = [factories[lane] for lane in lanes]
                arguments = (own, self._pipes) if start_method == "fork" else (cloudpickle.dumps(own), [])
                process = context.Process(target=_serve, args=(worker_pipe, *arguments))
                process.start()
                self.processes.append(process)
                worker_pipe.close()
            properties = [self._receive(worker, max(timeout, STARTUP_SECONDS)) for worker in range(workers)]
            require_same_spaces(properties)
        super().__init__(len(factories), properties[0], [Ownership()])

    def begin(self, origins: Mapping[int, Origin]) -> list[tuple[int, Start]]:
        return list(self._scatter("begin", origins).items())

    def advance(self, lanes: Sequence[int], actions: Any) -> list[Outcome]:
        outcomes = self._scatter("advance", {lane: actions[lane] for lane in lanes})
        return [outcomes[lane] for lane in lanes]

    def call_first(self, method: str, *args: Any) -> Any:
        return self._scatter("call", {0: (method, *args)})[0]

    def call_each(self, lanes: Sequence[int], method: str) -> list[Any]:
        answers = self._scatter("call_each", dict.fromkeys(lanes, method))
        return [answers[lane] for lane in lanes]

    def run_beside_first(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._scatter("run", {0: (function, *args)})[0]

    def get_images(self) -> list[Array | None]:
        return list(self._scatter("render", dict.fromkeys(range(self.num_envs))).values())

    def first_image(self) -> Array | None:
        frame: Array | None = self._scatter("render_first", {0: None})[0]
        return frame

    def close_extras(self, **kwargs: Any) -> None:
        self._stop()

    @contextlib.contextmanager
    def _conversation(self) -> Iterator[None]:
        with self._lock:
            if not self._stop.still_active():
                raise EnvError("the worker processes have stopped: make the environment again")
            try:
                yield
            except BaseException:
                self._stop()  # the other workers' answers are now out of step
                raise

    def _scatter(self, command: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Run `command` for each lane in `arguments`, in all workers at once."""
        asked = {}
        answers: dict[int, Any] = {}
        with self._conversation():
            for worker, group in enumerate(self._groups):
                if lanes := [lane for lane in group if lane in arguments]:
                    asked[worker] = lanes
                    with contextlib.suppress(OSError):  # a dead worker is reported when its answer is read
                        self._pipes[worker].send((command, {lane - group[0]: arguments[lane] for lane in lanes}))
            for worker, lanes in asked.items():
                answers.update(zip(lanes, map(pickle.loads, self._receive(worker, self._timeout)), strict=True))
        return answers

    def _receive(self, worker: int, timeout: float) -> Any:
        pipe, process = self._pipes[worker], self.processes[worker]
        deadline = time.monotonic() + timeout
        try:
            # A dead worker's own children may hold its pipe open.
            while not pipe.poll(min(timeout, 0.5)):
                if not process.is_alive():
                    raise EOFError
                if time.monotonic() > deadline:
                    raise EnvError(
                        f"{self._name(worker)} gave no answer in {timeout:g} s: mend it, or raise the timeout"
                    )
            failure, answer = pipe.recv()
        except (EOFError, OSError):
            process.join(1.0)
            raise EnvError(f"{self._name(worker)} died with exit code {process.exitcode}") from None
        if failure:
            kind, summary, trace = failure
            error = kind(summary if kind is UsageError else f"{self._name(worker)} raised {summary}")
            error.add_note(trace)
            raise error
        return answer

    def _name(self, worker: int) -> str:
        return f"worker {worker} (environments {', '.join(map(str, self._groups[worker]))})"


def _stop(pipes: list[Connection], processes: list[Any]) -> None:
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.send(None)
        pipe.close()
    deadline = time.monotonic() + CLOSE_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _serve(pipe: Connection, factories: Any, inherited_pipes: list[Connection]) -> None:
    for inherited in inherited_pipes:
        inherited.close()  # or this worker would never see its parent die
    # Signals to the process group are the parent's to handle: it saves, then closes the workers.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_end_with_parent, args=[os.getppid()], name="parent watch", daemon=True).start()
    torch.set_num_threads(1)
    _seed_global_generators(secrets.randbits(32))  # forked workers would all share the parent's
    with contextlib.ExitStack() as cleanup:
        try:
            envs = []
            for factory in pickle.loads(factories) if isinstance(factories, bytes) else factories:
                envs.append(as_gymnasium(factory()))
                cleanup.callback(envs[-1].close)
            local = LocalVecEnv(envs, owned=[])
            pipe.send((None, local.properties))
            while request := _next_request(pipe):
                pipe.send((None, [pickle.dumps(answer) for answer in _run(local, *request)]))
        except (Exception, SystemExit) as error:
            # Sent as text, because the exception itself may not survive pickling.
            is_usage = isinstance(error, UsageError)
            summary = str(error) if is_usage else f"{type(error).__name__}: {error}"
            with contextlib.suppress(OSError):
                pipe.send(((UsageError if is_usage else EnvError, summary, traceback.format_exc()), None))


def _end_with_parent(parent_id: int) -> None:
    """An idle worker sees its pipe close. This ends one that is stuck in its environment."""
    parent = multiprocessing.parent_process()
    assert parent
    while parent.is_alive() and os.getppid() == parent_id:  # the parent's other forks can keep it seeming alive
        parent.join(0.5)
    time.sleep(CLOSE_SECONDS)
    os._exit(1)


def _seed_global_generators(seed: int) -> None:
    """For environments that draw from them."""
    np.random.seed(seed % 2**32)
    random.seed(seed)
    torch.default_generator.manual_seed(seed % 2**63)


def _next_request(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        return None


def _run(env: LocalVecEnv, command: str, arguments: dict[int, Any]) -> Iterator[Any]:
    if command == "advance":
        yield from env.advance(list(arguments), arguments)
    elif command == "begin":
        if isinstance(seed := next(iter(arguments.values())), int):
            _seed_global_generators(seed)
        yield from (start for _, start in env.begin(arguments))
    elif command == "call":
        yield env.call_first(*arguments[0])
    elif command == "call_each":
        yield from env.call_each(list(arguments), next(iter(arguments.values())))
    elif command == "run":
        yield env.run_beside_first(*arguments[0])
    elif command == "render_first":
        yield env.first_image()
    else:
        yield from env.get_images()
