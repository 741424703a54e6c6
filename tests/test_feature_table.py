"""The README's table of features says what each backend declares."""

import re
from pathlib import Path

from gemm import DType
from gemm.runtime.dispatch import find_backend

README = Path(__file__).parents[1] / "README.md"

#: The input types, features and packed pairs that each row stands for.
ROWS = {
    "fp16 and bf16": {DType.fp16, DType.bf16},
    "FP8, int8 and tf32": {DType.e4m3, DType.e5m2, "mixed_fp8", DType.int8, "wide_int8", "tf32"},
    "True fp32": {DType.fp32},
    "fp64": {DType.fp64},
    "Bias, C, scales and activations": {"bias", "c", "scale", "relu", "relu2", "gelu", "gelu_tanh", "silu"},
    "Gates and their gradients": {"swiglu", "geglu", "geglu_tanh", "separate_up", "gate_gradient"},
    "Block-scaled FP8": {DType.e4m3, "block_scale"},
    "Packed weights beside fp16 or bf16": {
        (a, b) for a in ("fp16", "bf16") for b in ("int4", "fp8", "mxfp8", "mxfp4", "nvfp4")
    },
    "Both factors in MXFP8, MXFP4 or NVFP4": {(name, name) for name in ("mxfp8", "mxfp4", "nvfp4")},
    "Experts and their gradients": {"grouped", "grouped_k", "routing"},
    "Batch invariance": {"batch_invariant"},
}


def declared(name):
    capabilities = find_backend(name).capabilities
    return {*capabilities.dtypes, *capabilities.features, *capabilities.packed}


def test_a_cell_says_yes_where_the_backend_declares_the_feature_and_nowhere_else():
    [table] = re.findall(r"^\| Feature \|.*?\n\n", README.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    lines = re.sub(r"\]\(.*?\)|[\[`]", "", table).strip().splitlines()
    (_, *backends), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert backends == ["sm100", "sm90", "sm80", "musa", "reference"]
    assert {title: cells for title, *cells in rows} == {
        title: ["Yes" if needs <= declared(name) else "No" for name in backends]
        for title, needs in ROWS.items()
    }
