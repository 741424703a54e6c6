"""A process in which a backend runs, so that its crash or hang does not take the caller along."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any

from gemm.errors import GemmError

#: The child takes this process's import path, and so never the current folder by accident.
_START = "import sys; sys.path[:] = sys.argv[1:]; from gemm.plumbing.worker import serve; serve()"
_LOG_TAIL_BYTES = 2000
_CLOSED = object()


class WorkerLost(Exception):
    """The process gave no reply. `status` is its exit status, or None if it is still running."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Worker:
    """The parent's side. A request is a generator function, and what it yields comes back one at a time."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        try:
            self._process = subprocess.Popen(
                [sys.executable or "", "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**os.environ, "GEMM_COMPILE_AHEAD": "off", **environment},
            )
        except OSError:
            self._log.close()
            raise
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            threading.Thread(target=_relay, args=(self._process.stdout, self._replies), daemon=True).start()
        except RuntimeError:
            with self._process:
                self.stop()
            raise

    def send(self, function: Callable[..., object] | str, *arguments: object) -> None:
        """The function may be named, as "module:function"."""
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # if it has died, `receive` says how
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()

    def receive(self, seconds: float) -> Any:
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            raise WorkerLost(f"no answer in {seconds:g} s{self._last_words()}", None) from None
        if reply is _CLOSED:
            self._replies.put(_CLOSED)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            status = self._process.returncode or 0
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise WorkerLost(f"the process {how}{self._last_words()}", status)
        if isinstance(reply, GemmError):
            raise reply
        return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()

    def _last_words(self) -> str:
        try:
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            text = self._log.read().decode(errors="replace").partition("\nExtension modules")[0].strip()
        except ValueError:  # another thread has stopped it
            return ""
        return text and f"\n{text}"


def serve() -> None:
    """The child's side. Whatever a backend prints or reads, it does not touch the parent's pipes."""
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        _relay(incoming, requests)
        os._exit(0)  # the parent has gone, and a hung kernel must not outlive it

    def reply(value: object) -> None:
        replies.write(pickle.dumps(value))
        replies.flush()

    threading.Thread(target=listen, daemon=True).start()
    try:
        while (request := requests.get()) is not _CLOSED:
            function, arguments = request
            function = pkgutil.resolve_name(function) if isinstance(function, str) else function
            try:
                for value in function(*arguments):
                    reply(value)
            except GemmError as error:  # a plugin's own subclass might not unpickle
                reply(GemmError(str(error)))
    except BaseException:  # a normal exit would wait for the backend's threads
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    os._exit(1)


def _relay(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(_CLOSED)
