"""Small models of `transformers`, and their dense twins."""

import torch
import transformers
from torch import nn

from gemm.torch.packed_layers import PackedModule

TOKENS = torch.arange(12).reshape(2, 6) * 7 % 50
SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
GATED = {**SIZES, "intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32}
CONFIGS = {
    "llama": {**GATED, "tie_word_embeddings": True, "attention_bias": True},
    "gpt2": SIZES,
    "qwen3_moe": {**GATED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {**GATED, "num_local_experts": 4},
    "gpt_oss": {**GATED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {**SIZES, "intermediate_size": 96},
    "mamba": {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1},
}


def language_model(kind="llama"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model.eval()


def with_dequantised(dense, packed):
    """The dense model, with the values that the packed one stands for."""
    for name, module in packed.named_modules():
        if isinstance(module, PackedModule):
            stock, values = (
                dense.get_submodule(name),
                {x: w.dequantize() for x, w in module.matrices().items()},
            )
            if "gate_proj" in values:
                values["gate_up_proj"] = torch.cat([values.pop("gate_proj"), values.pop("up_proj")], 1)
            is_transposed = getattr(stock, "is_transposed", not isinstance(stock, nn.Linear))
            for key, value in values.items():
                getattr(stock, key).data = value.mT.contiguous() if is_transposed else value
    return dense
