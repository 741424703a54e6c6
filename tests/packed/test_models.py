"""Models with packed weights: `convert(weights=...)`, `load_model`, and their state."""

import copy
import io
import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gemm
import gemm.torch
from gemm.contract import PlaneOrder
from gemm.torch.packed_layers import PackedExperts, PackedLinear, PackedModule
from gemm_reference import Reference

from .tiny_models import GATED, TOKENS, language_model, with_dequantised

pytestmark = pytest.mark.filterwarnings("ignore:convert left")


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(40, 24), nn.GELU(), nn.Linear(24, 8, bias=False))


class Tiled(Reference):
    def plane_orders(self, packing, device):
        return {"codes": PlaneOrder((2, 8), (4, 2), (3, 0, 2, 5, 1, 4))}


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *[("llama", "int4"), ("gpt2", "fp8"), ("phi3", "int4"), ("mamba", "int4")],
        *[("qwen3_moe", "nvfp4"), ("mixtral", "mxfp8"), ("gpt_oss", "mxfp4")],
    ],
)
@pytest.mark.slow_unless(lambda kind: kind in ("llama", "qwen3_moe"))
def test_a_packed_model_computes_trains_saves_and_loads(kind, format, tmp_path):
    model = gemm.torch.convert(language_model(kind), weights=format, activations="dense")
    twin = with_dequantised(language_model(kind), model)
    found, expected = (x(TOKENS, labels=TOKENS) for x in (model, twin))
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    gradients = (
        torch.autograd.grad(output.loss, x.get_input_embeddings().weight)
        for output, x in [(found, model), (expected, twin)]
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert not isinstance(model.lm_head, PackedModule)
    assert any(isinstance(x, PackedExperts) for x in model.modules()) == (
        kind in ("qwen3_moe", "mixtral", "gpt_oss")
    )

    model.save_pretrained(tmp_path, max_shard_size="20KB")
    loaded = gemm.torch.load_model(tmp_path)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded(TOKENS).logits, found.logits, atol=1e-5, rtol=1e-5)
    assert torch.equal(*(x.generate(TOKENS, max_new_tokens=2, do_sample=False) for x in (loaded, twin)))
    loaded.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())


@pytest.mark.slow
def test_the_experts_of_gpt_oss_alone_are_saved_in_its_own_format(tmp_path):
    pytest.importorskip("accelerate")

    def experts_only(name, weight):
        return gemm.pack(weight, "mxfp4") if weight.ndim == 3 else None

    model = gemm.torch.convert(language_model("gpt_oss").bfloat16(), weights=experts_only)
    model.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.experts.down_proj_blocks" in load_file(tmp_path / "model.safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    with torch.no_grad():
        found, expected = (
            nn.Module.float(x)(TOKENS).logits for x in (gemm.torch.load_model(tmp_path), theirs)
        )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_tied_head_that_was_packed_is_loaded_with_its_own_values(tmp_path):
    model = gemm.torch.convert(language_model(), weights=lambda _, weight: gemm.pack(weight, "int4"))
    model.save_pretrained(tmp_path)
    loaded = gemm.torch.load_model(tmp_path, dtype="auto")
    assert isinstance(loaded.lm_head, PackedModule)
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.fixture
def saved(tmp_path):
    gemm.torch.convert(language_model(), weights="int4").save_pretrained(tmp_path)
    return tmp_path


def test_numpys_fp64_is_not_taken_for_no_type_though_it_equals_none(saved):
    assert gemm.torch.load_model(saved, dtype=np.dtype("float64")).dtype is torch.float64


