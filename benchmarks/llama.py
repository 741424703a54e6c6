"""Four layers of Llama-3-8B's shape, with random weights, before and after `gemm.torch.convert`."""

import copy
from functools import partial

import torch
import transformers
from graph_race import race_graphs, seconds

import gemm.torch
from gemm_tools.bench.race import race

CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
PROMPTS, BATCHES, CONTEXT = (512, 2048, 4096), (1, 16, 64), 256
#: The converted model may stray this much further from the fp32 model than the stock one does.
TOLERANCE = 1.1


def prefill(model, tokens):
    return lambda: model(tokens, logits_to_keep=1).logits


def decode(model, tokens, output="logits"):
    """One step, which then forgets its token, so that it can be repeated."""
    cache = model(tokens[:, :-1], logits_to_keep=1).past_key_values
    kept = [(layer, layer.keys, layer.values) for layer in cache.layers]

    def step():
        for layer, keys, values in kept:
            layer.keys, layer.values = keys, values
        return model(tokens[:, -1:], past_key_values=cache)[output]

    return step


def race_eagerly(works, check):
    outputs = {}
    times = race([partial(seconds, lambda w=w: outputs.update({w: w()})) for w in works], rounds=40)
    if not all(map(check, outputs.values())):
        raise SystemExit("a timed output is wrong")
    return times


def compare(label, works, run_race) -> None:
    ours, stock, precise = works
    wanted = precise()

    def error(logits):
        return ((logits - wanted).norm() / wanted.norm()).item()

    errors = error(ours()), error(stock())
    after, before = run_race([ours, stock], lambda logits: error(logits) <= TOLERANCE * errors[1])
    print(
        f"{label:28}{after * 1e3:7.3f} ms against {before * 1e3:7.3f}: {before / after:.3f}×; "
        f"distance from fp32 {errors[0]:.4f} against {errors[1]:.4f}"
    )


def contestants():
    """The converted model, the stock one, and the same in fp32."""
    with torch.device("cuda"):
        stock = transformers.LlamaForCausalLM(CONFIG).eval().bfloat16()
    return gemm.torch.convert(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float()


def race_prefill(models, length) -> None:
    tokens = torch.randint(CONFIG.vocab_size, (1, length), device="cuda")
    compare(f"eager prefill of {length}", [prefill(model, tokens) for model in models], race_eagerly)


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name(), "and transformers", transformers.__version__)
    torch.manual_seed(0)
    models = contestants()
    for length in PROMPTS:
        race_prefill(models, length)
    for batch in BATCHES:
        tokens = torch.randint(CONFIG.vocab_size, (batch, CONTEXT), device="cuda")
        compare(f"graph decode, batch {batch}", [decode(model, tokens) for model in models], race_graphs)


if __name__ == "__main__":
    main()
