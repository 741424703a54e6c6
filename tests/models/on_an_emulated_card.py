"""Models with no backend named, on an emulated card that takes the host's tensors as its own.

test_other_cards.py runs this for each card.
"""

import copy
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import gemm
import gemm.torch
from gemm import DType, Layout, Operand
from gemm_nvidia_common import NvidiaBackend
from gemm_nvidia_common.emulated import EmulatedDevice
from gemm_reference import Reference

CAPABILITY = divmod(int(os.environ["GEMM_EMULATOR_ARCH"].removeprefix("sm_")), 10)
IS_BLACKWELL, HAS_FP8 = CAPABILITY == (10, 0), CAPABILITY >= (8, 9)
OWN = "sm100" if IS_BLACKWELL else "sm80"


class Card(EmulatedDevice):
    name = "cpu"

    def __init__(self):
        super().__init__(CAPABILITY, 4)
        self.kernels, self._memory = [], {}

    def _holding(self, addresses):
        return [self._memory[address] for address in addresses if address in self._memory]

    def reaching(self, kernel, arrays):
        """The same kernel, which may touch the bytes of those operands."""
        scratch = Operand(DType.uint8, Layout.dense((kernel.scratch_bytes,)))

        def run(operands, stream):
            self._memory = {}
            for slot, operand in {**arrays, "scratch": scratch}.items():
                address, (low, high) = getattr(operands, slot), operand.stored.byte_span
                if high > low:
                    self._memory[address] = Operand(DType.uint8, Layout.dense((high - low,))).view(
                        address + low
                    )
            self.kernels.append(kernel.name)
            kernel.run(operands, stream)

        return replace(kernel, run=run)


@pytest.fixture(scope="module")
def opened():
    card = Card()
    operands_of = {
        "build": lambda spec: spec.operands,
        "build_routing": lambda step: {**step.inputs, **step.results},
        "quantizer": lambda job: (
            {"a": job.x, "d": job.values} | ({"scale_a": job.scales} if job.scales else {})
        ),
    }

    def on_host(make, operands):
        return lambda backend, work, *rest: card.reaching(make(backend, work, *rest), operands(work))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NvidiaBackend, "device_kinds", ("cpu",))
        patch.setattr("gemm_nvidia_common.backend.open_nvidia", lambda *_: card)
        patch.setattr(Reference, "priority", None)
        for method, operands in operands_of.items():
            patch.setattr(NvidiaBackend, method, on_host(getattr(NvidiaBackend, method), operands))
        yield card


@pytest.fixture
def card(opened):
    opened.kernels.clear()
    torch.manual_seed(0)
    return opened


def ran(card, *parts):
    return any(all(part in name for part in parts) for name in card.kernels)


def decoder(family):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 4}
    config = transformers.AutoConfig.for_model(family, vocab_size=32, num_hidden_layers=1, **sizes, **counts)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def on_both(family, trains=False, on_reference=None, **options):
    """The card's logits and gradients must be those of `reference`, but for rounding."""
    stock, tokens, results = decoder(family), torch.arange(12)[None], []
    for own in ({}, {"backend": "reference", **(on_reference or {})}):
        model = gemm.torch.convert(copy.deepcopy(stock), **options | own)
        with torch.set_grad_enabled(trains):
            output = model(tokens, labels=tokens)
        results.append(
            [output.logits, *(torch.autograd.grad(output.loss, model.parameters()) if trains else ())]
        )
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).float().norm() < 0.05 * wanted.float().norm()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_gated_mlp_trains(card, batch_invariant):
    on_both("llama", trains=True, batch_invariant=batch_invariant)
    assert ran(card, OWN, "swiglu")


def test_experts_train(card):
    on_both("qwen3_moe", trains=True)
    assert ran(card, OWN, "grouped", "swiglu")
    assert ran(card, OWN, "groupedk")


@pytest.mark.parametrize("weights", ["int4", "mxfp4", "nvfp4"])
def test_packed_weights_meet_16_bit_activations(card, weights):
    on_both("qwen3_moe", weights=weights)
    assert ran(card, "sm80", "grouped")


def test_fp8_layers_quantise_their_inputs_where_the_card_has_fp8(card):
    on_both("qwen3_moe", weights="fp8", on_reference=None if HAS_FP8 else {"activations": "dense"})
    assert ran(card, OWN, "quantize") == HAS_FP8
    assert ran(card, OWN, "grouped")


@pytest.mark.skipif(not IS_BLACKWELL, reason="only its tensor cores apply these scales")
@pytest.mark.parametrize(("weights", "activations"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8")])
def test_packed_activations_meet_packed_weights(card, weights, activations):
    on_both("llama", weights=weights, activations=activations)
    assert ran(card, "sm100_quantize")
    assert ran(card, "sm100", "mxf")


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_a_weight_that_is_packed_by_hand_meets_16_bit_activations(card, kind):
    x, w = torch.randn(4, 256).bfloat16(), gemm.pack(kind(torch.randn(64, 256).numpy()), "nvfp4")
    assert gemm.verify(gemm.matmul(x, w.T), x, w.T)
    assert ran(card, "sm80")
