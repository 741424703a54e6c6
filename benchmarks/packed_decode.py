"""Llama-3-8B's layers in int4 against bf16: one step of decoding at batch 1, in a CUDA graph."""

import copy

import llama
import torch
import transformers
from graph_race import race_graphs

import gemm.torch

#: Of the result's norm, against the same weights in fp32.
SHARE = 2**-5


def step_of(model, tokens):
    return llama.decode(model, tokens, "last_hidden_state")


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name(), "and transformers", transformers.__version__)
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = transformers.LlamaModel(llama.CONFIG).eval().bfloat16()
        tokens = torch.randint(llama.CONFIG.vocab_size, (1, llama.CONTEXT))
    packed = gemm.torch.convert(copy.deepcopy(stock), weights="int4")
    for name, layer in stock.named_modules():  # so that all the contestants have the same weights
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(packed.get_submodule(name).matrices()["weight"].dequantize())
    wanted = step_of(copy.deepcopy(stock).float(), tokens)()
    works = [step_of(model, tokens) for model in (packed, stock, gemm.torch.convert(copy.deepcopy(stock)))]
    for work in works:  # outside any capture
        work()
    ours, theirs, dense = race_graphs(works, lambda found: (found - wanted).norm() < SHARE * wanted.norm())
    print(f"int4 {ours * 1e6:.1f} µs: {theirs / ours:.3f}× stock bf16, {dense / ours:.3f}× converted bf16")


if __name__ == "__main__":
    main()
