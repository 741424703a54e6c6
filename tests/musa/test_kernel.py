"""The `.mu` source, through the stand-in."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import gemm
from gemm.verification import exact_operands, normal
from gemm_musa_s4000 import launches
from gemm_musa_s4000.backend import Musa
from gemm_nvidia_common.emulated import EmulatedDevice


def multiply(layout, config, banks=32, backend=Musa, shape=(72, 72, 72)):
    """The bank conflicts of an exact product, by place."""
    statistics = []

    class Counting(EmulatedDevice):
        def execute(self, launch, ptx, operands):
            self._limits = replace(self._limits, banks=banks)
            statistics.append(super().execute(launch, ptx, operands))

    class OnThatDevice(backend):
        def open(self, name):
            return Counting((8, 0), 1)

    a, b = exact_operands("signs", *shape, "fp16", layout=layout)
    d = gemm.matmul(a, b, backend=OnThatDevice(), device="emulator", config=config)
    assert gemm.verify(d, a, b, bound="exact")
    return statistics[0].bank_conflicts


@pytest.mark.parametrize("banks", [16, 32])
@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("rc", "tile=256,mma=wmma"),
        ("rr", "tile=256,stages=2"),
        ("cc", "tile=128"),
        ("rc", "tile=128,mma=wmma,stages=2"),
        ("cr", "tile=64"),
    ],
)
def test_the_kernels_own_accesses_have_no_bank_conflicts(layout, config, banks):
    """WMMA's loads count as its own. Only the stand-in's exchange between NVIDIA warps does not."""
    assert [
        place for place in multiply(layout, config, banks) if not place.startswith("musa_builtins.h")
    ] == []


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Runs the backend on a copy of its source with one change."""

    def edit(file, pattern, replacement):
        shutil.copytree(launches.KERNELS, folder := tmp_path / "kernels")
        text, count = re.subn(pattern, replacement, (folder / file).read_text("utf-8"))
        assert count
        (folder / file).write_text(text, "utf-8")
        monkeypatch.setattr(launches, "KERNELS", folder)

    return edit


def test_a_kernel_that_takes_warps_for_32_threads_is_told_so(edited):
    edited("shape.muh", "threadIdx.x / musa_warp_threads % warps_m", "threadIdx.x / 32 % warps_m")
    with pytest.raises(gemm.DeviceError, match="different addresses; a MUSA warp has 128 threads, not 32"):
        multiply("rc", "tile=128,mma=wmma", shape=(128, 128, 32))


@pytest.mark.parametrize(
    ("pattern", "config"),
    [
        (r"(?<=put\(b, stage\);)\s+__syncthreads\(\);", "tile=128"),
        (r"(?<=multiply\(stage\);)\s+__syncthreads\(\);", "tile=128"),
        (r"(?<=g2s_wait\(\);)\s+__syncthreads\(\);", "tile=128,stages=2"),
        (r"__musa_memcpy_g2s_wait\(\);\n", "tile=128,stages=2"),
    ],
)
def test_every_barrier_and_wait_is_needed(edited, pattern, config):
    edited("gemm.mu", pattern, "")
    with pytest.raises(gemm.DeviceError, match=r"race|uninitialised"):
        multiply("rc", config)


def test_the_usual_swizzle_would_conflict_on_16_banks(edited):
    edited("shape.muh", r"row % 4 \^ row / 4 % 2", "row / 2 % 4")
    on_16, on_32 = (
        any("builtin_tile" in place.split(" < ")[0] for place in multiply("rc", "tile=64,mma=builtin", n))
        for n in (16, 32)
    )
    assert (on_16, on_32) == (True, False)


def test_a_changed_b_at_the_same_address_is_read_again():
    a, b = exact_operands("signs", 8, 8, 8, "fp16", layout="rr")
    device = Musa().open("emulator")
    x, y = (gemm.DeviceArray.from_numpy(array, device) for array in (a, b))
    first = gemm.matmul(x, y, backend="musa").to_numpy()
    device.upload(y.address, (-b).view(np.uint8).ravel())
    assert np.array_equal(gemm.matmul(x, y, backend="musa").to_numpy(), -first)


@pytest.mark.gpu
def test_the_contests_product_is_right_through_the_stand_in():
    a, b = normal((8192, 16384), "fp16"), normal((16384, 8192), "fp16", seed=1, order="c")
    plan = gemm.plan(a, b, backend="musa", device="cuda:0")
    assert "256x256x32_wmma" in plan.kernel
    d = plan(a, b)
    assert gemm.verify(d, a, b, bound="tight")
    wanted = a[::128].astype(np.float32) @ b.astype(np.float32)
    assert np.linalg.norm(d[::128] - wanted) < 1e-2 * np.linalg.norm(wanted)
    a, b = exact_operands("signs", 8192, 8192, 16384, "fp16", layout="rc")
    assert gemm.verify(plan(a, b), a, b, bound="exact")
