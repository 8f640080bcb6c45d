"""The fast paths give what torch's plain operations give."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from rl.nn import Adam, linear
from rl.nn.encoders import ImageEncoder, image_axes
from rl.nn.mlp import MLP
from rl.nn.optimizer import Target


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain_copy(module):
    """The same layers in float64, which takes no fast path."""
    return copy.deepcopy(module).double()


def outputs_and_gradients(module, inputs):
    inputs = inputs.to(next(module.parameters()).dtype).requires_grad_()
    output = module(inputs)
    first = torch.autograd.grad(output.sin().mean(), [inputs, *module.parameters()], retain_graph=True)
    (slope,) = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(slope.square().mean(), list(module.parameters()))
    return [value.detach().double() for value in (output, *first, *second)]


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu"])
@pytest.mark.parametrize(
    ("batch", "hidden", "outputs"), [(1, (), 1), (5, (8,), 3), (128, (256, 256), 2), (64, (64,), 20)]
)
def test_the_fused_perceptron_matches_plain_layers(activation, batch, hidden, outputs):
    network, inputs = MLP.of(4, hidden, outputs, activation, layer_norm=False), torch.randn(batch, 4)
    expected = outputs_and_gradients(plain_copy(network), inputs)
    torch.testing.assert_close(outputs_and_gradients(network, inputs), expected, atol=1e-5, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(network(inputs).double(), expected[0], atol=1e-5, rtol=1e-4)


def test_hooks_and_torch_func_see_ordinary_layers():
    network, seen = MLP.of(4, (8,), 2, "relu", layer_norm=False), []
    assert torch.func.jacrev(network)(torch.randn(3, 4)).shape == (3, 2, 3, 4)
    network[1].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    network(torch.randn(3, 4))
    assert seen == [(3, 8)]


def test_a_copied_or_changed_perceptron_uses_its_own_layers():
    original, inputs = MLP.of(4, (8,), 2, "tanh", layer_norm=False), torch.randn(3, 4)
    original(inputs)
    network = copy.deepcopy(original)
    network[0].weight = nn.Parameter(torch.randn(8, 4))
    torch.testing.assert_close(network(inputs), nn.Sequential(*network)(inputs))
    network[1] = nn.GELU()
    torch.testing.assert_close(network(inputs), nn.Sequential(*network)(inputs))


@pytest.mark.parametrize("failure", [None, "missing", "wrong"])
def test_a_large_layer_is_right_with_onednn_and_falls_back_without(failure, monkeypatch, request):
    def broken(inputs, weight, bias, activation):
        if failure == "missing":
            raise AttributeError
        return torch.zeros(len(inputs), len(weight))

    request.addfinalizer(linear.has_onednn.cache_clear)
    linear.has_onednn.cache_clear()
    if failure:
        monkeypatch.setattr(linear, "_onednn", broken)
        assert not linear.has_onednn()
    layer, inputs = linear.Linear(256, 256), torch.randn(128, 256)
    expected = outputs_and_gradients(plain_copy(layer), inputs)
    torch.testing.assert_close(outputs_and_gradients(layer, inputs), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((84, 84), (0, 1)),
        ((4, 84, 84), (1, 2)),
        ((60, 80, 3), (0, 1)),
        ((4, 84, 84, 3), (1, 2)),
        ((4, 3, 9, 9), (2, 3)),
        ((4, 128), None),
    ],
)
def test_the_layout_of_an_image_follows_from_its_shape(shape, axes):
    assert image_axes(spaces.Box(0, 255, shape, np.uint8)) == axes


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_image_encoder_is_a_plain_cnn_on_scaled_pixels(bfloat16):
    encoder = ImageEncoder(spaces.Box(0, 255, (2, 40, 44, 3), np.uint8), 8, layer_norm=False, bfloat16=bfloat16)
    obs = torch.randint(256, (3, 2, 40, 44, 3), dtype=torch.uint8)
    hidden = obs.permute(0, 4, 1, 2, 3).flatten(1, 2) / 255
    for layer in encoder.convolutions:
        hidden = functional.relu(layer(hidden))
    expected = encoder.dense(hidden.permute(0, 2, 3, 1).flatten(1))
    torch.testing.assert_close(encoder(obs), expected, atol=2e-3 if bfloat16 else 1e-6, rtol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_adam_with_clipping_matches_torchs(fused):
    ours = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 1)).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizer, reference = Adam(ours.parameters(), 0.01, max_grad_norm=1.5), torch.optim.Adam(theirs.parameters(), 0.01)
    optimizer._fused &= fused
    for scale in 1, 10, 0.1, 5:
        inputs = scale * torch.randn(5, 3, 3, 3)
        optimizer.minimize(ours(inputs).square().mean())
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.5)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_an_optimiser_notices_that_its_network_has_left():
    network = nn.Linear(2, 1)
    optimizer = Adam(network.parameters(), 0.1)
    Adam(network.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="another optimiser"):
        optimizer.minimize(network(torch.ones(2)).sum())


def test_a_target_follows_by_tau_and_freezing_is_undone():
    network = nn.Linear(1, 1, bias=False)
    optimizer = Adam(network.parameters(), 0.1)
    network.weight.data.fill_(0)
    target = Target(network)
    network.weight.data.fill_(8)
    target.update(0.25)
    assert target.network.weight.item() == 2
    with optimizer.frozen():
        assert not network(torch.ones(1)).requires_grad
    assert network(torch.ones(1)).requires_grad
