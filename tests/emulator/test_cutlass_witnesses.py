"""NVIDIA's own Blackwell GEMMs are exact on the emulator, with no false hazard.

They are compiled from the headers in the `nvidia-cutlass` package, by the nvcc of `nvidia-cuda-nvcc`.
`pip install '.[witnesses]'` brings both.
"""

import hashlib
import importlib.metadata
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemm_emulator
from gemm_emulator.tensor_map import ELEMENT_BYTES

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parent / "kernels" / "cutlass_gemm.cu"
TYPES = {
    "half_t": np.float16,
    "bfloat16_t": ml_dtypes.bfloat16,
    "float_e4m3_t": ml_dtypes.float8_e4m3fn,
    "tfloat32_t": np.float32,
    "float": np.float32,
    "int8_t": np.int8,
    "int32_t": np.int32,
}
#: By their numbers in cuda.h.
MAP_TYPES = dict(enumerate(list(ELEMENT_BYTES)[:-1])) | {11: "tfloat32"}
SWIZZLES = (0, 32, 64, 128)
#: CUTLASS is laxer than the ISA. It has no tcgen05.fence, and initialises one mbarrier after its last fence.
EXCUSED = ["tcgen05.fence", "fence.mbarrier_init"]


@dataclass(frozen=True)
class Witness:
    input: str
    output: str
    layout: str
    tile: tuple
    cluster: tuple
    pair: bool = True

    @property
    def macros(self):
        orders = {
            f"{x}_LAYOUT": "RowMajor" if o == "r" else "ColumnMajor"
            for x, o in zip("ABD", self.layout, strict=True)
        }
        sizes = zip(("TILE_M", "TILE_N", "CLUSTER_M", "CLUSTER_N"), self.tile + self.cluster, strict=True)
        total = "int32_t" if self.input == "int8_t" else "float"
        return {
            "INPUT": self.input,
            "OUTPUT": self.output,
            "SUM": total,
            "PAIR": int(self.pair),
            **orders,
            **dict(sizes),
        }


WITNESSES = {
    "pairs with multicast": Witness("bfloat16_t", "bfloat16_t", "rcr", (256, 128), (4, 2)),
    "MN-major, loaded as 16x256b": Witness("half_t", "half_t", "crc", (256, 256), (2, 1)),
    "tf32 in pairs of 64 rows": Witness("tfloat32_t", "float", "rcr", (128, 128), (2, 2)),
    "fp8 in single blocks": Witness("float_e4m3_t", "bfloat16_t", "rcr", (128, 64), (2, 2), pair=False),
    "int8": Witness("int8_t", "int32_t", "rcr", (256, 128), (2, 1)),
    "single blocks of 64 rows": Witness("half_t", "half_t", "rrr", (64, 128), (1, 1), pair=False),
}


def package_folder(name, inside):
    try:
        return Path(importlib.metadata.distribution(name).locate_file(inside))
    except importlib.metadata.PackageNotFoundError:
        pytest.fail(f"{name} is not installed; `pip install '.[witnesses]'` brings it")


def built(witness, cache):
    """The kernel's PTX, and a host program that prints its launch. A build takes a minute or two."""
    toolkit = package_folder("nvidia-cuda-nvcc", "nvidia/cu13")
    cutlass = package_folder("nvidia-cutlass", "cutlass_library/source")
    flags = [
        "-std=c++17",
        "-w",
        "--expt-relaxed-constexpr",
        "-DNDEBUG",
        "-gencode=arch=compute_100a,code=compute_100a",
    ]
    flags += [f"-D{name}={value}" for name, value in witness.macros.items()]
    versions = [importlib.metadata.version(name) for name in ("nvidia-cuda-nvcc", "nvidia-cutlass")]
    folder = cache / hashlib.sha256(repr((flags, versions, SOURCE.read_bytes())).encode()).hexdigest()[:16]
    if not (folder / "launch").exists():
        folder.mkdir(exist_ok=True)
        flags += [f"-I{cutlass / part}" for part in ("include", "tools/util/include")]
        command = [toolkit / "bin" / "nvcc", *flags, f"-L{toolkit / 'lib'}", "--keep", SOURCE, "-o", "launch"]
        subprocess.run(command, cwd=folder, check=True, env=os.environ | {"TMPDIR": str(folder)})
        for path in folder.iterdir():
            if path.suffix != ".ptx" and path.name != "launch":
                path.unlink()
    return (folder / "cutlass_gemm.ptx").read_text(), folder / "launch"


def launch_of(program, *numbers):
    """Its parameters hold the emulator's tensor maps in place of the driver's."""
    output = subprocess.run([program, *map(str, numbers)], capture_output=True, text=True, check=True).stdout
    *maps, launch, parameters = (line.split()[1:] for line in output.splitlines())
    packed = bytearray.fromhex(parameters[0])
    for number, kind, swizzle, address, *axes in (map(int, words) for words in maps):
        tensor = gemm_emulator.TensorMap(
            address, MAP_TYPES[kind], axes[::3], axes[4::3], axes[2::3], SWIZZLES[swizzle]
        )
        while (at := packed.find(f"tensor map {number}\0".encode()) - 16) >= 0:
            packed[at : at + 128] = bytes(tensor)
    *grid, threads, shared_bytes = map(int, launch)
    return {"grid": grid, "block": (threads,), "shared_bytes": shared_bytes, "args": [bytes(packed)]}


@pytest.mark.parametrize("name", WITNESSES)
def test_a_cutlass_kernel_is_exact_and_free_of_hazards(name, request):
    witness = WITNESSES[name]
    ptx, program = built(witness, request.config.cache.mkdir("cutlass"))
    m, n, k, batch = 1040, 528, 1360 // np.dtype(TYPES[witness.input]).itemsize // 16 * 16, 2
    random = np.random.default_rng(0)

    def matrices(rows, columns, kind, order):
        values = random.integers(-2, 3, (batch, rows, columns) if order == "r" else (batch, columns, rows))
        return values.astype(TYPES[kind]) if order == "r" else values.astype(TYPES[kind]).transpose(0, 2, 1)

    a, b = matrices(m, k, witness.input, witness.layout[0]), matrices(k, n, witness.input, witness.layout[1])
    c, d = (matrices(m, n, witness.output, witness.layout[2]) for _ in "cd")
    wanted = (2 * a.astype(float) @ b.astype(float) - c.astype(float)).astype(d.dtype)
    launch = launch_of(program, m, n, k, batch, *(array.ctypes.data for array in (a, b, c, d)))
    launch |= {"cluster": witness.cluster, "memory": [a, b, c, d]}
    launch["device"] = gemm_emulator.Device.for_target(
        "sm_100a", sm_count=2 * np.prod(witness.cluster).item()
    )
    for seed in range(2):
        d[...] = 77
        statistics = gemm_emulator.launch(ptx, "witness_gemm", seed=seed, excuse=EXCUSED, **launch)
        assert np.array_equal(d, wanted)
        assert statistics.cancelled_clusters >= 4
    with pytest.raises(gemm_emulator.Hazard, match=r"tcgen05\.fence is missing"):
        gemm_emulator.launch(ptx, "witness_gemm", excuse=EXCUSED[1:], **launch)
