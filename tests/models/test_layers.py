"""`gemm.torch.linear` and `gemm.torch.convert`."""

import copy
import io

import pytest

import gemm

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 12), nn.GELU(), nn.Sequential(nn.Linear(12, 3, bias=False)))


def test_linear_follows_pytorch():
    x, weight, bias = torch.randn(2, 3, 7), torch.randn(5, 7), torch.randn(5)
    want = nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(gemm.torch.linear(x, weight, bias), want)
    torch.testing.assert_close(gemm.torch.linear(x, weight, bias, activation="relu"), want.relu())
    torch.testing.assert_close(gemm.torch.linear(x, weight[0]), x @ weight[0])


def test_a_converted_model_trains_as_the_original_does(model):
    original = copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.1) for m in (model, original)]
    assert gemm.torch.convert(model) is model
    assert type(model[0]) is type(model[2][0]) is gemm.torch.Linear
    for x in torch.randn(3, 5, 7):
        for trained, optimizer in zip((model, original), optimizers, strict=True):
            optimizer.zero_grad()
            trained(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_takes_square_and_oblong_weights_the_right_way_round(model, mode):
    model.extend([nn.Linear(3, 3, bias=False), nn.Linear(3, 3)])
    want = model(x := torch.randn(2, 4, 7))
    gemm.torch.convert(model.eval())
    with mode():
        for _ in range(2):
            gemm.matmul(want, model[3].weight)  # the same tensors, for another product
            torch.testing.assert_close(model(x), want)


def test_the_state_dict_moves_both_ways_and_through_safetensors(model):
    files = pytest.importorskip("safetensors.torch")
    plain, x = copy.deepcopy(model), torch.randn(4, 7)
    saved = files.load(files.save(gemm.torch.convert(model.eval()).state_dict()))
    torch.testing.assert_close(saved, dict(plain.state_dict()), rtol=0, atol=0)
    doubled = {name: 2 * value for name, value in saved.items()}
    for assign in (False, True):
        for loader in (model, plain):
            loader.load_state_dict(doubled, assign=assign)
        torch.testing.assert_close(model(x), plain(x))


def test_a_whole_model_pickles_with_its_settings(model):
    torch.save(gemm.torch.convert(model.eval(), batch_invariant=True), file := io.BytesIO())
    loaded, x = torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.randn(4, 7)
    assert loaded[0].batch_invariant
    assert torch.equal(loaded(x), model(x))


def test_ties_hooks_and_subclasses_are_kept():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Embedding(5, 7), Doubling(7, 7), nn.Linear(7, 5))
    model[2].weight = model[0].weight
    model[2].register_forward_hook(lambda module, inputs, output: -output)
    want = model(tokens := torch.arange(5))
    with pytest.warns(UserWarning, match="left 58% of the model's matrices alone, by size, in Doubling;"):
        gemm.torch.convert(model.eval())
    assert model[2].weight.is_contiguous()
    assert model[2].weight is model[0].weight
    assert type(model[1]) is Doubling
    torch.testing.assert_close(model(tokens), want)


def test_a_batch_invariant_layer_gives_each_row_the_same_bits():
    layer, x = gemm.torch.convert(nn.Linear(700, 33), batch_invariant=True), torch.randn(50, 700)
    assert torch.equal(layer(x), torch.stack([layer(row) for row in x]))


def test_a_converted_model_compiles_whole(model):
    want = model(x := torch.randn(4, 7))
    got = torch.compile(gemm.torch.convert(model.eval()), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [*model.parameters()]) for y in (got, want)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gemm.torch.convert("model"), "takes a torch.nn.Module, not str"),
        (lambda: gemm.torch.convert(nn.Linear(1, 1), precision="fast"), "precision of a layer"),
        (lambda: gemm.torch.convert(nn.Linear(1, 1), backend="sm91"), "sm91"),
        (lambda: gemm.torch.linear(torch.ones(2), torch.ones(2, 2, 2)), r"shape \[N, K\]"),
        (lambda: gemm.torch.warm(nn.Linear(1, 1), 4), "no converted layer"),
        (lambda: gemm.torch.warm(gemm.torch.convert(nn.Linear(1, 1)), 0), "max_rows"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(call, message):
    with pytest.raises(gemm.GemmError, match=message):
        call()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:convert left")
def test_pytorchs_own_encoder_calls_its_converted_layers_in_inference():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, mask = torch.randn(2, 3, 8), torch.zeros(2, 3, dtype=torch.bool)
    with torch.no_grad():
        want = encoder(x, src_key_padding_mask=mask)
        with pytest.warns(UserWarning, match="not batch-invariant: MultiheadAttention"):
            gemm.torch.convert(encoder, batch_invariant=True)
        torch.testing.assert_close(encoder(x, src_key_padding_mask=mask), want)
        with pytest.raises(gemm.Unsupported, match="musa does not multiply fp32"):
            gemm.torch.convert(encoder, backend="musa")(x)


def test_a_model_with_nothing_to_convert_is_reported():
    with pytest.warns(UserWarning, match="nothing was converted"):
        gemm.torch.convert(nn.Conv1d(1, 1, 1))


def test_other_layers_that_hold_matrices_are_reported_as_not_invariant(model, recwarn):
    gemm.torch.convert(model.extend([nn.Embedding(3, 3), nn.LayerNorm(3)]), batch_invariant=True)
    assert not recwarn
    router = nn.ParameterList([torch.ones(3, 3)])
    with pytest.warns(UserWarning, match="not batch-invariant: Conv1d, ParameterList"):
        gemm.torch.convert(model.extend([nn.Conv1d(1, 1, 1), router]), batch_invariant=True)


def test_a_layer_whose_forward_was_replaced_is_left_and_reported(model):
    model[0].forward = model[0].forward
    with pytest.warns(UserWarning, match="1 of the linear layers had their forward replaced"):
        gemm.torch.convert(model)
    assert (type(model[0]), type(model[2][0])) == (nn.Linear, gemm.torch.Linear)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_parameter_keeps_its_memory_and_layout(frozen):
    layer = nn.Linear(50, 6).eval().requires_grad_(not frozen)
    address = layer.weight.data_ptr()
    gemm.torch.convert(layer)
    assert (layer.weight.data_ptr(), layer.weight.stride()) == (address, (50, 1))
    assert copy.deepcopy(layer).half().weight.stride() == (50, 1)


@pytest.mark.parametrize(
    "alias",
    [lambda m: m.weight.data.flatten(), lambda m: m.state_dict()["weight"]],
    ids=["data", "state_dict"],
)
def test_a_write_to_a_weight_reaches_the_product(alias):
    layer, x = gemm.torch.convert(nn.Linear(50, 6, bias=False).eval()), torch.ones(50)
    with torch.no_grad():
        for value in (0, 2):
            alias(layer).fill_(value)
            assert layer(x).tolist() == [50 * value] * 6


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_model_that_was_pickled_with_padded_weights_loads(model, is_zip):
    want = model(x := torch.randn(4, 7))
    layer = gemm.torch.convert(model.eval())[0]
    layer.pad, layer.weight.data = True, nn.functional.pad(layer.weight.data, (0, 1))[:, :7]
    torch.save(model, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded(x), want)
    assert loaded[0].weight.is_contiguous() == is_zip


def test_a_pickled_weight_that_had_no_padding_keeps_its_tie():
    model = gemm.torch.convert(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 8)))
    model[1].pad, model[1].weight = True, nn.Parameter(model[0].weight.data.T)
    torch.save(model, file := io.BytesIO())
    first, second = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert first.weight.data_ptr() == second.weight.data_ptr()


