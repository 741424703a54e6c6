"""Compiling ahead of need: the process that `background.py` starts. It never opens a GPU."""

from __future__ import annotations

import itertools
import os
import pickle
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from filelock import FileLock

from gemm.contract import cache_folder
from gemm_kit import in_processes
from gemm_nvidia_common import nvrtc

#: Of one catalogue. The rest are so unlikely that they can wait for a call.
_MOST_KERNELS = 256

Compilation = Callable[[], object]


def serve(cores: int) -> None:
    """Until nothing is left to do. A kernel that fails is left to the call that needs it."""
    try:
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(requests,), daemon=True).start()
        requests.put(requests.get())  # there is always a first
        nvrtc.version()  # which loads it once for them all
        # Ranks that share a cache take turns, and the later ones find most of their work done.
        with FileLock(cache_folder() / "background.lock"):
            for _ in in_processes(_Catalogues(requests).next_kernel, cores):
                pass
    finally:
        os._exit(0)


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """Until the parent has gone, or has sent what cannot be read here."""
    try:
        # A forked process closes `sys.stdin`, and would wait for ever for the lock that a read of it holds.
        with open(sys.stdin.fileno(), "rb", closefd=False) as pipe:
            while True:
                requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


class _Catalogues:
    """Those that have been asked for. They take turns, the newest first."""

    def __init__(self, requests: queue.SimpleQueue[Any]) -> None:
        self._requests = requests
        self._unfinished: deque[Iterator[Compilation]] = deque()
        self._seen: set[Compilation] = set()

    def next_kernel(self) -> Compilation | None:
        while not self._requests.empty():
            backend, spec, sheet = self._requests.get()
            catalogue = itertools.islice(backend.catalogue(spec, sheet), _MOST_KERNELS)
            self._seen.update(itertools.islice(catalogue, 1))  # which the parent is compiling
            self._unfinished.appendleft(catalogue)
        while self._unfinished:
            if compilation := next((one for one in self._unfinished[0] if one not in self._seen), None):
                self._unfinished.rotate(-1)
                self._seen.add(compilation)
                return compilation
            self._unfinished.popleft()
        return None
