"""Sharing a list of work between the calling thread and some helper threads.

`concurrent.futures` does not suit a library's own calls. It takes no work once the main thread has ended, and
its threads go on working after a Ctrl-C, on memory that the caller then frees.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Generic, TypeVar

from gemm.contract import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 32


def core_count() -> int:
    """The cores that this process may use. Python has this as `os.process_cpu_count` only from 3.13."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    threads: int = _MOST_THREADS,
    activity: str | None = None,
) -> list[Result]:
    """Each item's result, in order. However the call ends, no thread is still inside `work`.

    It uses at most so many `threads`, and reports its progress if the `activity` has a name.
    """
    job = _Job(work, items)
    report = progress.get() if activity else None
    try:
        if job.size > 1:
            _helpers(os.getpid()).ask(job.help, min(threads, job.size) - 1)
        while job.do_one():
            if activity and report and (done := len(job.results)) < job.size:
                report(activity, done, job.size)
        job.stop()
    except BaseException:
        job.stop()
        raise
    if job.errors:
        raise job.errors.pop(0)
    if activity and report and job.size:
        report(activity, job.size, job.size)
    return [job.results.pop(index) for index in range(job.size)]


class _Job(Generic[Item, Result]):
    """The caller works too, so the job ends even if no helper ever comes."""

    def __init__(self, work: Callable[[Item], Result], items: Iterable[Item]) -> None:
        self._work, self._pending = work, deque(enumerate(items))
        #: Each helper adds a lock before it takes an item, and holds it until it has finished.
        self._busy: list[threading.Lock] = []
        self.size = len(self._pending)
        self.results: dict[int, Result] = {}
        self.errors: list[BaseException] = []

    def do_one(self) -> bool:
        try:
            index, item = self._pending.popleft()
        except IndexError:
            return False
        self.results[index] = self._work(item)
        return True

    def help(self) -> None:
        with (busy := threading.Lock()):
            self._busy.append(busy)
            try:
                while self.do_one():
                    pass
            except BaseException as error:
                self.errors.append(error)
                self._pending.clear()

    def stop(self) -> None:
        """Drop the items that nobody has begun, and wait for the others, through any number of Ctrl-Cs."""
        try:
            self._pending.clear()
            for busy in self._busy:
                with busy:
                    pass
        except BaseException:
            self.stop()
            raise


class _Helpers:
    """A thread for each core but the caller's. They are idle between calls, so an exit need not wait."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._count = 0
        # While Python exits, it refuses to start a thread, or before 3.12, waits for it for ever.
        with contextlib.suppress(RuntimeError):
            while self._count < min(core_count(), _MOST_THREADS) - 1 and not sys.is_finalizing():
                threading.Thread(target=self._serve, name="gemm-helper", daemon=True).start()
                self._count += 1

    def ask(self, request: Callable[[], None], most: int) -> None:
        for _ in range(min(most, self._count)):
            self._requests.put(request)

    def _serve(self) -> None:
        while True:
            self._requests.get()()


@functools.cache
def _helpers(process: int) -> _Helpers:
    """Each process has its own, since a forked child has none of its parent's threads."""
    return _Helpers()
