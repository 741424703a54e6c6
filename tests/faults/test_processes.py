"""Threads, forks and Ctrl-C."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemm
from gemm import DeviceArray
from gemm.runtime.registry import find_backend

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork and signals")


@pytest.mark.parametrize("config", [{}, {"parts": 2}], ids=["no scratch", "scratch"])
def test_sixteen_threads_make_their_first_calls_together_on_their_own_streams(place, config):
    device, together = find_backend("sm90").open(place), threading.Barrier(16)
    k = 520 + len(config)

    def work(value):
        a, b = (DeviceArray.from_numpy(np.full((8, k), x, np.float16), device) for x in (value, 1))
        b = b.view((k, 8), (1, k))
        together.wait()
        calls = 1 if device.emulated else 200
        results = [gemm.matmul(a, b, out_dtype="fp32", backend="sm90", config=config) for _ in range(calls)]
        stream = device.stream()
        together.wait()
        return stream, all((d.to_numpy() == value * k).all() for d in results)

    with ThreadPoolExecutor(16) as pool:
        streams, rights = zip(*pool.map(work, range(16)), strict=True)
    assert all(rights)
    assert device.emulated or len(set(streams)) == 16


@posix
@pytest.mark.parametrize("backend", ["reference", "sm90"])
def test_a_forked_child_gets_the_answer_or_the_reason_and_the_parent_goes_on(output_of, backend, place):
    device = "cpu" if backend == "reference" else place
    script = """
        import os, sys, numpy as np, gemm

        def multiply(size):
            a = np.ones((size, 8), np.float16)
            try:
                print(gemm.matmul(a, a.T, backend=sys.argv[1], device=sys.argv[2])[0, 0], flush=True)
            except gemm.GemmError as error:
                print(error, flush=True)

        multiply(8)
        if not os.fork():
            multiply(8), multiply(7), sys.exit()
        print(os.wait()[1])
        multiply(8)
    """
    refusal = "CUDA cannot be used in a forked child; start workers with the 'spawn' method"
    in_child = refusal if device == "cuda:0" else "8.0"
    assert output_of(script, backend, device).split("\n") == ["8.0", in_child, in_child, "0", "8.0"]


@posix
@pytest.mark.parametrize("moment", ["numpy", "gemm_emulator"])
def test_ctrl_c_during_an_import_ends_the_command_quietly(start, moment):
    script = f"""
        import signal, sys
        from importlib.metadata import entry_points

        def audit(event, arguments):
            if event == "import" and arguments[0] == {moment!r}:
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(audit)
        entry_points(group="console_scripts")["gemm"].load()()
    """
    child = start(script, "run", "--backend", "sm90", "--device", "emulator")
    out, errors = child.communicate(timeout=60)
    assert (child.returncode, out, errors.strip()) == (130, "", "")


@posix
@pytest.mark.parametrize(
    "words",
    [
        "run --backend sm90 --device emulator --shape 2048 --out {file}",
        "warm --backend sm90 --device emulator --shape 4096x1024x1024",
        "bench --backend reference --shape 2048 --runs 50 --out {file}",
        "conform --backend reference --level full --report {file}",
    ],
    ids=lambda words: words.split()[0],
)
def test_ctrl_c_stops_long_work_and_keeps_the_old_file(start, tmp_path, words):
    (old := tmp_path / ("d.npy" if words.startswith("run") else "old.json")).write_bytes(b"precious")
    script = """
        import signal, gemm.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(flush=True)
        gemm.cli.main()
    """
    child = start(script, *(word.format(file=old) for word in words.split()))
    child.stdout.readline()
    time.sleep(2)  # any moment must do
    child.send_signal(signal.SIGINT)
    _, errors = child.communicate(timeout=60)  # workers hold these pipes too, so they have ended as well
    assert (child.returncode, "Traceback" in errors) == (130, False), errors
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"precious"]


STOPPED_WHILE_A_HELPER_IS_AT_WORK = """
    import itertools, os, signal, sys, threading, numpy as np
    os.sched_getaffinity = lambda _: range(3)
    import gemm
    from gemm.verification import conversion

    signal.signal(signal.SIGINT, signal.default_int_handler)
    main, arrivals, widen_tile = threading.main_thread(), itertools.count(), conversion.widen_tile
    held, stopped, freed, finished = (threading.Event() for _ in range(4))

    def widen_late(tile, dtype):
        if threading.current_thread() is not main and next(arrivals) == 0:
            held.set()
            stopped.wait()
            for _ in range(int(sys.argv[2])):
                if not freed.wait(0.1):
                    signal.pthread_kill(main.ident, signal.SIGINT)
            freed.wait(0.3)  # as a busy machine may keep a thread waiting
            wide = widen_tile(tile, dtype)
            finished.set()
            return wide
        held.wait()
        stopped.set()
        if sys.argv[1] == "MemoryError":
            raise MemoryError
        return widen_tile(tile, dtype)

    conversion.widen_tile = widen_late
    a = np.zeros((4096, 4200), np.float16)  # so large that freeing it unmaps it
    try:
        gemm.matmul(a, a[0])
    except (KeyboardInterrupt, gemm.OutOfMemory) as error:
        print(type(error).__name__, finished.is_set())
    del a
    freed.set()
    finished.wait()
