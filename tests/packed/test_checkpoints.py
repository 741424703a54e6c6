"""`load_weight` and `save_weights`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import gemm
from gemm.checkpoints.patterns import matches
from gemm.codec.planes import reordered
from gemm.packing import PlaneOrder

from .samples import E4M3, NAME, SAMPLES, K, N, gptq, integers, positive, save, write


def assert_holds(w, values):
    found = w.dequantize()
    np.testing.assert_array_equal(found, values, strict=True)
    assert np.array_equal(np.signbit(found) | np.isnan(found), np.signbit(values) | np.isnan(values))


@pytest.mark.parametrize("scheme", SAMPLES)
def test_each_scheme_is_read_without_loss(scheme, tmp_path):
    sample = SAMPLES[scheme]
    w = gemm.load_weight(write(tmp_path, sample, bias=positive(N)), NAME)
    assert (w.format, w.shape) == (sample.format, sample.values.shape)
    assert_holds(w, sample.values)
    np.testing.assert_array_equal(w.to("cpu").dequantize(), sample.values)


@pytest.mark.parametrize("scheme", [scheme for scheme in SAMPLES if scheme != "int4 act-order"])
def test_what_was_read_is_saved_without_loss_and_in_no_private_order(scheme, tmp_path):
    w = gemm.load_weight(write(tmp_path, SAMPLES[scheme]), NAME)
    packing = w.packing.in_order({"codes": PlaneOrder((8,), (4, 2), (2, 0, 4, 1, 3))})
    gemm.save_weights(tmp_path / "public", {NAME: w})
    gemm.save_weights(
        tmp_path / "private", {NAME: gemm.Packed(reordered(w.data, w.packing, packing), packing)}
    )
    assert_holds(gemm.load_weight(tmp_path / "private", NAME), SAMPLES[scheme].values)
    assert len({path.read_bytes() for path in tmp_path.glob("p*/model.safetensors")}) == 1


def test_formats_of_any_shape_and_dense_arrays_share_a_checkpoint(tmp_path):
    x = torch.randn(2, 5, 37, generator=torch.Generator().manual_seed(0))
    layers = {name: gemm.pack(x, name) for name in ("int4", "fp8", "mxfp8", "mxfp4", "nvfp4")}
    layers["zeros"] = gemm.pack(x, "int4", group_size="row", zero_points=True)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    gemm.save_weights(tmp_path, layers | {"head.weight": x.bfloat16()})
    for name, w in layers.items():
        assert np.array_equal(gemm.load_weight(tmp_path, name).data, w.data)
    assert torch.equal(
        safetensors.torch.load_file(tmp_path / "model.safetensors")["head.weight"], x.bfloat16()
    )
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "llama"
    with pytest.raises(gemm.InvalidInput, match="holds a checkpoint already"):
        gemm.save_weights(tmp_path, layers)


def test_saving_refuses_what_no_format_holds_and_writes_nothing(tmp_path):
    w = gemm.pack(positive(8, 32), "nvfp4")
    loaded = {s: gemm.load_weight(write(tmp_path, SAMPLES[s]), NAME) for s in ("gptq act-order", "modelopt")}
    for weights, message in [
        ({"a": loaded["gptq act-order"], "b": w}, "save b apart"),
        ({"a": loaded["modelopt"], "b": w}, "and not b"),
        ({"a": w.T}, "neither transposed"),
        ({"a.weight": w}, "leave .weight off"),
        ({"a": w, "a.weight_scale": positive(1)}, "a part of the layer a"),
        ({"a": w, "b": np.array(["text"])}, "does not write"),
        ({"a": positive(1)}, "none of the weights"),
        ([w], "a mapping"),
    ]:
        with pytest.raises(gemm.GemmError, match=message):
            gemm.save_weights(tmp_path / "out", weights)
        assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("has_index", [True, False])
def test_a_layer_may_be_spread_over_shards(has_index, tmp_path):
    sample = SAMPLES["gptq act-order"]
    (write(tmp_path, sample) / "model.safetensors").unlink()
    homes = {}
    for part, array in sample.tensors.items():
        homes |= dict.fromkeys(save(tmp_path / f"{part}.safetensors", {part: array}), f"{part}.safetensors")
    if has_index:
        save(tmp_path / "stale.safetensors", SAMPLES["gptq"].tensors)
        homes["other.weight"] = "not-downloaded.safetensors"
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_holds(gemm.load_weight(tmp_path, f"{NAME}.weight"), sample.values)


def test_a_list_of_names_gives_a_stack_of_experts(tmp_path):
    samples = {"0": SAMPLES["gptq"], "1": gptq(least_zero=5), "2": gptq(k=64), "3": SAMPLES["gptq act-order"]}
    (write(tmp_path, samples["0"]) / "model.safetensors").unlink()
    for name, sample in samples.items():
        save(tmp_path / f"{name}.safetensors", sample.tensors, name)
    for names in (["1", "0"], ["0", "3"]):
        assert_holds(gemm.load_weight(tmp_path, names), np.stack([samples[name].values for name in names]))
    with pytest.raises(gemm.InvalidInput, match="differs from 0"):
        gemm.load_weight(tmp_path, ["0", "2"])


def settings_elsewhere():
    v2, int4 = SAMPLES["gptq v2"].settings, SAMPLES["int4"].settings
    yield "gptq v2", {"quantize_config.json": v2 | {"quant_method": None}}
    partial = {"quantization_config": v2 | {"checkpoint_format": None}}
    yield "gptq v2", {"config.json": partial, "quantize_config.json": v2}
    yield "gptq v2", {"config.json": {"text_config": {"quantization_config": v2}}}
    dynamic = {"-:.*down_proj": {}, r"+:.*\.0\..*up": {"group_size": 64, "bits": 4}, ".*": {"bits": 2}}
    yield "gptq v2", {"quantize_config.json": v2 | {"group_size": 32, "bits": 8, "dynamic": dynamic}}
    yield "awq", {"quant_config.json": {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}}
    yield "modelopt", {"config.json": {}, "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {NAME: {"quant_algo": "NVFP4"}}}
    yield "modelopt", {"hf_quant_config.json": {"quantization": mixed}}
    for own, other in [("re:.*(up|gate)_proj$", "Linear"), (NAME, "re:.*"), ("Linear", "re:up_proj")]:
        groups = {
            "a": {"targets": [other], "format": "float-quantized", "weights": {"type": "float"}},
            "b": int4["config_groups"]["group_0"] | {"targets": [own], "format": "pack-quantized"},
        }
        yield (
            "int4",
            {"config.json": {"quantization_config": int4 | {"format": "mixed", "config_groups": groups}}},
        )


@pytest.mark.parametrize(("scheme", "files"), list(settings_elsewhere()))
def test_settings_are_found_wherever_a_quantiser_leaves_them(scheme, files, tmp_path):
    save(tmp_path / "model.safetensors", SAMPLES[scheme].tensors)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content), "utf-8-sig")
    assert_holds(gemm.load_weight(tmp_path, NAME), SAMPLES[scheme].values)


ROTATED = {"config_groups": {"v": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("scheme", "settings", "tensors", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, {}, "quant_method is 'hqq', and gemm reads only gptq, awq"),
        ("gptq", {"quant_method": None}, {}, "quant_method is missing from config.json"),
        ("gptq", {"bits": 8}, {}, "bits is 8, and gemm reads only 4"),
        ("gptq", {"bits": "4"}, {}, "gives bits as '4', which is not a whole number"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "format is 'marlin'"),
        ("gptq", {"format": "gptq_v2"}, {}, "gives it as 'gptq_v2'"),
        ("gptq", {"group_size": None}, {}, "group_size is missing"),
        ("gptq", {"group_size": 0}, {}, "group_size is 0"),
        ("gptq", {"group_size": 32}, {}, r"scales has shape \(3, 16\), .* need \(5, 16\)"),
        ("gptq", {"group_size": 72}, {"g_idx": None}, "only multiples of 32"),
        ("gptq", {"dynamic": {"(.*.*)*x": {}}}, {}, "so many repeats"),
        ("gptq", {"dynamic": {".*" * 40 + "x": {}}}, {}, "so many repeats"),
        ("gptq", {"dynamic": {r"(.*)\1": {}}}, {}, "refers back to a group"),
        ("gptq", {"dynamic": {"(": {}}}, {}, "unterminated"),
        ("gptq", {}, {"g_idx": np.arange(K, dtype=np.int32) % 3}, "groups of 64 columns"),
        ("gptq", {}, {"qweight": positive(20, N)}, "qweight is float32, and should be int32"),
        ("gptq act-order", {}, {"g_idx": None}, "g_idx is missing"),
        ("gptq sym", {"checkpoint_format": "gptq_v2"}, {}, "zero points are not all 8"),
        ("gptq zero of 0", {"meta": None}, {}, "a zero point of 0"),
        ("awq", {"version": "gemv"}, {}, "version is 'gemv'"),
        ("awq", {"quant_method": "gptq"}, {}, "has shape"),
        ("int4", {"format": "marlin-24"}, {}, "format is 'marlin-24'"),
        ("int4", {"format": "nvfp4-pack-quantized"}, {}, "type is 'int'"),
        ("int4", {"config_groups": {}}, {}, "none of its config_groups"),
        ("int4", {"transform_config": ROTATED}, {}, "rotates activations"),
        ("int4", {}, {"weight_shape": np.array([13, 72])}, r"weight_shape is \(13, 72\)"),
        ("int4", {}, {"weight_zero_point": integers(16, 2, 3)}, "tensor weight_zero_point, for which"),
        ("int4", {}, {"weight": positive(13, 75)}, "not quantised, but stored as float32"),
        ("nvfp4", {}, {"weight_scale": np.full((N, 10), -1, E4M3)}, "no sign"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, {}, "quant_algo is 'nvfp4_awq'"),
        ("modelopt", {}, {"pre_quant_scale": positive(K)}, "tensor pre_quant_scale, for which"),
        ("gpt-oss", {}, {"_blocks": np.zeros((3, N, 10, 8), np.uint8)}, "16 bytes"),
        ("deepseek", {"fmt": "e5m2"}, {}, "fmt is 'e5m2'"),
        ("deepseek", {"weight_block_size": [128]}, {}, "two positive sizes"),
        ("deepseek bytes", {"scale_fmt": None}, {}, "weight_scale_inv is uint8"),
    ],
)
def test_what_is_unknown_or_inconsistent_gets_one_clear_error(scheme, settings, tensors, message, tmp_path):
    with pytest.raises(gemm.GemmError, match=message) as caught:
        gemm.load_weight(write(tmp_path, SAMPLES[scheme], settings, **tensors), NAME)
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize("scheme", SAMPLES)
def test_no_tensor_may_be_missing_or_have_another_shape(scheme, tmp_path):
    sample = SAMPLES[scheme]
    optional = {"input_scale", *["g_idx"] * (not sample.settings.get("desc_act"))}
    for part in sorted(sample.tensors.keys() - optional):
        array = np.atleast_1d(sample.tensors[part])
        for changed in (None, np.concatenate([array] * 200, -1)):
            if changed is not None and sample.format == "fp8" and part == "weight":
                continue  # with a scale for each row, any K would be right
            with pytest.raises(gemm.InvalidInput, match=r"missing|shape|no settings"):
                gemm.load_weight(write(tmp_path, sample, **{part: changed}), NAME)


def index(shard):
    return json.dumps({"weight_map": {f"{NAME}.qweight": shard}}).encode()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": None}, "no settings of its quantisation"),
        ({"config.json": b"{"}, "config.json is not valid JSON"),
        ({"config.json": b"[" * 100_000}, "config.json is not valid JSON"),
        ({"config.json": b"[]"}, "one JSON object"),
        ({"quantize_config.json": b'{"bits": 8, "bits": 4}'}, "gives bits two values"),
        ({"quantize_config.json": b'{"group_size": 128}'}, "as 64, and quantize_config.json gives it as 128"),
        ({"model.safetensors": None, "pytorch_model.bin": b""}, "never loads a pickle"),
        ({"model.safetensors": b"version https://git-lfs.github.com"}, "git lfs pull"),
        ({"model.safetensors": lambda whole: whole[:-1]}, "truncated"),
        ({"copy.safetensors": lambda whole: whole}, "in both copy.safetensors and model.safetensors"),
        ({"model.safetensors.index.json": b"{}"}, "needs a weight_map"),
        ({"model.safetensors.index.json": index("gone.safetensors")}, "gone.safetensors: No such file"),
        ({"model.safetensors.index.json": index("../model.safetensors")}, "not a file within the folder"),
    ],
)
def test_a_damaged_folder_gets_one_clear_error(files, message, tmp_path):
    whole = (write(tmp_path, SAMPLES["gptq"]) / "model.safetensors").read_bytes()
    for name, content in files.items():
        if content is None:
            (tmp_path / name).unlink()
        else:
            (tmp_path / name).write_bytes(content(whole) if callable(content) else content)
    with pytest.raises(gemm.InvalidInput, match=message):
        gemm.load_weight(tmp_path, NAME)


def test_wrong_arguments_are_answered_with_the_right_ones(tmp_path, monkeypatch):
    write(tmp_path, SAMPLES["gptq"])
    for folder, name, message in [
        (tmp_path, "model.layers.0.mlp.up_prog", f"no such layer; the nearest: {NAME}"),
        (tmp_path, "model.layers.0.mlp", f"no such layer; the nearest: {NAME}"),
        (tmp_path, 3, "a layer's name"),
        (tmp_path / "model.safetensors", NAME, "name the folder"),
        (tmp_path / "none", NAME, "no such folder.*snapshot_download"),
        (None, NAME, "folder is a path"),
    ]:
        with pytest.raises(gemm.InvalidInput, match=message):
            gemm.load_weight(folder, name)
    monkeypatch.setattr("gemm.checkpoints.settings.MAX_JSON_BYTES", 10)
    with pytest.raises(gemm.InvalidInput, match="at most 10 bytes"):
        gemm.load_weight(tmp_path, NAME)


def test_loading_and_saving_need_neither_pytorch_nor_safetensors(tmp_path):
    script = f"""if True:
        import sys
        import gemm
        w = gemm.load_weight(sys.argv[1], {NAME!r})
        gemm.save_weights(sys.argv[1] + "/copy", {{"a": gemm.pack(w.dequantize(), "nvfp4")}})
        assert not {{"torch", "safetensors"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script, write(tmp_path, SAMPLES["deepseek e8m0"])], check=True)


