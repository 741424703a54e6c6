"""Each reader against its format's own package, bit for bit, on files that the package wrote.

The `witnesses` extra has compressed-tensors and torchao. A test skips if its package is missing. gptqmodel
and gpt-oss ask for another PyTorch or Python, but run beside ours once they are installed with --no-deps.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import gemm
import gemm.torch

from .tiny_models import language_model

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(64).reshape(2, 32) * 7 % 128


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "vocab_size": 128}
    config = transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():  # a group with no negative value has a zero point of 0
        model.model.layers[0].mlp.up_proj.weight[3].abs_()
    return model


def linears(model):
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


def assert_same_bits(w, expected):
    """A package may give 16 bits, and has then rounded each exact value once."""
    found = w.to("cpu").dequantize().to(expected.dtype)
    assert found.shape == expected.shape
    assert expected.abs().max() > 0
    assert torch.equal(found.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def write_with_compressed_tensors(model, preset, folder, **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for layer in linears(model).values():
        weight = layer.weight.data
        down, across = torch.atleast_2d(layer.weight_scale).shape
        blocks = weight.unflatten(1, (across, -1)).unflatten(0, (down, -1))
        factor = None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = factor = generate_gparam(weight.min(), weight.max())
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, factor)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(value.reshape(getattr(layer, name).shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="200KB" if model.config.vocab_size < 1000 else "50MB")
    compressor.update_config(folder)
    return compressor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        *(
            (preset, {})
            for preset in [
                "W4A16",
                "W4A16_ASYM",
                "FP8",
                "FP8_DYNAMIC",
                "FP8_BLOCK",
                "NVFP4",
                "MXFP4",
                "MXFP8",
            ]
        ),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}),
        ("W4A16", {"group_size": 32, "actorder": "weight"}),
    ],
)
def test_compressed_tensors(preset, changes, dtype, tmp_path):
    pytest.importorskip("compressed_tensors")
    compressor = write_with_compressed_tensors(model := llama(dtype), preset, tmp_path, **changes)
    assert (tmp_path / "model.safetensors.index.json").exists()
    compressor.decompress_model(model)
    for name, layer in linears(model).items():
        assert_same_bits(gemm.load_weight(tmp_path, name), layer.weight.data)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in ("int4", "fp8", "mxfp8", "mxfp4", "nvfp4")),
        ("int4", {"group_size": 32, "zero_points": True}),
        ("int4", {"group_size": "row", "zero_points": True}),
        ("fp8", {"group_size": "row"}),
    ],
)
def test_transformers_loads_what_gemm_saves(format, options, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = llama(torch.bfloat16)
    packed = {name: gemm.pack(layer.weight, format, **options) for name, layer in linears(model).items()}
    if options:
        rest = {
            name: x for name, x in model.state_dict().items() if name.removesuffix(".weight") not in packed
        }
        model.config.save_pretrained(tmp_path)
        gemm.save_weights(tmp_path, packed | rest)
    else:
        gemm.torch.convert(model, weights=format).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded(TOKENS)  # which decompresses it
    for name, layer in linears(loaded).items():
        if format == "fp8":  # it rounds fp32 scales to the model's type
            torch.testing.assert_close(layer.weight.float(), packed[name].dequantize(), rtol=2**-7, atol=0)
        else:
            assert_same_bits(packed[name], layer.weight.data)


@pytest.mark.filterwarnings("ignore:convert left")
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_transformers_loads_the_experts_that_gemm_saves(kind, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = gemm.torch.convert(language_model(kind).bfloat16(), weights="mxfp4")
    model.save_pretrained(tmp_path)
    theirs, ours = (
        x.model.layers[0].mlp.experts
        for x in (transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model)
    )
    stacks = (*theirs.gate_up_proj.data.chunk(2, 1), theirs.down_proj.data)
    for w, stack in zip(ours.matrices().values(), stacks, strict=True):
        assert_same_bits(w, stack)


@pytest.mark.parametrize(
    ("version", "sym", "desc_act"), [("gptq", True, True), ("gptq", False, False), ("gptq_v2", False, True)]
)
def test_gptqmodel(version, sym, desc_act, tmp_path, monkeypatch):
    gptqmodel = pytest.importorskip("gptqmodel")
    monkeypatch.chdir(tmp_path)  # for its logs
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # its default on two cores is fewer than it needs
    llama(torch.float16).save_pretrained("dense")
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained("dense")
    config = gptqmodel.QuantizeConfig(
        bits=4, group_size=32, sym=sym, desc_act=desc_act, format=version, device="cpu", offload_to_disk=False
    )
    model = gptqmodel.GPTQModel.load("dense", config)
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in TOKENS])
    model.save("quantised")

    def check_layers_of(folder):
        theirs = gptqmodel.GPTQModel.load(folder, device="cpu", backend="torch", dtype=torch.float16).model
        for name, layer in linears(theirs).items():
            assert_same_bits(w := gemm.load_weight(folder, name), layer.dequantize_weight().T)
            assert (w.packing.format.permuted, w.packing.format.zero_points) == (desc_act, not sym)
        return {name: gemm.load_weight(folder, name) for name in linears(theirs)}

    packed = check_layers_of("quantised")
    theirs = gptqmodel.GPTQModel.load("quantised", device="cpu", backend="torch", dtype=torch.float16).model
    with torch.no_grad():
        found, expected = (
            gemm.torch.load_model("quantised", dtype="fp16")(TOKENS).logits,
            theirs(TOKENS).logits,
        )
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)
    if desc_act:
        stored = load_file("quantised/model.safetensors")
        rest = {name: x for name, x in stored.items() if name.rpartition(".")[0] not in packed}
        llama().config.save_pretrained("saved")
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained("saved")
        gemm.save_weights("saved", packed | rest)
        check_layers_of("saved")


def test_autoawq(tmp_path):
    pytest.importorskip("awq")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    layer, config = llama(torch.float16).model.layers[0].mlp.up_proj, AwqConfig(q_group_size=64)
    quantizer = SimpleNamespace(group_size=64, zero_point=True, w_bit=4)
    layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, layer.weight.data)
    theirs = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    save_file(theirs.state_dict(prefix="up."), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config.to_transformers_dict()}))
    expected = dequantize_gemm(theirs.qweight, theirs.qzeros, theirs.scales, 4, 64)
    assert_same_bits(gemm.load_weight(tmp_path, "up"), expected.T)


def test_modelopt(tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = quantization.quantize(llama(torch.bfloat16), quantization.NVFP4_DEFAULT_CFG, lambda m: m(TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for name in linears(model):
        codes, scale, factor = (stored[f"{name}.weight{part}"] for part in ("", "_scale", "_scale_2"))
        theirs = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        expected = theirs.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
        # Its table has +0 for the code of −0.
        assert torch.equal(gemm.load_weight(tmp_path, name).to("cpu").dequantize(), expected)


def test_gpt_oss(tmp_path):
    """Its package has no writer, so torchao makes the codes."""
    weights = pytest.importorskip("gpt_oss.torch.weights")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    scales, codes = mx.to_mx(torch.randn(3, 24, 2880), torch.float4_e2m1fn_x2, 32)
    scales, blocks = (
        scales.view(torch.uint8).reshape(3, 24, 90),
        codes.view(torch.uint8).reshape(3, 24, 90, 16),
    )
    name = "block.0.mlp.mlp1_weight"
    save_file({f"{name}.blocks": blocks, f"{name}.scales": scales}, tmp_path / "model.safetensors")
    assert_same_bits(
        gemm.load_weight(tmp_path, name), weights.Checkpoint(tmp_path, torch.device("cpu")).get(name)
    )

    transformers.GptOssConfig(quantization_config=transformers.Mxfp4Config()).save_pretrained(tmp_path)
    save_file({"down_proj_blocks": blocks, "down_proj_scales": scales}, tmp_path / "model.safetensors")
    assert_same_bits(gemm.load_weight(tmp_path, "down_proj").T, convert_moe_packed_tensors(blocks, scales))


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_the_block_fp8_of_transformers(scale_fmt, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(scale_fmt=scale_fmt))
    stored = Fp8Quantize(quantizer).convert({"up.weight": llama().model.layers[0].mlp.up_proj.weight.data})
    save_file(stored, tmp_path / "model.safetensors")
    transformers.Qwen3Config(**vars(quantizer)).save_pretrained(tmp_path)
    expected = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
    assert_same_bits(gemm.load_weight(tmp_path, "up"), expected)


@pytest.mark.parametrize(
    ("preset", "changes", "tolerance"),
    [
        ("W4A16_ASYM", {"group_size": 64}, 1e-3),  # it takes only whole groups, and K is 576
        ("MXFP4A16", {}, 1e-3),
        ("NVFP4A16", {}, 0.25),  # it rounds these weights to bf16, and gemm keeps them exact
    ],
)
def test_smollm2_gives_the_logits_of_compressed_tensors(preset, changes, tolerance, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM)("The capital of France", return_tensors="pt")
    with torch.no_grad():
        dense = model(**prompt).logits
        write_with_compressed_tensors(model, preset, tmp_path, **changes).decompress_model(model)
        expected, found = (x(**prompt).logits for x in (model.float(), gemm.torch.load_model(tmp_path)))
    assert (dense - expected).abs().max() > 5
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