"""


@posix
@pytest.mark.parametrize(
    ("fault", "interrupts", "raised"),
    [("none", 1, "KeyboardInterrupt"), ("none", 3, "KeyboardInterrupt"), ("MemoryError", 0, "OutOfMemory")],
)
def test_no_thread_reads_an_operand_after_its_call_has_raised(output_of, fault, interrupts, raised):
    assert output_of(STOPPED_WHILE_A_HELPER_IS_AT_WORK, fault, interrupts) == f"{raised} True"


def test_an_error_on_a_helper_thread_reaches_the_caller(output_of):
    script = """
        import os, threading
        os.sched_getaffinity = lambda _: range(2)
        from gemm.plumbing.parallel import parallel_map

        both = threading.Barrier(2)

        def work(item):
            both.wait()
            return item / (threading.current_thread() is threading.main_thread())

        try:
            parallel_map(work, [1, 2])
        except ZeroDivisionError:
            print("raised")
    """
    assert output_of(script) == "raised"


@pytest.mark.parametrize("first_call", ["early", "late"])
@pytest.mark.parametrize(
    "late",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), calls())).start()",
        "atexit.register(calls)",
    ],
    ids=["thread", "atexit"],
)
def test_calls_work_after_the_main_thread_has_ended(output_of, late, first_call):
    script = f"""
        import atexit, threading, numpy as np, gemm

        def calls():
            a = np.ones((300, 600), np.float16)
            d = gemm.matmul(a, a.T)
            print((d == 600).all(), bool(gemm.verify(d, a, a.T)), *gemm.warm(a[:4], a.T))

        if {first_call == "early"}:
            calls()
        {late}
    """
    assert output_of(script).split("\n") == ["True True numpy_fp32"] * (1 + (first_call == "early"))


def test_a_first_parallel_call_works_from_a_destructor_at_exit(start):
    script = """
        from gemm.plumbing.parallel import parallel_map

        class Last:
            def __del__(self, parallel_map=parallel_map):
                print(parallel_map(abs, [-1, -2]))

        last = Last()
    """
    assert start(script).communicate(timeout=60) == ("[1, 2]\n", "")


@posix
def test_ctrl_c_while_the_command_waits_for_its_threads_ends_it_quietly(start):
    script = """
        import signal, threading, gemm.__main__

        def linger():
            threading.main_thread().join()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=linger).start()
        gemm.__main__.main()
    """
    child = start(script, "--version")
    assert (child.communicate(timeout=60)[1], child.returncode) == ("", -signal.SIGINT)


def test_a_call_that_was_interrupted_can_be_made_again(place):
    from gemm.contract import progress
    from gemm_nvidia_common import compiler

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    a = np.ones((16, 8), np.float16)
    call = {"bias": a[:, 0], "scale_a": np.ones(1, np.float32), "backend": "sm90", "device": place}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_cached", interrupt)
        with pytest.raises(KeyboardInterrupt):
            gemm.matmul(a, a.T, **call, config="tile_n=40")
    if place == "emulator":
        token = progress.set(interrupt)
        with pytest.raises(KeyboardInterrupt):
            gemm.matmul(a, a.T, **call, config="tile_n=40")
        progress.reset(token)
    assert (gemm.matmul(a, a.T, **call, config="tile_n=40") == 9).all()
