"""A checkpoint that is damaged at random loads, or gets one of gemm's errors, in little memory."""

import collections
import copy
import json
import random
import tracemalloc

import numpy as np
import pytest

import gemm

from .samples import NAME, SAMPLES, save
from .tiny_models import language_model

ODD_VALUES = [None, True, -1, 0, 3, 32, 2**31, 10**30, 0.5, float("nan"), "", "U8", "F32", "re:(", "a\0\n"]
ODD_VALUES += [[], [0], [1, 1], [2**62] * 2, [0, 10**30], {}]
INDEX = "model.safetensors.index.json"


def mutated(tree, rng):
    """With one value replaced, anywhere within."""
    tree = node = copy.deepcopy(tree)
    while node:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], (dict, list)) and node[key] and rng.random() < 0.85):
            node[key] = rng.choice(ODD_VALUES)
            break
        node = node[key]
    return tree


def with_an_odd_value(content, rng):
    return json.dumps(mutated(json.loads(content), rng)).encode()


def with_an_odd_byte(content, rng):
    """Mostly in a header."""
    at = rng.randrange(min(len(content), rng.choice([8, 400, 400, len(content)])))
    return content[:at] + rng.randbytes(1) + content[at + 1 :]


def in_the_header(change):
    def damage(content, rng):
        start = 8 + int.from_bytes(content[:8], "little")
        header = change(content[8:start], rng)
        return len(header).to_bytes(8, "little") + header + content[start:]

    return damage


def with_a_moved_range(header, rng):
    entries = json.loads(header)
    entry, shift = entries[rng.choice(sorted(entries.keys() - {"__metadata__"}))], rng.choice([-8, -1, 1, 8])
    entry["data_offsets"] = [offset + shift for offset in entry["data_offsets"]]
    return json.dumps(entries).encode()


def with_a_short_header(content, rng):
    """Spaces pad the header, so what is left of it may still parse."""
    return (int.from_bytes(content[:8], "little") - rng.randint(1, 3)).to_bytes(8, "little") + content[8:]


def spliced(content, rng):
    """As by a download that stopped, or that resumed at the wrong place."""
    end = rng.randrange(len(content))
    return content[:end] + content[rng.choice([len(content), end + 1, end + 8, max(0, end - 8)]) :]


#: The file shows each of these, so a checkpoint that still loads must have its values.
EVIDENT = [in_the_header(with_a_moved_range), with_a_short_header, spliced]
DAMAGES = {
    ".json": [with_an_odd_value] * 4 + [with_an_odd_byte, lambda content, rng: spliced(content, rng)],
    ".safetensors": [*EVIDENT, *[in_the_header(with_an_odd_value), with_an_odd_byte] * 2],
}


def outcomes(folder, load, rounds, rng, most_bytes):
    """Damages one file at a time. It yields what loads, with its damage, and None for a refusal."""
    paths = sorted(folder.iterdir())
    for path in (rng.choice(paths) for _ in range(rounds)):
        whole, damage = path.read_bytes(), rng.choice(DAMAGES[path.suffix])
        path.write_bytes(damage(whole, rng))
        tracemalloc.start()
        try:
            loaded, message = load(), None
        except (gemm.InvalidInput, gemm.Unsupported) as error:
            loaded, message = None, str(error)
        finally:
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert peak < most_bytes
        if message is not None:
            assert (str(folder) in message, len(message) < 1000) == (True, True), message
        yield loaded, damage
        path.write_bytes(whole)


def write_shards(folder, sample):
    parts, homes = list(sample.tensors.items()), {}
    for name, tensors in (("1.safetensors", parts[:1]), ("2.safetensors", parts[1:])):
        homes |= dict.fromkeys(save(folder / name, dict(tensors)), name)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps({"quantization_config": sample.settings}))


@pytest.mark.parametrize("rounds", [8, pytest.param(300, marks=pytest.mark.slow)])
def test_a_damaged_layer_is_refused_or_read_and_never_from_the_wrong_bytes(rounds, tmp_path):
    rng, loads = random.Random(0), collections.Counter()
    for sample in SAMPLES.values():
        write_shards(tmp_path, sample)
        for w, damage in outcomes(tmp_path, lambda: gemm.load_weight(tmp_path, NAME), rounds, rng, 4 << 20):
            loads[w is not None] += 1
            if w is not None:
                values = w.dequantize()
                assert values.shape == w.shape
                if damage in EVIDENT:
                    np.testing.assert_array_equal(values, sample.values)
    assert 0.02 < loads[True] / loads.total() < 0.6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_damaged_model_is_refused_or_loaded(kind, tmp_path):
    gemm.torch.convert(language_model(kind), weights="int4").save_pretrained(tmp_path)
    gemm.torch.load_model(tmp_path)  # which imports what it needs
    found = outcomes(tmp_path, lambda: gemm.torch.load_model(tmp_path), 200, random.Random(0), 64 << 20)
    assert {model is None for model, _ in found} == {False, True}


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("num_hidden_layers", 10**6, "num_hidden_layers as 1,000,000, and the limit is 4,096"),
        ("num_local_experts", 2**31, "the limit is 4,096"),
        ("vocab_size", 10**9, "dense weights, and the files have"),
        ("hidden_act", "none", "transformers raised KeyError"),
        ("hidden_size", "wide", "transformers raised .*hidden_size"),
    ],
)
def test_a_config_that_its_files_cannot_fit_is_refused_before_it_takes_memory(
    setting, value, cause, tmp_path
):
    gemm.torch.convert(language_model("mixtral"), weights="int4").save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {setting: value}))
    with pytest.raises(gemm.InvalidInput, match=cause):
        gemm.torch.load_model(tmp_path)
