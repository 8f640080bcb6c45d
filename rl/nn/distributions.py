"""Action distributions. They skip `torch.distributions`' checks, and draw from a generator that is given."""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def normal_like(tensor: Tensor, generator: Generator | None) -> Tensor:
    return torch.empty_like(tensor).normal_(generator=generator)


class Categorical:
    """Logits of shape (batch, choices), or (batch, elements, choices) for several independent choices."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self._log_probs: Tensor | None = None

    @property
    def log_probs(self) -> Tensor:
        """The log-probability of every choice, in the shape of `logits`."""
        if self._log_probs is None:
            self._log_probs = self.logits.log_softmax(-1)
        return self._log_probs

    def mode(self) -> Tensor:
        """The likeliest value."""
        return self.logits.argmax(-1)

    def sample(self, generator: Generator | None = None) -> Tensor:
        """A draw for each row."""
        # The Gumbel-max trick.
        return (self.logits - torch.empty_like(self.logits).exponential_(generator=generator).log_()).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of each row's value."""
        if self.logits.ndim == 2:
            return self.log_probs.gather(1, value.unsqueeze(1)).squeeze(1)
        return self.log_probs.gather(2, value.unsqueeze(2)).sum((1, 2))

    def entropy(self) -> Tensor:
        """Each row's entropy."""
        return -(self.log_probs.exp() * self.log_probs).flatten(1).sum(1)


class Gaussian:
    """Independent normal elements, with a `mean` and a `log_std`."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def mode(self) -> Tensor:
        """The likeliest value."""
        return self.mean

    def sample(self, generator: Generator | None = None) -> Tensor:
        """A draw for each row."""
        return torch.addcmul(self.mean, self.log_std.exp(), normal_like(self.mean, generator))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of each row's value."""
        noise = (value - self.mean) / self.log_std.exp()
        return -torch.addcmul(self.log_std + LOG_SQRT_2PI, noise, noise, value=0.5).sum(-1)

    def entropy(self) -> Tensor:
        """Each row's entropy."""
        return (self.log_std + (LOG_SQRT_2PI + 0.5)).sum(-1).expand(len(self.mean))


class SquashedGaussian:
    """tanh of a Gaussian, so values lie in (-1, 1)."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def mode(self) -> Tensor:
        """The likeliest value."""
        return self.mean.tanh()

    def sample(self, generator: Generator | None = None) -> Tensor:
        """A draw for each row."""
        return Gaussian(self.mean, self.log_std).sample(generator).tanh()

    def sample_with_log_prob(self, generator: Generator | None = None) -> tuple[Tensor, Tensor]:
        """A sample that gradients flow through, and its log-probability."""
        noise = normal_like(self.mean, generator)
        unsquashed = torch.addcmul(self.mean, self.log_std.exp(), noise)
        # log(1 - tanh(u)^2) = 2 (log 2 - u - softplus(-2u)), which stays finite in saturation.
        constant = noise.square().mul_(-0.5).sub_(LOG_SQRT_2PI + 2 * math.log(2))
        bend = unsquashed - functional.softplus(unsquashed, beta=-2.0).mul(2)
        return unsquashed.tanh(), (constant - self.log_std).add(bend, alpha=2).sum(-1)
