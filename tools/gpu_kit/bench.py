"""Times programs in worker processes, so that a crash or a hang takes only one program with it.

Making inputs, compiling and checking take far longer than timing. So the workers each ready a
program at once, and then time theirs one after another, while the others are idle.
"""

import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from gpu_kit.cases import Timed
from gpu_kit.compiler import Compiler
from gpu_kit.steps import Entry


class Job(NamedTuple):
    program: Timed
    # By name: what compiles the program, or a peer.
    sides: dict[str, Compiler | str]


def _serve(pipe: Connection, device: str, variables: Mapping[str, str]) -> None:
    """Answers a job once it is ready, and then None with its entries."""
    os.environ.update(variables)
    while job := pipe.recv():
        try:
            # Only the workers need PyTorch.
            from gpu_kit.timer import Timer

            timer = Timer(job.program, job.sides, device)
            pipe.send(None)
            pipe.recv()
            pipe.send(timer.measure())
            del timer
        except Exception as error:
            pipe.send(RuntimeError(repr(error)))


class _Worker:
    def __init__(self, device: str, variables: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, device, variables))
        self.process.start()
        theirs.close()

    def answer(self, deadline: float) -> Any:
        if not self.pipe.poll(max(0, deadline - time.monotonic())):
            raise TimeoutError("the worker did not answer in time")
        try:
            reply = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            reply = RuntimeError(f"the worker ended with status {self.process.exitcode}")
        if isinstance(reply, Exception):
            raise reply
        return reply

    def end(self) -> None:
        self.process.kill()
        self.process.join()


class Bench:
    def __init__(
        self, device: str, variables: Mapping[str, str], size: int, timeout: Callable[[], float]
    ) -> None:
        """`timeout` gives the seconds for what starts now: 0 once the kit's time has run out."""
        self._start = functools.partial(_Worker, device, variables)
        self.size, self._timeout = size, timeout
        self._idle: list[_Worker] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()

    def _deadline(self) -> float:
        return time.monotonic() + self._timeout()

    def rounds(self, jobs: Mapping[str, Job]) -> Iterator[dict[str, Job]]:
        unstarted = iter(jobs.items())
        while together := dict(itertools.islice(unstarted, self.size)):
            yield together

    def run(self, jobs: Mapping[str, Job]) -> dict[str, dict[str, Entry]]:
        """Takes a round. Gives entries by job and side, but none for what time cut short."""
        workers = {name: self._idle.pop() if self._idle else self._start() for name in jobs}
        results: dict[str, dict[str, Entry]] = {}
        lost: list[str] = []

        def hear(name: str, deadline: float) -> Any:
            try:
                return workers[name].answer(deadline)
            except (RuntimeError, TimeoutError) as error:
                workers.pop(name).end()
                lost.append(name)
                entry = {"ok": False, "failure": str(error)}
                return dict.fromkeys(jobs[name].sides, entry) if self._timeout() else None

        for name, job in jobs.items():
            workers[name].pipe.send(job)
        deadline = self._deadline()
        for name in jobs:
            if failures := hear(name, deadline):
                results[name] = failures
        for name, worker in list(workers.items()):
            worker.pipe.send(None)
            if entries := hear(name, self._deadline()):
                results[name] = entries
        for name, worker in workers.items():
            # A CUDA error stays with its process.
            if all(entry["ok"] for entry in results[name].values()):
                self._idle.append(worker)
            else:
                worker.end()
        # One side's crash or hang says nothing of the others.
        for name in (name for name in lost if len(jobs[name].sides) > 1):
            program, sides = jobs[name]
            alone = self.run({side: Job(program, {side: sides[side]}) for side in sides})
            results[name] = {side: entries[side] for side, entries in alone.items()}
        return results
