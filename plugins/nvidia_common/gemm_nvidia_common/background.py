"""Compiling ahead of need: the caller's side. `background_worker.py` is the other.

The work goes to a process of its own, so it takes no turns with the caller's interpreter, and has no thread
inside NVRTC when the caller forks or exits. It only fills the cache on disk. The caller never waits for it,
and compiles for itself whatever it does not find there, so nothing that goes wrong here needs reporting.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path

from gemm import Spec
from gemm.contract import Backend, Device, cache_folder
from gemm_kit import usable_cores

#: Turns it off.
VARIABLE = "GEMM_COMPILE_AHEAD"
_OFF = ("off", "none", "no", "false", "0")

#: The child takes this process's import path, and gives way to it before it imports anything.
_START = """
import os, sys
if hasattr(os, "nice"):
    os.nice(19)
cores, sys.path[:] = int(sys.argv[1]), sys.argv[2:]
from gemm_nvidia_common.background_worker import serve
serve(cores)
"""
_POLL_SECONDS = 0.5


def is_wanted() -> bool:
    is_off = os.environ.get(VARIABLE, "").strip().lower() in _OFF
    is_frozen = getattr(sys, "frozen", False)  # then sys.executable is the application, and no Python
    return not (is_off or is_frozen) and spare_cores() > 0 and _is_writable(cache_folder())


def spare_cores() -> int:
    """All but the caller's."""
    return usable_cores() - 1


def compile_catalogue(backend: Backend, spec: Spec, sheet: Device) -> None:
    """Start on `backend.catalogue(spec, sheet)`, but for its first kernel, and return at once."""
    global _worker
    try:
        request = pickle.dumps((backend, spec, sheet))
    except Exception:  # a backend need not be fit for another process
        return
    # From 3.12, Python starts no thread while it exits.
    with _starting, contextlib.suppress(OSError, RuntimeError):
        if not (_worker and _worker.is_running):
            _worker = _Worker()
        _worker.ask(_layer(backend, spec, sheet), request)


def is_news(backend: Backend, spec: Spec, device: Device) -> bool:
    """Whether a worker is at work, and has not heard of this layer."""
    worker = _worker
    return bool(worker and _layer(backend, spec, device) not in worker.asked and worker.is_running)


def _layer(backend: Backend, spec: Spec, device: Device) -> object:
    orders = (spec.a.layout.order, spec.d.layout.order)
    return type(backend), device.description, spec.b, orders, spec.formats, spec.features


class _Worker:
    """The process ends when it has nothing left to do, or when its input closes, as it does at our exit."""

    def __init__(self) -> None:
        self.asked: set[object] = set()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        settings = {"GEMM_CACHE_DIR": str(cache_folder().absolute()), "OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [sys.executable or "", "-c", _START, str(spare_cores()), *map(str, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
            creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
        )
        threading.Thread(target=self._feed, name="gemm-background", daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def ask(self, layer: object, request: bytes) -> None:
        if layer not in self.asked:
            self.asked.add(layer)
            self._requests.put(request)

    def _feed(self) -> None:
        """A starved process may leave the pipe full, so the caller never writes to it."""
        assert self.process.stdin
        if hasattr(signal, "pthread_sigmask"):  # a program may have asked to be ended by a broken pipe
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        with contextlib.suppress(OSError), self.process:
            while self.is_running:
                with contextlib.suppress(queue.Empty):
                    self.process.stdin.write(self._requests.get(timeout=_POLL_SECONDS))


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _disown() -> None:
    """A forked child must not keep its parent's worker alive, and starts its own if it needs one."""
    global _worker, _starting
    if _worker and _worker.process.stdin:
        _worker.process.stdin.close()
    _worker, _starting = None, threading.Lock()


_worker: _Worker | None = None
_starting = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
