"""Action distributions. They skip `torch.distributions`' checks, and draw from a generator that is given."""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def normal_like(tensor: Tensor, generator: Generator | None) -> Tensor:
    return torch.empty_like(tensor).normal_(generator=generator)


def _normal_log_prob(standardised: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * standardised.square() - log_std - LOG_SQRT_2PI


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
        gumbel_noise = -torch.empty_like(self.logits).exponential_(generator=generator).log()
        return (self.logits + gumbel_noise).argmax(-1)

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
        return self.mean + self.log_std.exp() * normal_like(self.mean, generator)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of each row's value."""
        return _normal_log_prob((value - self.mean) / self.log_std.exp(), self.log_std).sum(-1)

    def entropy(self) -> Tensor:
        """Each row's entropy."""
        return (self.log_std + (LOG_SQRT_2PI + 0.5)).sum(-1).expand(len(self.mean))


class Hybrid:
    """Independent discrete `choices` and continuous `values`. A value of the whole is a pair of theirs."""

    def __init__(self, choices: Categorical, values: Gaussian) -> None:
        self.choices, self.values = choices, values

    def mode(self) -> tuple[Tensor, Tensor]:
        """The likeliest value."""
        return self.choices.mode(), self.values.mode()

    def sample(self, generator: Generator | None = None) -> tuple[Tensor, Tensor]:
        """A draw for each row."""
        return self.choices.sample(generator), self.values.sample(generator)

    def log_prob(self, value: tuple[Tensor, Tensor]) -> Tensor:
        """The log-probability of each row's value."""
        return self.choices.log_prob(value[0]) + self.values.log_prob(value[1])

    def entropy(self) -> Tensor:
        """Each row's entropy."""
        return self.choices.entropy() + self.values.entropy()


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
        unsquashed = self.mean + self.log_std.exp() * noise
        # log(1 - tanh(u)^2), in a form that stays finite in saturation.
        log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
        return unsquashed.tanh(), (_normal_log_prob(noise, self.log_std) - log_slope).sum(-1)
