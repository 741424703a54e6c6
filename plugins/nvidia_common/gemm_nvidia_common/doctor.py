"""Checking the bindings, NVRTC, the driver and the cards, each alone and against each other."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from gemm import GemmError
from gemm.diagnostics import Finding
from gemm_nvidia_common import compiler, driver, nvrtc
from gemm_nvidia_common.cuda_device import open_cuda

_OLDEST_CARD = (8, 0)
#: By major version of CUDA.
_FIRST_DRIVERS = {12: 525, 13: 580}
_INSTALL = {
    12: "pip install 'cuda-bindings==12.9.*' 'nvidia-cuda-nvrtc-cu12==12.9.*'",
    13: "pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'",
}


def findings() -> Iterator[Finding]:
    try:
        bindings = version("cuda-bindings")
    except PackageNotFoundError:
        yield Finding("CUDA bindings", "absent", "cuda-bindings is not installed", _INSTALL[13])
        return
    major = int(bindings.partition(".")[0])
    if major not in _INSTALL:
        yield Finding(
            "CUDA bindings", "fault", f"cuda-bindings {bindings} is not for CUDA 12 or 13", _INSTALL[13]
        )
        return
    yield Finding("CUDA bindings", "ok", f"cuda-bindings {bindings}")
    yield (compiling := _nvrtc(major))
    yield (found := _driver(major))
    if found.state == "ok":
        for index in range(driver.call("cuDeviceGetCount")):
            yield _card(f"cuda:{index}", has_nvrtc=compiling.state == "ok")


def _nvrtc(major: int) -> Finding:
    try:
        found = nvrtc.version()
        compiler.try_compiling()
    except GemmError as error:
        cause = str(error).partition("; `gemm doctor`")[0]
        return Finding("NVRTC", "fault", f"the bindings need NVRTC {major}, and {cause}", _INSTALL[major])
    text = "NVRTC {}.{}".format(*found)
    if found[0] != major:
        return Finding(
            "NVRTC", "fault", f"{text} does not match the bindings, for CUDA {major}", _INSTALL[major]
        )
    return Finding("NVRTC", "ok", f"{text} compiles")


def _driver(major: int) -> Finding:
    subject, update = "NVIDIA driver", f"install driver {_FIRST_DRIVERS[major]} or later"
    try:
        number = driver.call("cuDriverGetVersion")
    except GemmError as error:
        if str(error) == driver.NOT_INSTALLED:
            return Finding(
                subject,
                "absent",
                str(error),
                f"to use an NVIDIA GPU, {update}; in a container, pass --gpus all",
            )
        if str(error) != driver.NO_GPU:
            return Finding(
                subject, "fault", str(error), f"reboot if the driver was just updated, or {update}"
            )
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return Finding(subject, "absent", f"{error}, as CUDA_VISIBLE_DEVICES is {visible!r}", "unset it")
        return Finding(subject, "absent", str(error), "see whether nvidia-smi lists one")
    text = f"it supports CUDA {number // 1000}.{number % 1000 // 10}"
    if number // 1000 >= major:
        return Finding(subject, "ok", text)
    other_way = f", or keep it and {_INSTALL[12]}" if number // 1000 == 12 else ""
    return Finding(
        subject,
        "fault",
        f"{text}, which is too old for CUDA {major}'s bindings and NVRTC",
        update + other_way,
    )


def _card(name: str, has_nvrtc: bool) -> Finding:
    try:
        device = open_cuda(name)
    except GemmError as error:
        return Finding(name, "fault", str(error), "see what nvidia-smi says of it")
    text = f"{device.description}, {device.card.target}"
    if device.card.capability < _OLDEST_CARD:
        cure = "use an A100, an RTX 30 or any later card; backend reference runs on the CPU"
        return Finding(name, "fault", f"{text}, is older than sm_80", cure)
    if has_nvrtc and device.card.capability not in nvrtc.capabilities():
        cure = "pip install --upgrade cuda-bindings nvidia-cuda-nvrtc"
        return Finding(name, "fault", f"{text}, is newer than this NVRTC", cure)
    return Finding(name, "ok", text)