def test_loading_makes_no_dense_copy_of_a_quantised_weight(saved):
    shapes = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    with Watcher():
        model = gemm.torch.load_model(saved, dtype="bf16")
    assert shapes
    assert shapes.isdisjoint({(96, 64), (64, 96), (64, 64)})
    assert model(TOKENS).logits.dtype == torch.bfloat16
    assert gemm.torch.warm(model, 4)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"model.norm.weight": None}, {}, "the tensor model.norm.weight is missing"),
        ({f"{UP}.weight_scale": None}, {}, "up_proj: its tensor weight_scale is missing"),
        ({f"{UP}.bias": torch.ones(96)}, {}, "up_proj.bias has no place"),
        ({"model.layers.0.mlp.act.scales": torch.ones(96)}, {}, "act.scales has no place"),
        (
            {"model.embed_tokens.weight": torch.ones(50, 64).char()},
            {},
            "embed_tokens is quantised, and is no",
        ),
        ({}, {"intermediate_size": 128}, r"it has shape \(96, 64\), where the model has \(128, 64\)"),
        ({}, {"vocab_size": 60}, r"embed_tokens.weight has shape \(50, 64\), where the model has \(60, 64\)"),
        ({}, {"architectures": ["pipeline"]}, "no model of transformers"),
        ({}, {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "custom code"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_gets_one_clear_error(saved, tensors, config, message):
    stored = load_file(saved / "model.safetensors") | tensors
    save_file({name: x.clone() for name, x in stored.items() if x is not None}, saved / "model.safetensors")
    (saved / "config.json").write_text(json.dumps(json.loads((saved / "config.json").read_text()) | config))
    with pytest.raises(gemm.GemmError, match=f"cannot load the model .*{message}"):
        gemm.torch.load_model(saved)


def test_another_model_of_the_same_config_stays_dense():
    dense = language_model()
    packed = gemm.torch.convert(type(dense)(dense.config), weights="fp8")
    assert [hasattr(x.model.config, "quantization_config") for x in (dense, packed)] == [False, True]


def test_a_model_whose_part_was_packed_is_saved_whole_once_it_is_converted(tmp_path):
    model = language_model()
    gemm.torch.convert(model.model.layers[0].mlp, weights="int4")
    gemm.torch.convert(model).save_pretrained(tmp_path)
    torch.testing.assert_close(gemm.torch.load_model(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_a_second_format_is_not_ignored_in_silence():
    model = gemm.torch.convert(mlp(), weights="int4")
    with pytest.warns(UserWarning, match="packed already keeps its format"):
        gemm.torch.convert(model, weights="mxfp4")


def rename(folder, old, new):
    """Its tensors, and the targets of its settings."""
    stored = load_file(folder / "model.safetensors")
    renamed = {name.replace(old, new): x.clone() for name, x in stored.items()}
    assert renamed.keys() != stored.keys()
    save_file(renamed, folder / "model.safetensors")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("mixtral", ".mlp.", ".block_sparse_moe."),
        ("mixtral", ".w1", ".gate_proj"),
        ("gpt2", "transformer.", ""),
    ],
)
@pytest.mark.slow_unless(lambda old: old == ".mlp.")
def test_layers_are_found_under_the_names_that_transformers_would_change(kind, old, new, tmp_path):
    model = gemm.torch.convert(language_model(kind), weights="int4")
    model.save_pretrained(tmp_path)
    rename(tmp_path, old, new)
    torch.testing.assert_close(gemm.torch.load_model(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.slow
def test_the_language_model_within_a_larger_one_is_found(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision), text_config=transformers.LlamaConfig(**GATED)
    )
    model = gemm.torch.convert(transformers.LlavaForConditionalGeneration(config).eval(), weights="int4")
    model.save_pretrained(tmp_path)
    rename(tmp_path, "model.language_model.", "language_model.model.")
    torch.testing.assert_close(gemm.torch.load_model(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_a_layer_whose_values_transformers_would_rearrange_is_refused(saved, monkeypatch):
    library = pytest.importorskip("transformers.core_model_loading")
    turn = library.WeightConverter("o_proj.weight", "o_proj.weight", [library.Transpose()])
    monkeypatch.setattr(
        pytest.importorskip("transformers.conversion_mapping"),
        "get_checkpoint_conversion_mapping",
        lambda name: [turn] if name == "llama" else [] if name == "legacy" else None,
    )
    with pytest.raises(gemm.Unsupported, match=r"o_proj is quantised, and .* rearrange its values"):
        gemm.torch.load_model(saved)


def test_a_dense_checkpoint_and_bad_weights_are_refused(tmp_path):
    language_model().save_pretrained(tmp_path)
    with pytest.raises(gemm.InvalidInput, match="none of its weights is quantised"):
        gemm.torch.load_model(tmp_path)
    for weights, message in [
        ("int3", "unknown format"),
        (lambda _, w: gemm.pack(w.T, "int4"), "not a Packed of"),
    ]:
        with pytest.raises(gemm.InvalidInput, match=message):
            gemm.torch.convert(mlp(), weights=weights)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_backends_order_follows_the_device_and_reaches_no_file(monkeypatch, legacy):
    public, x = gemm.torch.convert(mlp(), weights="int4"), torch.randn(3, 40)
    monkeypatch.setattr(
        "gemm.runtime.dispatch.automatic_backends", lambda name, *_: [Tiled()] * (name == "cpu")
    )
    model = gemm.torch.convert(mlp(), weights="int4")
    assert not torch.equal(model[0].weight[:480], public[0].weight[:480])
    torch.testing.assert_close(model.state_dict(), public.state_dict(), atol=0, rtol=0)
    torch.save(model, file := io.BytesIO(), _use_new_zipfile_serialization=not legacy)
    assert public[0].weight.numpy().tobytes() in file.getvalue()
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)):
        assert torch.equal(twin(x), public(x))

    assert not model.to("meta")[0].matrices()["weight"].packing.orders
    model.to_empty(device="cpu").load_state_dict(public.state_dict())
    assert model[0].matrices()["weight"].packing.orders
    assert torch.equal(model(x), public(x))
    assert model.half()(x.half()).dtype == torch.float16


def test_a_state_dict_is_loaded_in_place_and_checked():
    model, other, x = *(gemm.torch.convert(mlp(seed), weights="nvfp4") for seed in (0, 1)), torch.randn(3, 40)
    address = model[0].weight.data_ptr()
    model.load_state_dict(other.state_dict())
    model[0].load_state_dict(other[0].state_dict())
    assert torch.equal(model(x), other(x))
    assert model[0].weight.data_ptr() == address
    for state, message in [
        (mlp().state_dict(), "not quantised"),
        (gemm.torch.convert(mlp(), weights="mxfp4").state_dict(), "cannot load the packed 0"),
        ({}, "Missing key.*0.weight"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state)


def test_a_layer_writes_to_no_matrix_that_it_was_given_and_takes_no_dense_weight():
    given = gemm.pack(torch.randn(8, 8), "int4")
    values, layer = given.dequantize(), gemm.torch.convert(nn.Linear(8, 8), weights=lambda *_: given)
    layer.load_state_dict(gemm.torch.convert(nn.Linear(8, 8), weights="int4").state_dict())
    assert torch.equal(given.dequantize(), values)
    with pytest.raises(gemm.Unsupported, match="weight is packed, and cannot be replaced"):
        layer.weight = nn.Parameter(values)


def test_convert_keeps_hooks_and_ties_and_passes_its_options_on():
    model, calls = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), []
    model[2].weight = model[1].weight
    model[0].register_forward_hook(lambda *_: calls.append(1))
    gemm.torch.convert(model, weights="int4", backend="reference")(torch.ones(8))
    assert [isinstance(layer, PackedLinear) for layer in model] == [True, False, False]
    assert calls == [1]
    with pytest.raises(gemm.Unsupported, match="cublas does not multiply packed"):
        gemm.torch.convert(model, backend="cublas")(torch.ones(8))


@pytest.mark.slow
def test_pytorchs_own_encoder_calls_its_packed_layers():
    def encoder():
        torch.manual_seed(0)
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()

    model, x, mask = (
        gemm.torch.convert(encoder(), weights="int4"),
        torch.randn(1, 3, 32),
        torch.zeros(1, 3) > 0,
    )
    assert isinstance(model.layers[0].linear1, PackedLinear)
    with torch.no_grad():
        found, expected = (
            y(x, src_key_padding_mask=mask) for y in (model, with_dequantised(encoder(), model))
        )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "compiler"), [("llama", "inductor"), ("qwen3_moe", "aot_eager")])
def test_a_packed_model_compiles_whole(kind, compiler):
    model = gemm.torch.convert(language_model(kind), weights="int4")
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    for tokens in (TOKENS, TOKENS[:, :4]):
        found, expected = (x(tokens, use_cache=False).logits for x in (compiled, model))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(y.sum(), model.model.embed_tokens.weight) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    with torch.no_grad():  # where its gates are fused
        torch.testing.assert_close(compiled(tokens, use_cache=False).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_packed_model_is_exported():
    model, x = gemm.torch.convert(mlp(), weights="int4"), torch.randn(3, 40)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.slow
def test_an_adapter_trains_over_packed_weights():
    peft = pytest.importorskip("peft")
    model = gemm.torch.convert(language_model(), weights="int4")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(10):
        losses.append(loss := model(TOKENS, labels=TOKENS).loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.gpu
def test_a_packed_model_goes_to_a_gpu_and_back(saved):
    model = gemm.torch.load_model(saved)
    there = gemm.torch.load_model(saved, device="cuda")
    assert all(x.is_cuda for x in (*there.parameters(), *there.buffers()))
    assert torch.equal(there.cpu()(TOKENS).logits, model(TOKENS).logits)