EXPERT = "model.language_model.layers.12.mlp.experts.255.gate_proj"


@pytest.mark.parametrize(
    "pattern",
    [
        r"[^!]+" * 20 + "!",
        ".?" * 50 + "!",
        "(.|\\w.)" * 30 + "!",
        "(.*(x)?)*!",
        f"(?={'.*' * 20}!)",
        ".{50}(?<=" + "(..|[^!].)" * 24 + "!)",
        "(((){2000}){2000}){2000}",
    ],
)
def test_a_pattern_that_could_backtrack_for_long_is_refused(pattern):
    with pytest.raises(gemm.InvalidInput, match="so many repeats"):
        matches(pattern, EXPERT)


@pytest.mark.parametrize(
    ("pattern", "is_match"),
    [
        (".*model.*layers.*mlp.*experts.*gate.*proj.*", True),
        (r"(?!.*lm_head).*\.layers\.\d+\..*(gate|up)_proj$", True),
        (r".*\d+.*[0-9]+.*proj", True),
        (r"(\w+\.)+down_proj", False),
        (r"(?i).*(?<=\.)GATE", True),
        (rf".*layers\.({'|'.join(map(str, range(61)))})\..*\.({'|'.join(map(str, range(255)))})\..*", False),
    ],
    ids=["wildcards", "lookahead", "numbers", "repeated group", "flags", "lists"],
)
def test_a_pattern_that_a_person_would_write_is_matched(pattern, is_match):
    assert matches(pattern, EXPERT) is is_match
