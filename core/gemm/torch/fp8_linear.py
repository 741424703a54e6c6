"""The block-scaled FP8 layer of `transformers`, as DeepSeek's and Qwen's checkpoints are loaded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import finegrained_fp8

from gemm.torch.aten import SQUARE_BLOCK
from gemm.torch.handover import is_defined_in
from gemm.torch.obstacles import obstacle, refuse_handover
from gemm.torch.offers import multiplies_fp8_blocks
from gemm.torch.quantized import QuantizingLayer, Weight, quantized_linear


class FP8Linear(QuantizingLayer, finegrained_fp8.FP8Linear):
    """What `convert` makes of one. It has the same parameters and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if reason := self._reason_to_hand_over() or (
            type(input) is not Tensor and obstacle(("the input", input))
        ):
            refuse_handover(reason, self.batch_invariant, self.backend)
            return super().forward(input)
        return quantized_linear(input, self._weight(), self.bias, self.batch_invariant, self.backend)

    def quantized_weight(self) -> Weight | None:
        return None if self._reason_to_hand_over() else self._weight()

    def _weight(self) -> Weight:
        """It gets no gradient in `transformers` either. Its scales may be stored as powers of two."""
        return Weight(self.weight.detach(), self.weight_scale_inv.detach().float())

    def _reason_to_hand_over(self) -> str | None:
        if not is_defined_in(finegrained_fp8.FP8Linear.forward, finegrained_fp8.__name__):
            return "FP8Linear.forward has been replaced"
        return reason_to_leave(self, self.weight)


def reason_to_leave(module: Any, weight: Tensor) -> str | None:
    """Why gemm does not multiply by that weight of one of the library's FP8 modules."""
    if weight.dtype != torch.float8_e4m3fn or tuple(module.block_size or ()) != SQUARE_BLOCK:
        return "the weight is not e4m3 in blocks of 128 by 128"
    if module.activation_scheme != "dynamic":
        return "the input has a fixed scale"
    if type(weight) is not torch.nn.Parameter:
        return f"the weight is a {type(weight).__name__}"
    if not multiplies_fp8_blocks(weight.device, module.backend):
        return f"no backend multiplies block-scaled FP8 on {weight.device}"
    return None
