"""Runs PTX on a CPU, and reports the races that a GPU would let pass.

`ptx` parses a kernel, and `decoder` turns each instruction into steps, as a module of `instructions` defines
them. `launcher` builds a `Grid`, whose clusters hold blocks of warpgroups, and `scheduler` runs them.

Read two modules first, since the others use their words. `lanes` defines a set of lanes, and the poison and
taint that mark undefined bytes. `clocks` defines the agents and stamps by which races are found.
"""

from gemm_emulator.device import Device
from gemm_emulator.errors import EmulatorError, Hazard, InvalidLaunch, UnsupportedPtx
from gemm_emulator.global_memory import Scratch
from gemm_emulator.launcher import Argument, launch
from gemm_emulator.statistics import Statistics
from gemm_emulator.tensor_map import TensorMap

__all__ = [
    "Argument",
    "Device",
    "EmulatorError",
    "Hazard",
    "InvalidLaunch",
    "Scratch",
    "Statistics",
    "TensorMap",
    "UnsupportedPtx",
    "launch",
]