@pytest.mark.parametrize("converts_first", [False, True])
def test_a_parametrized_weight_is_computed_once_in_each_call(converts_first):
    def built(convert):
        torch.manual_seed(0)
        layer = convert(nn.Linear(40, 40)) if converts_first else nn.Linear(40, 40)
        return convert(nn.utils.parametrizations.spectral_norm(layer))  # each reading refines its estimate

    ours = built(lambda layer: gemm.torch.convert(layer, backend="reference"))
    stock, x = built(lambda layer: layer), torch.randn(3, 40)
    assert isinstance(ours, gemm.torch.Linear)
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert type(nn.utils.parametrize.remove_parametrizations(ours, "weight")) is gemm.torch.Linear


def test_a_copy_of_a_parametrized_layer_is_not_converted_with_it():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    assert isinstance(gemm.torch.convert(copy.deepcopy(layer)), gemm.torch.Linear)
    assert not isinstance(layer, gemm.torch.Linear)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:convert left")
def test_pytorchs_own_encoder_gives_the_same_at_masked_positions():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, mask = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        want = encoder(x, src_key_padding_mask=mask)
        torch.testing.assert_close(gemm.torch.convert(encoder)(x, src_key_padding_mask=mask), want)


def test_a_parametrized_layer_is_not_counted_as_left_alone(recwarn):
    gemm.torch.convert(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), batch_invariant=True)
    assert not recwarn


@pytest.mark.parametrize("frozen", [None, "weight", "bias", "input"])
@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (0, 5)], ids=str)
def test_a_layer_has_gradients_of_the_first_and_second_order(shape, frozen):
    layer = gemm.torch.convert(nn.Linear(5, 4).double(), backend="reference")
    given = {
        "input": torch.randn(shape[::-1]).double().permute(*range(len(shape))[::-1]),
        **layer.state_dict(),
    }
    tensors = [x.requires_grad_(name != frozen) for name, x in given.items()]

    def forward(input, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, input)

    assert torch.autograd.gradcheck(forward, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(forward, tensors, fast_mode=True)


def test_autocast_casts_a_weight_once_and_a_frozen_layer_keeps_no_input():
    def saved(layer):
        kept, x = [], torch.ones(3, 5, requires_grad=True)
        with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x), id):
            assert layer(x).dtype == layer(2 * x).dtype == torch.bfloat16
        return sorted((x.numel(), x.dtype) for x in {x.data_ptr(): x for x in kept}.values())

    for stock in (nn.Linear(5, 4), nn.Linear(5, 4).requires_grad_(False)):
        assert saved(gemm.torch.convert(copy.deepcopy(stock))) == saved(stock)


def test_under_enable_a_converted_layer_is_counted_once(model):
    x = torch.randn(4, 7, requires_grad=True)
    want = torch.autograd.grad(model(x).sum(), x)
    gemm.torch.convert(model[0])
    with gemm.torch.enable("reference"):
        torch.testing.assert_close(torch.autograd.grad(model(x).sum(), x), want)
    model(x)
    assert (gemm.torch.report().backends, gemm.torch.report().passed) == ({"reference": 4}, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_eager_quantisation_is_told_that_it_skips_converted_layers(model):
    with pytest.warns(UserWarning, match="quantise the model before gemm.torch.convert"):
        torch.ao.quantization.quantize_dynamic(gemm.torch.convert(model))
