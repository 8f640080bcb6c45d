import math

import pytest
import torch
from gymnasium import spaces
from torch import distributions

from rl.nn.actions import ChoiceActions
from rl.nn.distributions import Categorical, Gaussian, SquashedGaussian
from rl.nn.normalizers import RunningNorm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_categorical_matches_torchs_and_samples_in_proportion():
    logits = torch.randn(6, 4)
    ours, theirs = Categorical(logits), distributions.Categorical(logits=logits)
    choice = ours.sample()
    torch.testing.assert_close((ours.log_prob(choice), ours.entropy()), (theirs.log_prob(choice), theirs.entropy()))
    counts = Categorical(logits[:1].expand(20_000, 4)).sample().bincount()
    torch.testing.assert_close(counts / 20_000, theirs.probs[0], atol=0.015, rtol=0)


def test_gaussian_matches_torchs():
    mean, log_std = torch.randn(6, 3), torch.randn(3)
    ours, theirs = Gaussian(mean, log_std), distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)
    value = ours.sample()
    torch.testing.assert_close((ours.log_prob(value), ours.entropy()), (theirs.log_prob(value), theirs.entropy()))
    spread = Gaussian(torch.zeros(20_000, 3), log_std).sample().std(0)
    torch.testing.assert_close(spread, log_std.exp(), atol=0, rtol=0.03)


def test_squashed_gaussian_matches_torchs():
    mean, log_std = torch.randn(6, 3).double(), torch.randn(6, 3).double() / 3
    value, log_prob = SquashedGaussian(mean, log_std).sample_with_log_prob()
    theirs = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    torch.testing.assert_close(log_prob, theirs.log_prob(value).sum(1))


def test_a_squashed_gaussian_far_into_saturation_stays_finite():
    mean, log_std = torch.tensor([[500.0, -500.0]], requires_grad=True), torch.full((1, 2), -20.0, requires_grad=True)
    value, log_prob = SquashedGaussian(mean, log_std).sample_with_log_prob()
    assert value.tolist() == [[1, -1]] and log_prob.isfinite().all()
    assert torch.autograd.grad(log_prob.sum(), mean)[0].tolist() == [[2, -2]]


def test_masked_and_padded_choices_are_never_drawn_and_add_no_entropy():
    actions = ChoiceActions(spaces.MultiDiscrete([2, 3], start=[10, 0]))
    logits = torch.zeros(500, 5, requires_grad=True)
    distribution = actions.distribution(logits, torch.tensor([[1, 1, 0, 0, 1]]).expand(500, 5))
    assert set(map(tuple, actions.to_env(distribution.sample()).tolist())) == {(10, 2), (11, 2)}
    assert distribution.entropy()[0].item() == pytest.approx(math.log(2))
    assert torch.autograd.grad(distribution.entropy().sum(), logits)[0].isfinite().all()


def test_running_statistics_equal_those_of_all_the_rows():
    rows, norm = 1e6 + torch.randn(100, 2, dtype=torch.float64) * torch.tensor([1.0, 30.0]), RunningNorm((2,))
    for part in rows.split([1, 60, 39]):
        norm.update(part)
    torch.testing.assert_close((norm.mean, norm.var), (rows.mean(0), rows.var(0, correction=0)))
    assert norm(rows).std(0, correction=0).tolist() == pytest.approx([1, 1])
