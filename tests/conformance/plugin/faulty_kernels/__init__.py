"""Kernels with one fault each, and the clause that is meant to catch it."""

from faulty_kernels import arithmetic, epilogues, gates, groups, memory, repetition, tiles
from faulty_kernels.register import FAULTS

__all__ = ["FAULTS", "arithmetic", "epilogues", "gates", "groups", "memory", "repetition", "tiles"]
