"""The ways in which a kernel can be fed with A and B."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gemm import Spec
from gemm_nvidia_common import Lowered, lower, lower_in_place
from gemm_nvidia_sm90.config import Load


class Feed(NamedTuple):
    """The fields of a `Config` that decide what is copied first, and what then loads it."""

    repack: bool = False
    load: Load = "tma"

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Feed:
        return cls(**{name: fields[name] for name in cls._fields if name in fields})

    def lowered(self, spec: Spec, swap: bool = False, parts: int = 1) -> Lowered:
        if self.load != "element" or self.repack or not (spec.a.layout.order and spec.b.layout.order):
            return lower(spec, swap, parts, self.repack)
        lowered = lower_in_place(spec, parts)
        return replace(lowered, product=lowered.product.transposed()) if swap else lowered
