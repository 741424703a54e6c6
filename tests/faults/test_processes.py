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
from gemm.registry import find_backend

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
