"""Checking the bindings, NVRTC, the kernel cache, the driver and the cards."""

from __future__ import annotations

import functools
import importlib
import os
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

from gemm import GemmError
from gemm.contract import UnfitCompiler
from gemm.diagnostics import Finding
from gemm_kit import Program, cache
from gemm_nvidia_common import compiler, driver
from gemm_nvidia_common.cuda_device import open_cuda
from gemm_nvidia_common.nvrtc_library import FIRST_DRIVERS, chosen

_OLDEST_CARD = (8, 0)
_OLDEST_BINDINGS = (12, 9)
_INSTALL_BINDINGS = "pip install 'cuda-bindings>={}.{},<14'".format(*_OLDEST_BINDINGS)
_UPDATE_DRIVER = f"install driver {max(FIRST_DRIVERS.values())} or later"


@functools.cache
def findings() -> tuple[Finding, ...]:
    """Every NVIDIA backend asks, and the checks run once."""
    return tuple(_findings())


def _findings() -> Iterator[Finding]:
    yield (bindings := _bindings())
    if bindings.state == "absent":  # as on a platform for which NVIDIA builds nothing
        return
    trial = _trial_kernel()
    yield (compiling := _compiling("NVRTC", trial))
    if compiling.state == "ok":
        yield _reading_back(trial)
    if bindings.state == "ok":
        yield (started := _driver())
        for index in range(driver.call("cuDeviceGetCount") if started.state == "ok" else 0):
            yield _card(f"cuda:{index}", can_compile=compiling.state == "ok")


def _bindings() -> Finding:
    subject = "CUDA bindings"
    try:
        number = version("cuda-bindings")
    except PackageNotFoundError:
        return Finding(subject, "absent", "cuda-bindings is not installed", _INSTALL_BINDINGS)
    text = f"cuda-bindings {number}"
    if not _OLDEST_BINDINGS <= tuple(map(int, number.split(".")[:2])) < (14,):
        return Finding(subject, "fault", f"{text} is not a version that gemm supports", _INSTALL_BINDINGS)
    try:
        importlib.import_module("cuda.bindings.driver")
    except Exception as error:
        cure = f"pip install --force-reinstall cuda-bindings=={number}"
        return Finding(subject, "fault", f"{text} cannot be imported ({error})", cure)
    return Finding(subject, "ok", text)


def _trial_kernel() -> Program:
    """One that no cache holds yet."""
    return replace(compiler.idle_program("sm_80"), parameters=(("GEMM_TRIAL", uuid.uuid4().hex),))


def _compiling(subject: str, program: Program) -> Finding:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a cache that fails is a finding of its own
            compiler.compile_cubin(program)
    except UnfitCompiler as error:
        return Finding(subject, "fault", error.cause, error.cure)
    except Exception as error:
        return Finding(subject, "fault", f"no kernel compiles: {error}", "reinstall gemm")
    return Finding(subject, "ok", f"{chosen()} compiles, from {chosen().path}")


def _reading_back(trial: Program) -> Finding:
    path = cache.path_of(key := compiler.cache_key(trial))
    if cache.read(key) is None:
        cause = f"a kernel was not kept in {path.parents[1]}, so each process compiles its own"
        return Finding("kernel cache", "fault", cause, "set GEMM_CACHE_DIR to a writable folder")
    path.unlink()
    return Finding("kernel cache", "ok", "a new kernel was stored and read back")


def _driver() -> Finding:
    subject = "NVIDIA driver"
    try:
        number = driver.call("cuDriverGetVersion")
    except GemmError as error:
        if str(error) == driver.NOT_INSTALLED:
            cure = f"to use an NVIDIA GPU, {_UPDATE_DRIVER}; in a container, pass --gpus all"
            return Finding(subject, "absent", str(error), cure)
        if str(error) != driver.NO_GPU:
            cure = f"reboot if the driver was just updated, or {_UPDATE_DRIVER}"
            return Finding(subject, "fault", str(error), cure)
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return Finding(subject, "absent", f"{error}, as CUDA_VISIBLE_DEVICES is {visible!r}", "unset it")
        return Finding(subject, "absent", str(error), "see whether nvidia-smi lists one")
    return Finding(subject, "ok", f"it supports CUDA {number // 1000}.{number % 1000 // 10}")


def _card(name: str, can_compile: bool) -> Finding:
    try:
        device = open_cuda(name)
    except GemmError as error:
        return Finding(name, "fault", str(error), "see what nvidia-smi says of it")
    text = f"{device.description}, {device.card.target}"
    if device.card.capability < _OLDEST_CARD:
        cure = "use an A100, an RTX 30 or any later card; backend reference runs on the CPU"
        return Finding(name, "fault", f"{text}, is older than sm_80", cure)
    if can_compile:
        idle = compiler.idle_program(device.card.target)  # which the card will need anyway
        if (compiling := _compiling(name, idle)).state == "fault":
            return Finding(name, "fault", f"{text}: {compiling.text}", compiling.cure)
    return Finding(name, "ok", text)
