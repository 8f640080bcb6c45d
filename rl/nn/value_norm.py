"""Value normalisation, as in MAPPO (Yu et al., 2022)."""

from torch import Tensor

from rl.nn.normalizers import RunningNorm

LEAST_VARIANCE = 0.01  # or the first reward of a sparse task would be an enormous target


class ValueNorm(RunningNorm):
    """Between returns and what a critic predicts. Nothing is clipped, since that would bias the values."""

    @property
    def std(self) -> Tensor:
        return self.var.clamp(min=LEAST_VARIANCE).sqrt()

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean.float()) / self.std.float()

    def restore(self, rows: Tensor) -> Tensor:
        """In the units of the rewards."""
        return rows * self.std.float() + self.mean.float()
