import gymnasium as gym
import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl.data import BatchedReplayBuffer, ReplayBuffer, ReplayBufferDataManager


class Clock(gym.Env):
    """Shows and pays the time since it was made, where a reset takes 100. Episodes time out at `lengths` in turn."""

    observation_space = action_space = gym.spaces.Box(0, 1e6, (1,))

    def __init__(self, lengths, time=0):
        self.lengths, self.time = list(lengths), time

    def reset(self, *, seed=None, options=None):
        self.left, self.time = self.lengths[0], self.time + 100
        self.lengths = [*self.lengths[1:], self.left]
        return np.float32([self.time]), {}

    def step(self, action):
        self.time, self.left = self.time + 1, self.left - 1
        return np.float32([self.time]), self.time - 1.0, False, not self.left, {}


def filled(lengths, size, steps, **options):
    """Each action is its observation, and each stored state the observation before, or 0."""
    envs = [Clock(lengths), Clock(lengths[::-1], 50_000)]
    buffer = BatchedReplayBuffer(ReplayBuffer(size), ReplayBuffer(size))
    data = ReplayBufferDataManager(
        buffer, envs, lambda obs, state=None: {"action": obs, "state": obs}, "cpu", 2 * steps, seed=0, **options
    )
    data.step_until_update()
    return data


def at_steps(history, key="obs"):
    return history[key][:, :, 0].gather(1, history["steps"]).flatten()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    *(st.integers(low, high) for low, high in [(1, 20), (1, 30), (1, 5), (0, 4), (1, 3)]),
)
def test_a_history_leads_from_its_stored_state_to_each_transition(lengths, size, steps, length, burn_in, n_step):
    data = filled(lengths, size, steps, n_step=n_step, gamma=0.5, priority_alpha=0.5)
    batch = data.sample_histories(10, length, burn_in)
    single = data.sample(400)
    known = {
        obs.item(): (row, state.item())
        for row, (obs, state) in enumerate(zip(single["obs"], single["state"], strict=True))
    }
    rows = [known[time][0] for time in at_steps(batch["obs"]).tolist()]
    for key in "action", "reward", "terminated", "index":
        assert torch.equal(batch[key], single[key][rows])
    assert torch.equal(at_steps(batch["next_obs"]), single["next_obs"][rows, 0])
    assert torch.equal(at_steps(batch["obs"], "action"), batch["action"][:, 0])
    for history in batch["obs"], batch["next_obs"]:
        first = history["obs"][:, :1, 0]
        assert torch.equal(at_steps(history), (first + history["steps"]).flatten())  # no gap, and so no reset
        assert history["state"][:, 0].tolist() == [known[time][1] for time in first[:, 0].tolist()]
    for time, state, steps in zip(first[:, 0].tolist(), history["state"], batch["obs"]["steps"], strict=True):
        assert steps.min() == burn_in or (steps.min() < burn_in and (not state or time - 1 not in known))


def test_every_stored_step_is_learned_from_equally_often_whatever_its_episodes_length():
    batch = filled([1, 3, 11], 20, 27).sample_histories(40_000, 4, 2)
    counts = at_steps(batch["obs"]).unique(return_counts=True)[1]
    assert len(counts) == 40 and counts.min() > 3700 and counts.max() < 4300
