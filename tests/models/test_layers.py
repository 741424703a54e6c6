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
        assert model[0].weight.stride() == (8, 1)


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


def test_a_nested_input_is_refused(model):
    jagged = torch.nested.nested_tensor([torch.ones(2, 7), torch.ones(3, 7)], layout=torch.jagged)
    with pytest.raises(gemm.Unsupported, match="no nested tensors"):
        gemm.torch.convert(model)(jagged)
