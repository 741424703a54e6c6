"""Every hazard, in a kernel that has it and in the same kernel without it, under several schedules."""

from pathlib import Path

import numpy as np
import pytest

from gemm_emulator import Device, Hazard

SEEDS = range(4)
PAIR = {"grid": (2,), "cluster": (2,)}

# Kernel: the kind of hazard, part of its report, and how to launch it.
CASES = {
    "read_after_write": ("race", "this read of shared memory", {}),
    "write_after_read": ("race", "after the read by warp", {}),
    "write_after_write": ("race", "after the write by warp", {}),
    "neighbouring_bytes": ("race", "this read of shared memory", {}),
    "lane_reads_lane": ("race", "in another lane of the same warp", {}),
    "lane_overwrites_lane": ("race", "in another lane of the same warp", {}),
    "volatile_data": ("race", "`st.volatile.shared", {}),
    "read_among_atomics": ("race", "`atom.shared.add.u32`", {}),
    "shared_flag": ("race", "the write by warp 3", {}),
    "barrier_without_the_writer": ("race", "warp 0 of block (0, 0, 0)", {}),
    "cp_async_wait": ("race", "`cp.async.ca.shared.global`", {}),
    "cp_async_arrival": ("race", "`cp.async.ca.shared.global`", {}),
    "bulk_load_wait": ("race", "`cp.async.bulk.shared::cluster", {}),
    "refill_after_read": ("proxy fence", "and the read by", {}),
    "fence_before_store": ("proxy fence", "and the write by", {}),
    "reuse_while_storing": ("race", "`cp.async.bulk.global", {}),
    "accumulator_read": ("accumulator", "is read before", {}),
    "accumulator_written": ("accumulator", "is overwritten", {}),
    "wgmma_commit_first": ("accumulator", "is read before", {}),
    "first_wgmma_fence": ("accumulator", "first wgmma", {}),
    "later_wgmma_fence": ("accumulator", "no wgmma.fence lies between", {}),
    "operand_overwritten": ("race", "the read by warps 0, 1, 2, 3", {}),
    "fence_before_wgmma": ("proxy fence", "`wgmma.mma_async", {}),
    "too_few_arrivals": ("deadlock", "in phase 0 with 1 of 129 arrivals and 0 bytes pending", {}),
    "too_many_bytes": ("deadlock", "with 0 of 1 arrivals and 16 bytes pending", {}),
    "too_many_arrivals": ("barrier", "32 arrivals are too many", {}),
    "different_barriers": ("deadlock", "barrier 2 of block (0, 0, 0), where 2 of 4 warps have arrived", {}),
    "divergent_shuffle": ("deadlock", "the other threads of the member mask", {}),
    "use_before_init": ("race", "after its initialisation by warp 0", {}),
    "barrier_overwritten": ("barrier", "no mbarrier is initialised", {}),
    "global_overrun": ("out of bounds", "offset 4096 of the global array", {}),
    "shared_overrun": ("out of bounds", "offset 512 of shared memory, which has 512", {"shared_bytes": 512}),
    "local_overrun": ("out of bounds", "offset 32 of local memory", {}),
    "bulk_overrun": ("out of bounds", "512 bytes at offset 3600", {}),
    "misaligned_vector": ("misaligned", "is not a multiple of 8", {}),
    "unwritten_shared": ("uninitialised", "is stored at offset 0", {}),
    "unwritten_staging": ("uninitialised", "is stored to global memory", {}),
    "unwritten_half": ("uninitialised", "is stored at offset 0", {}),
    "unwritten_swap": ("uninitialised", "is stored at offset 0", {}),
    "branch_on_unwritten": ("uninitialised", "a branch", {}),
    "unwritten_accumulator": ("uninitialised", "is stored at offset 0", {}),
    "unwritten_rows": ("uninitialised", "is stored at offset 256", {}),
    "exit_before_peer_reads": ("early exit", "`ld.shared::cluster.u32`", PAIR),
    "exit_before_peer_arrives": ("early exit", "`mbarrier.arrive.shared::cluster.b64`", PAIR),
    "exit_while_storing": ("early exit", "`cp.async.bulk.global", {}),
    "relaxed_publication": ("race", "`ld.shared::cluster.u32`", PAIR),
    "publication_at_block_scope": ("race", "`ld.shared::cluster.u32`", PAIR),
    "register_budget": ("registers", "232 registers a thread", {"block": (384,)}),
    "traps": ("trap", "hazards.cu:", {}),
}


