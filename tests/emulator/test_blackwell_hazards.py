"""The hangs and races that Blackwell kernels are known for, each planted in the sm100 kernel."""

import importlib
import shutil

import pytest

import gemm
from gemm.verification import exact_operands
from gemm_emulator import Hazard
from gemm_nvidia_sm100 import Sm100

launches = importlib.import_module("gemm_nvidia_sm100.launches")

ALLOCATE = "allocated_columns);\n  meet();"
FREE = "if (warp == multiplier_warp) ptx::free_tensor_memory(accumulators, allocated_columns);"
FIRST_MEETING, LAST_MEETING = "meet();  // a pair may", "meet();  // both members"
EARLY_FREE = FREE.replace("accumulators", "ptx::load_shared<u32>(shared_base() + allocation_offset)")

# The file, its text, what takes that text's place, and the kind and part of the report.
FAULTS = {
    "allocating before the peer has started": ("gemm.cu", FIRST_MEETING, "//", "race", "after its start"),
    "freeing before the peer has allocated": (
        "gemm.cu",
        ALLOCATE,
        f"allocated_columns); {EARLY_FREE} meet();",
        "race",
        "after the allocation",
    ),
    "freeing on either side of a barrier": (
        "gemm.cu",
        LAST_MEETING,
        f"if (!rank.is_leader()) {FREE} meet(); //",
        "deadlock",
        "the peer block's tcgen05.dealloc",
    ),
    "exiting before a commit arrives": ("gemm.cu", "producer.close();", "", "early exit", "tcgen05.commit"),
    "arming only the first block's response": (
        "jobs.cuh",
        "rank < cluster_blocks;",
        "rank < 1;",
        "deadlock",
        "-16 bytes pending",
    ),
    "expecting the whole cluster's bytes": (
        "producer.cuh",
        "expect(bytes)",
        "expect(bytes * 2)",
        "deadlock",
        "0 of 2 arrivals",
    ),
    "using a peer's barrier unfenced": (
        "gemm.cu",
        "ptx::fence_mbarrier_init();",
        "",
        "race",
        "after its initialisation",
    ),
    "refilling a buffer that is being stored": (
        "writer.cuh",
        "if (is_issuer()) ptx::wait_for_store_reads<0>();",
        "",
        "race",
        "cp.async.bulk.tensor",
    ),
    "never freeing": ("gemm.cu", FREE, "", "tensor memory", "without having freed"),
    "taking the address for 0": (
        "multiplier.cuh",
        "return first_accumulator +",
        "return",
        "out of bounds",
        "not allocated",
    ),
    "loading another warp's lanes": (
        "accumulators.cuh",
        "first + warp * warp_threads * tensor_lane",
        "first",
        "out of bounds",
        "this warp reaches",
    ),
    "asking again after a failure": (
        "jobs.cuh",
        "ring.drain();",
        "ptx::try_cancel(response(), ring.full());",
        "illegal instruction",
        "try_cancel fail",
    ),
    "overwriting an accumulator that is being read": (
        "multiplier.cuh",
        "accumulators.wait_until_empty();",
        "",
        "race",
        "this MMA into the tensor memory",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault, tmp_path, monkeypatch):
    file, old, new, kind, report = FAULTS[fault]
    shutil.copytree(launches.KERNELS, folder := tmp_path / "kernels")
    text = (folder / file).read_text("utf-8")
    assert old in text
    (folder / file).write_text(text.replace(old, new, 1), "utf-8")
    monkeypatch.setattr(launches, "KERNELS", folder)
    monkeypatch.setenv("GEMM_EMULATOR_SMS", "2")

    a, b = exact_operands("signs", 256, 512, 128, "bf16", layout="rc")
    config = {"swap": False, "pair": True, "tile_n": 128, "cluster_n": 1, "parts": 1}
    with pytest.raises(gemm.DeviceError) as caught:
        gemm.matmul(a, b, backend=Sm100(), device="emulator", config=config)
    hazard = caught.value.__cause__
    assert isinstance(hazard, Hazard), caught.value
    assert (hazard.kind, report in str(hazard)) == (kind, True), str(hazard)
