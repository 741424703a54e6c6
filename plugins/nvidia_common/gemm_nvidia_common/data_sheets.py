"""NVIDIA cards as their published figures have them, to plan for with no GPU. Rates are dense peaks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

from gemm import Unsupported
from gemm.contract import Roofline
from gemm.diagnostics import DataSheet
from gemm_kit import Launch
from gemm_nvidia_common.card import Card, NvidiaDevice


class NvidiaSheet(DataSheet, NvidiaDevice):
    def __init__(
        self,
        description: str,
        card: Card,
        roofline: Roofline | None,
        clusters: Mapping[int, int] | None = None,
    ) -> None:
        """`clusters` holds how many of each size ran at once on one such card. Others differ a little."""
        super().__init__("cuda", description, roofline)
        self.card, self._clusters = card, clusters or {}

    @classmethod
    def of(cls, device: NvidiaDevice) -> NvidiaSheet:
        """A card that is present, as another process can plan for it."""
        clusters = {size: device.resident_clusters(size, 1) for size in device.card.cluster_sizes}
        return cls(device.description, device.card, device.roofline, clusters)

    def resident_clusters(self, cluster_size: int, blocks_per_sm: int) -> int:
        return self._clusters.get(cluster_size, self.card.sm_count // cluster_size) * blocks_per_sm

    def prepare(self, launches: Sequence[Launch]) -> NoReturn:
        raise Unsupported(f"the {self.description} is known here only from its data sheet")


def _card(capability: tuple[int, int], sm_count: int, shared_kib: int) -> Card:
    return Card(capability, sm_count, (shared_kib - 1) << 10, shared_kib << 10)


def _peaks(half: float, tf32: float, fp32: float, fp64: float, terabytes: float, **others: float) -> Roofline:
    tflops = dict.fromkeys(("e4m3", "e5m2", "int8"), 2 * half) | others
    tflops |= {"fp16": half, "bf16": half, "tf32": tf32, "fp32": fp32, "fp64": fp64}
    return Roofline({name: rate * 1e12 for name, rate in tflops.items()}, terabytes * 1e12)


_HOPPER, _HOPPER_CLUSTERS = _card((9, 0), 132, 228), {3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}

SHEETS: Mapping[str, NvidiaSheet] = {
    "a100": NvidiaSheet("NVIDIA A100 SXM 80GB", _card((8, 0), 108, 164), _peaks(312, 156, 19.5, 19.5, 2.04)),
    "rtx4090": NvidiaSheet(
        "NVIDIA RTX 4090", _card((8, 9), 128, 100), _peaks(165, 82.6, 82.6, 1.29, 1.01, int8=661)
    ),
    "h100": NvidiaSheet("NVIDIA H100 SXM", _HOPPER, _peaks(989, 495, 67, 67, 3.35), _HOPPER_CLUSTERS),
    "h200": NvidiaSheet("NVIDIA H200 SXM", _HOPPER, _peaks(989, 495, 67, 67, 4.8), _HOPPER_CLUSTERS),
    "b200": NvidiaSheet(
        "NVIDIA B200", _card((10, 0), 148, 228), _peaks(2250, 1100, 75, 37, 7.7), {4: 33, 8: 15}
    ),
}