def words():
    return np.zeros(1024, np.uint32)


def line_of(comment, file="hazards.cu"):
    lines = (Path(__file__).parent / "kernels" / file).read_text().splitlines()
    return f"{file}:{1 + next(number for number, line in enumerate(lines) if line.endswith(comment))}"


@pytest.mark.parametrize("kernel", CASES)
def test_a_fault_is_reported_under_every_schedule_and_only_when_it_is_there(emulate, kernel):
    kind, text, options = CASES[kernel]
    for seed in SEEDS:
        emulate(f"hazards.{kernel}", words(), np.int32(0), seed=seed, **options)
        with pytest.raises(Hazard) as caught:
            emulate(f"hazards.{kernel}", words(), np.int32(1), seed=seed, **options)
        assert (caught.value.kind, text in str(caught.value)) == (kind, True), str(caught.value)


def test_a_race_names_both_source_lines_and_the_warps(emulate):
    with pytest.raises(Hazard) as caught:
        emulate("hazards.read_after_write", words(), np.int32(1))
    assert "the write by warp 3 of block (0, 0, 0)" in caught.value.message
    assert line_of("the earlier write") in caught.value.message
    assert line_of("the racing read") in caught.value.where


def test_a_report_follows_inlined_calls_out_to_the_kernel(emulate):
    with pytest.raises(Hazard, match=r"wrappers.cuh:\d+ < wrappers.cuh:\d+ < hazards.cu:\d+"):
        emulate("hazards.too_few_arrivals", words(), np.int32(1))


@pytest.mark.parametrize("seed", SEEDS)
def test_blocks_that_spin_on_global_flags_take_turns(emulate, seed):
    data = words()
    emulate("grids.chain", data, *np.int32([1, 1]), grid=(6,), seed=seed)
    assert data[128:256].tolist() == [6 * thread for thread in range(128)]


@pytest.mark.parametrize(("fences", "barriers"), [(0, 1), (1, 0)])
def test_a_flag_that_does_not_release_its_data_is_a_race(emulate, fences, barriers):
    with pytest.raises(
        Hazard, match=r"race: nothing orders this read of the global array .* block \(1, 0, 0\)"
    ):
        emulate("grids.chain", words(), *np.int32([fences, barriers]), grid=(2,))


def test_spinning_on_a_block_that_cannot_start_is_a_deadlock(emulate):
    device = Device.for_target("sm_90", sm_count=2)
    with pytest.raises(Hazard, match=r"(?s)deadlock: .*spinning.*1 more blocks cannot start"):
        emulate("grids.chain", words(), *np.int32([1, 1]), grid=(3,), device=device, shared_bytes=200_000)


@pytest.mark.parametrize(("stride", "extra_passes"), [(1, 0), (2, 1), (32, 31), (33, 0)])
def test_bank_conflicts_are_counted_by_source_line_and_global_bytes_in_all(emulate, stride, extra_passes):
    statistics = emulate("grids.strided", words(), np.uint32(stride))
    assert statistics.bank_conflicts == (
        {line_of("the strided store", "grids.cu"): 4 * extra_passes} if extra_passes else {}
    )
    assert (statistics.global_bytes_read, statistics.global_bytes_written) == (512, 512)


def test_a_seed_fixes_the_schedule_and_another_changes_it(emulate):
    def order(seed):
        data = words()
        emulate("grids.finishing_order", data, grid=(16,), block=(1,), seed=seed)
        return data[1:17].tolist()

    assert order(1) == order(1) != order(2)
