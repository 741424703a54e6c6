"""When `gemm.torch.convert` pads a weight, and what then becomes of it."""

import copy

import pytest

import gemm

torch = pytest.importorskip("torch")
nn = torch.nn

DENSE, PADDED = (7, 1), (8, 1)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(7, 12).eval()


def test_an_awkward_weight_is_padded_once_and_stays_so(layer):
    model = gemm.torch.convert(nn.Sequential(layer, nn.Linear(12, 3)).eval())
    assert (layer.weight.shape, layer.weight.stride()) == ((12, 7), PADDED)
    assert model[1].weight.is_contiguous()
    model.bfloat16()
    assert (layer.weight.stride(), model[1].weight.stride()) == (PADDED, (16, 1))
    assert copy.deepcopy(layer).weight.stride() == PADDED


def test_a_weight_that_trains_is_dense_from_then_on(layer):
    assert gemm.torch.convert(nn.Linear(7, 12)).weight.stride() == DENSE
    assert gemm.torch.convert(layer).train().weight.stride() == DENSE
    assert layer.eval().half().weight.stride() == DENSE
    assert gemm.torch.convert(layer.requires_grad_(False)).train().weight.stride() == PADDED


def made_anew(layer):
    layer.weight = nn.Parameter(layer.weight.data)
    return layer


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize(
    "change",
    [nn.Module.eval, nn.Module.train, copy.deepcopy, made_anew, nn.utils.parametrizations.weight_norm],
)
def test_a_fused_optimizer_updates_a_padded_weight_rightly(layer, optimizer, change):
    stock, x = change(copy.deepcopy(layer)), torch.randn(4, 7)
    ours = change(gemm.torch.convert(layer))
    for each in (ours, stock):
        stepper = optimizer(each.parameters(), lr=0.1, fused=True)
        for _ in range(2):
            each(x).square().sum().backward()
            stepper.step()
    assert all(parameter.is_contiguous() for parameter in ours.eval().parameters())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-3, rtol=1e-3)


def test_a_write_to_a_padded_weights_entry_is_loaded_or_reported(layer, recwarn):
    state = gemm.torch.convert(layer).state_dict()
    state["weight"] += 1
    layer.load_state_dict(state)
    del state
    snapshot = layer.state_dict()
    layer.weight.data.add_(1)
    del snapshot
    assert not recwarn
    with pytest.warns(UserWarning, match="weight is padded"):
        layer.state_dict()["weight"].zero_()
    with pytest.warns(UserWarning, match="weight is padded"):
        layer.state_dict()["weight"].data.mul_(0.5)


def test_a_renamed_weight_is_saved_dense_too(layer):
    prune = pytest.importorskip("torch.nn.utils.prune")
    pruned = prune.identity(gemm.torch.convert(layer), "weight")
    assert (pruned.weight_orig.stride(), pruned.state_dict()["weight_orig"].stride()) == (PADDED, DENSE)


def test_loading_may_swap_a_padded_weight(layer, request):
    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    other = nn.Linear(7, 12)
    gemm.torch.convert(layer).load_state_dict(other.state_dict())
    assert torch.equal(layer.weight, other.weight)
    assert layer.weight.stride() == PADDED


def test_padding_can_be_undone_and_leaves_shared_memory_alone(layer):
    with torch.inference_mode():
        gemm.torch.convert(layer)
    layer(torch.randn(4, 7)).sum().backward()
    assert layer.weight.stride() == PADDED
    assert gemm.torch.convert(layer, pad=False).weight.stride() == DENSE
    assert gemm.torch.convert(layer.share_memory()).weight.is_shared()
    twins = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)).eval()
    twins[1].weight.data = twins[0].weight.data
    assert len({twin.weight.data_ptr() for twin in gemm.torch.convert(twins)}) == 1
