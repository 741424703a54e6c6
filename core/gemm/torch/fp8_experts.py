"""The block-scaled FP8 experts of `transformers`, as DeepSeek's and Qwen's checkpoints are loaded."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.integrations import finegrained_fp8, moe

from gemm.torch.aten import SQUARE_BLOCK
from gemm.torch.fp8_linear import reason_to_leave
from gemm.torch.handover import is_defined_in
from gemm.torch.obstacles import obstacle, refuse_handover
from gemm.torch.quantized import QuantizingLayer, Weight, quantized_linear
from gemm.torch.transformers_experts import STOCK, forward_around


class FP8Experts(QuantizingLayer, finegrained_fp8.FP8Experts):
    """What `convert` makes of them. It has the same parameters and state dict."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments = hidden_states, top_k_index, top_k_weights
        if reason := self._reason_to_hand_over() or obstacle(("the input", hidden_states)):
            refuse_handover(reason, self.batch_invariant, self.backend)
            return super().forward(*arguments)
        count = int(self.down_proj.shape[0])
        return forward_around(self._of_rows, count, arguments, self.batch_invariant, self.backend)

    def quantized_weight(self) -> Weight | None:
        return None if self._reason_to_hand_over() else self._weight("down_proj")

    def _of_rows(self, rows: Tensor, ends: Tensor) -> Tensor:
        settings = self.batch_invariant, self.backend, ends
        z = quantized_linear(rows, self._weight("gate_up_proj"), None, *settings)
        return quantized_linear(self._apply_gate(z), self._weight("down_proj"), None, *settings)

    def _weight(self, name: str) -> Weight:
        return Weight(getattr(self, name).detach(), getattr(self, f"{name}_scale_inv").detach().float())

    def _reason_to_hand_over(self) -> str | None:
        config: Any = self.config
        if not is_defined_in(finegrained_fp8.FP8Experts.forward, moe.__name__):
            return "FP8Experts.forward has been replaced"
        if config._experts_implementation not in STOCK:
            return f"the experts implementation is {config._experts_implementation}"
        if not self.has_gate or getattr(self, "has_post_expert_norm", False):
            return "the experts have no gate, or end in a norm"
        if self.down_proj.shape[-1] % SQUARE_BLOCK[0]:  # each half has blocks of its own
            return "the gate's halves are not whole blocks"
        return reason_to_leave(self, self.gate_up_proj) or reason_to_leave(self, self.down_proj)
