"""Tests whether an episode's history predicts what its latest observation doesn't, which calls for memory.

Three small networks predict each step's reward, its termination and the change of the observation. All see the
observation, the action and the time. The second also sees the last few steps, and the third the episode's first
observation and its mean so far. They are compared on steps that they were not trained on.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl.common.tree import Array
from rl.run.auto.recording import Played

FEWEST_ROWS, ROWS_OF_EACH_KIND, HELD_OUT_RUN = 500, 3000, 50
WIDTH, BATCH_SIZE, GRADIENT_STEPS = 64, 128, 500
LEAST_UNEXPLAINED, LEAST_Z = 0.15, 3.0


class HistoryGain(NamedTuple):
    share: float = 0.0
    """How much of the squared error history removes, for the target where that is the most."""
    target: str = ""
    reach: int = 0
    """Where the last few steps are not enough, how far into an episode the early rewards come. Otherwise 0."""
    reward_noise: float = 0.0
    """The share of the reward's variance that none of the networks explains."""

    @property
    def is_certain(self) -> bool:
        # An observation's motion is always a little easier to predict from its last motion, so that needs more.
        return self.share >= (0.85 if self.target == "motion" else 0.6)

    @property
    def is_likely(self) -> bool:
        return self.share >= (0.6 if self.target == "motion" else 0.3)


def history_gain(played: Played, *, of_motion: bool) -> HistoryGain:
    """Without `of_motion`, changes of the observation don't count."""
    obs, action, reward, terminated, began = played.lane_by_lane(*played[:5])
    if len(reward) < FEWEST_ROWS or not obs.shape[1]:
        return HistoryGain()
    rng, index = np.random.default_rng(0), np.arange(len(reward))
    first = np.maximum.accumulate(np.where(began, index, 0))
    values, counts = np.unique(reward, return_counts=True)
    is_event = terminated | (reward != values[counts.argmax()])  # a few may be all there is to predict
    rows = np.concatenate([rng.permutation(index[kind])[:ROWS_OF_EACH_KIND] for kind in (is_event, ~is_event)])

    time = (rows - first[rows])[:, None]
    lags = [np.maximum(rows - lag, first[rows]) for lag in range(1, 7 if obs.shape[1] <= 32 else 3)]
    recent = [part for lag in lags for part in (obs[lag] - played.is_quantity * obs[rows], action[lag])]
    recent[1::2] = [part * (lag < rows)[:, None] for part, lag in zip(recent[1::2], lags, strict=True)]
    sums = np.cumsum(obs, axis=0, dtype=float)
    distant = [obs[first[rows]], (sums[rows] - sums[first[rows]] + obs[first[rows]]) / (time + 1)]
    groups = [_standardised(np.hstack(group)) for group in ([obs[rows], action[rows], time], recent, distant)]

    following = np.minimum(rows + 1, index[-1])
    motion = (obs[np.where(began[following], rows, following)] - obs[rows])[:, played.is_quantity & of_motion]
    targets = _standardised(np.column_stack([reward[rows], terminated[rows], motion]))
    runs = np.cumsum((index - first) % HELD_OUT_RUN == 0)  # neighbouring steps are much alike
    errors = _held_out_errors(groups, targets, torch.from_numpy(runs[rows] % 4 == 0))

    unexplained, gains = errors[0].mean(0), errors[0] - errors[1:]
    is_clear = gains.mean(1) > LEAST_Z * gains.std(1) / gains.shape[1] ** 0.5
    shares = (gains.mean(1) / unexplained).where(is_clear & (unexplained > LEAST_UNEXPLAINED), 0).T.tolist()
    names = ["reward", "termination", *["motion"] * motion.shape[1]]
    reach = int(np.quantile(time[is_event[rows]], 0.25)) + 1 if is_event.any() else 0
    found = [
        HistoryGain(round(max(near, far), 2), name, reach * (name != "motion" and far > near + 0.2))
        for name, (near, far) in zip(names, shares, strict=True)
    ]
    best = max(
        found, key=lambda gain: (gain.is_certain, gain.is_likely, gain.reach, gain.target == "motion", gain.share)
    )
    return (best if best.share else HistoryGain())._replace(reward_noise=round(float(errors[..., 0].mean(1).min()), 2))


def _standardised(columns: Array) -> Tensor:
    return torch.from_numpy(((columns - columns.mean(0)) / (columns.std(0) + 1e-12)).clip(-4, 4)).float()


@torch.enable_grad()
def _held_out_errors(groups: list[Tensor], targets: Tensor, is_held_out: Tensor) -> Tensor:
    """Of shape (networks, rows, targets), each from the point in training that was best for its target."""
    generator, (now, *histories) = torch.Generator().manual_seed(0), groups
    inputs = [now, *(torch.cat([now, history], dim=1) for history in histories)]

    def weights(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).div((2 * shape[-2]) ** 0.5).requires_grad_()

    first = [weights(part.shape[1], 2 * WIDTH) for part in inputs]
    bias, second, last = weights(3, 1, 2 * WIDTH), weights(3, WIDTH, WIDTH), weights(3, 2 * WIDTH, targets.shape[1])

    def squared_errors(rows: Tensor) -> Tensor:
        value, gate = (torch.stack([x[rows] @ w for x, w in zip(inputs, first, strict=True)]) + bias).chunk(2, dim=2)
        hidden = value * gate.sigmoid()  # gates find products, such as whether an action matches a cue
        return (torch.cat([hidden, (hidden @ second).relu()], dim=2) @ last - targets[rows]).square()

    optimizer = torch.optim.AdamW([*first, bias, second, last], lr=0.02, weight_decay=0.1, fused=True)
    training, held_out = (~is_held_out).nonzero()[:, 0], is_held_out.nonzero()[:, 0]
    best = targets[held_out].square().expand(3, -1, -1)
    for step in range(1, GRADIENT_STEPS + 1):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / GRADIENT_STEPS)
        optimizer.zero_grad()
        loss = squared_errors(training[torch.randint(len(training), (BATCH_SIZE,), generator=generator)]).mean((0, 1))
        (loss[:2].sum() + loss[2:].sum() / max(len(loss) - 2, 1) ** 0.5).backward()
        optimizer.step()
        if step % 50 == 0:
            with torch.no_grad():
                errors = squared_errors(held_out)
                best = errors.where(errors.mean(1, keepdim=True) < best.mean(1, keepdim=True), best)
    return best
