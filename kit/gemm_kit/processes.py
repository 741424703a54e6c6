"""Compiling on every core. Threads would queue for a compiler's locks: NVRTC's pass 8 kernels a second."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

Job = Callable[[], object]

#: Each takes about 100 MB.
_MOST_PROCESSES = 32
#: A container's share of the CPUs, as a quota and its period, in version 2 of cgroups and in version 1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
_CGROUPS = Path("/sys/fs/cgroup")
_POLL_SECONDS = 0.02


def usable_cores() -> int:
    """A container's quota counts too, since it stops every process there, whatever its priority."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or "max"
            quota, period = map(int, " ".join((_CGROUPS / name).read_text() for name in names).split())
            cores = min(cores, quota // period) if quota > 0 else cores
    return max(1, min(cores, _MOST_PROCESSES))


def in_processes(next_job: Callable[[], Job | None], count: int) -> Iterator[futures.Future[object]]:
    """Run jobs in so many processes, and yield each one's outcome when it has ended.

    `next_job` is called whenever a process is free. The work is over once it gives None and nothing is
    running. The processes end with this one, however it goes. If one is killed, `BrokenExecutor` is raised.
    """
    running: set[futures.Future[object]] = set()
    with futures.ProcessPoolExecutor(count, initializer=_follow_parent) as pool:
        while True:
            if len(running) < count and (job := next_job()):
                running.add(pool.submit(job))
            elif running:
                ended, running = futures.wait(running, _POLL_SECONDS, futures.FIRST_COMPLETED)
                yield from ended
            else:
                return


def _follow_parent() -> None:
    import multiprocessing  # which is slow to import, and loaded by now

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a Ctrl-C is the parent's to report
    threading.Thread(target=end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
