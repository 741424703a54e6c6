"""Running cases in worker processes, and shrinking those that fail."""

from __future__ import annotations

import collections
import contextlib
import os
import queue
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gemm
from gemm import DeviceError, GemmError, InvalidInput, Unsupported
from gemm.cli.kit import place
from gemm.contract import progress
from gemm.plumbing.parallel import core_count
from gemm_conformance import tasks
from gemm_conformance.case import Case
from gemm_conformance.catalogue.scope import ALIGNED
from gemm_conformance.certificate import Certificate, Failure, Level, Outcome, Subject
from gemm_conformance.clauses import CLAUSES
from gemm_conformance.trial import options, phantoms
from gemm_conformance.worker import Target, Worker

#: Each process on a GPU costs a context, so beyond this many, further cores compile in threads.
_MOST_WORKERS = 4
_START_SECONDS = 120
#: The time limit of one case, compiling included.
_CASE_SECONDS = {"quick": 40, "full": 120, "emulated": 180}
#: After this many, the rest is not run: each costs a time limit or a new process, and the verdict is known.
_PATIENCE = {"hang": 2, "crash": 24}
_SHRINK_SECONDS = 15
_BLAS_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Suite:
    """A backend under test. It is opened, built and run only in workers."""

    def __init__(
        self, target: Target, level: Level = "quick", jobs: int | None = None, timeout: float | None = None
    ) -> None:
        cores = core_count()
        self.target, self.level = target, level
        self._jobs = jobs or min(cores, _MOST_WORKERS)
        self._threads = max(1, cores // self._jobs)
        self._workers: dict[int, Worker] = {}
        self._catalogue: tuple[list[Case], list[Outcome]] | None = None
        self._faults: collections.Counter[str] = collections.Counter()
        self._is_closed = False
        try:
            self._worker(0).send(tasks.describe, target)
            self.subject: Subject = self._worker(0).receive(_START_SECONDS)
        except BaseException as error:
            self.close()
            if isinstance(error, Failure):
                raise DeviceError(f"backend {target.backend} could not be opened: {error}") from None
            raise
        self.target = Target(self.subject.backend, self.subject.device)
        self._timeout = timeout or _CASE_SECONDS["emulated" if self.subject.evidence == "emulated" else level]

    def __enter__(self) -> Suite:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        for slot in list(self._workers):
            self._retire(slot)

    def certify(self, clauses: Collection[str] = ()) -> Certificate:
        """Run the named clauses, or all of them."""
        if unknown := [name for name in clauses if name not in CLAUSES]:
            raise InvalidInput(f"unknown clause {unknown[0]!r}; the clauses are {', '.join(CLAUSES)}")
        wanted = set(clauses or CLAUSES)
        cases, settled = self._cases()
        outcomes = self.run([case for case in cases if case.clause in wanted])
        outcomes += [o for o in settled if o.case.clause in wanted or o.status == "failed"]
        # Two cases can settle on the same alternative. It then counts once, and as a failure if either is.
        outcomes = list({outcome.case: outcome for outcome in sorted(outcomes, key=_is_failure)}.values())
        outcomes.sort(key=lambda outcome: list(CLAUSES).index(outcome.case.clause))

        smallest: dict[str, Outcome] = {}
        for failure in sorted(filter(_is_failure, outcomes), key=lambda outcome: outcome.case.size):
            smallest.setdefault(failure.case.clause, failure)
        deadline = time.monotonic() + _SHRINK_SECONDS
        smallest = {name: self._shrunk(smallest[name], deadline) for name in CLAUSES if name in smallest}
        return Certificate(self.subject, self.level, outcomes, wanted == set(CLAUSES), smallest)

    def rerun(self, case: Case) -> Certificate:
        """Run one case, as it is given."""
        for name in (case.variant, case.reaches):
            if name and name not in self.subject.variants:
                known = ", ".join(self.subject.variants) or "none"
                raise InvalidInput(f"{self.subject.backend} has no variant {name!r}; it has {known}")
        self._worker(0).send(tasks.check_names, self.target, case)
        try:
            self._worker(0).receive(_START_SECONDS)
        except Failure:  # running the case meets the same crash, and reports it
            self._retire(0)
        with contextlib.suppress(Unsupported):  # a case that is no product is bad input, not a failure
            gemm.plan(**phantoms(case, place("reference").device), **options(case), backend="reference")
        [outcome] = self.run([case])
        failures = {case.clause: outcome} if _is_failure(outcome) else {}
        return Certificate(self.subject, self.level, [outcome], False, failures)

    def run(self, cases: Sequence[Case]) -> list[Outcome]:
        """Each case's outcome, in order."""
        batches = collections.deque(self._batches(cases))
        finished: queue.SimpleQueue[tuple[Case, Outcome] | BaseException] = queue.SimpleQueue()

        def drive(slot: int) -> None:
            try:
                while batch := _next(batches):
                    for pair in self._run_batch(slot, batch):
                        finished.put(pair)
            except BaseException as error:
                finished.put(error)

        outcomes, report = {}, progress.get()
        with ThreadPoolExecutor(self._jobs) as drivers:
            try:
                for slot in range(min(self._jobs, len(batches))):
                    drivers.submit(drive, slot)
                for done in range(1, len(cases) + 1):
                    if isinstance(result := finished.get(), BaseException):
                        raise result
                    outcomes[result[0]] = result[1]
                    if report and len(cases) > 1:
                        report(f"certifying {self.subject.backend}", done, len(cases))
            except BaseException:
                self.close()  # this wakes the drivers
                raise
        return [outcomes[case] for case in cases]

    def _cases(self) -> tuple[list[Case], list[Outcome]]:
        """Those to run, and the outcomes that are settled without running."""
        if self._catalogue is None:
            for slot in range(1, self._jobs):  # they start while the first lists the cases
                self._worker(slot).send(tasks.warm_up, self.target)
            self._worker(0).send(tasks.list_cases, self.target, self.level)
            try:
                self._catalogue = self._worker(0).receive(max(self._timeout, _START_SECONDS))
            except Failure as failure:
                self._retire(0)
                detail = f"while its variants and configurations were listed, {failure}"
                self._catalogue = [], [Outcome(tasks.LISTING, "failed", failure.fault, detail)]
        assert self._catalogue
        return self._catalogue

    def _batches(self, cases: Sequence[Case]) -> list[list[Case]]:
        """Cases that share a kernel go to one worker. So do those that need gigabytes, to take turns."""
        groups = collections.defaultdict(list)
        for case in cases:
            if not case.is_far:
                groups[tasks.kernel_key(case)].append(case)
        batches = sorted(groups.values(), key=len, reverse=True)
        if self._threads > 1:  # a worker with threads to spare compiles ahead, within its batch
            count = 2 * self._jobs
            batches = [[case for group in batches[first::count] for case in group] for first in range(count)]
        batches.insert(min(self._jobs, len(batches)), [case for case in cases if case.is_far])
        return [sorted(batch, key=tasks.needs_quiet) for batch in batches if batch]

    def _run_batch(self, slot: int, batch: list[Case]) -> Iterator[tuple[Case, Outcome]]:
        is_sent, threads = False, self._threads
        for index, case in enumerate(batch):
            if self._is_closed or any(self._faults[fault] >= most for fault, most in _PATIENCE.items()):
                if is_sent:
                    self._retire(slot)
                detail = "it was not run, after the crashes or hangs of other cases"
                yield case, Outcome(case, "skipped", detail=detail)
                continue
            if not is_sent:
                self._worker(slot).send(tasks.examine_all, self.target, batch[index:], threads)
                is_sent = True
            try:
                outcome = self._worker(slot).receive(self._timeout)
            except Failure as failure:
                outcome = Outcome(case, "failed", failure.fault, str(failure))
            except GemmError as error:
                outcome = Outcome(case, "failed", "crash", f"the device could not be opened again: {error}")
            if outcome.fault in _PATIENCE:
                self._faults[outcome.fault] += 1
                self._retire(slot)
                # It may have been compiling ahead, and would then take down one innocent case after another.
                is_sent, threads = False, 1
            yield case, outcome

    def _shrunk(self, failure: Outcome, deadline: float) -> Outcome:
        """The smallest case found by the deadline that fails in the same way."""
        while failure.fault in ("wrong", "memory", "error"):
            for case in _smaller(failure.case):
                if time.monotonic() > deadline:
                    return failure
                [outcome] = self.run([case])
                is_same = (outcome.fault, outcome.variants) == (failure.fault, failure.variants)
                if is_same and outcome.case.size < failure.case.size:
                    failure = outcome
                    break
            else:
                break
        return failure

    def _worker(self, slot: int) -> Worker:
        if self._is_closed:
            raise DeviceError("the suite was stopped")
        if slot not in self._workers:
            limits = {name: os.environ.get(name, str(self._threads)) for name in _BLAS_THREADS}
            self._workers[slot] = Worker(limits)
        return self._workers[slot]

    def _retire(self, slot: int) -> None:
        if worker := self._workers.pop(slot, None):
            worker.stop()


def _is_failure(outcome: Outcome) -> bool:
    return outcome.status == "failed"


def _next(batches: collections.deque[list[Case]]) -> list[Case]:
    try:
        return batches.popleft()
    except IndexError:
        return []


def _smaller(case: Case) -> Iterator[Case]:
    """Each side at 1, at about half with the same remainder, and at half."""
    if case.b == "a" or case.d == "a" or case.procedure in ("tall", "processes", "plan", "quantize"):
        return
    if case.batch:
        yield replace(case, batch=())
    for axis in "mk" if case.routing else "mnk":  # a routed row stays whole vectors
        size = getattr(case, axis)
        for smaller in dict.fromkeys((1, size // 2 // ALIGNED * ALIGNED + size % ALIGNED, size // 2)):
            if 0 < smaller < size:
                yield case.resized(**{axis: smaller})
