import itertools
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rl.envs.check import playing as check
from rl.envs.check.playing import check_env
from rl.errors import UsageError

ONES = np.ones(2, np.float32)
UNSEEDED = itertools.count()


class Toy(gymnasium.Env):
    """Sound by default. Keyword arguments replace attributes and methods."""

    observation_space = spaces.Box(-1e6, 1e6, (2,))
    action_space = spaces.Discrete(3)
    length, reward, info = 5, 1.0, {}

    def __init__(self, **changes):
        self.count = 0
        vars(self).update(changes)

    def observe(self):
        return ONES * (self.count % 3)

    def accept(self, action):
        return True

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), self.info

    def step(self, action):
        assert self.accept(action), "illegal move"
        self.count += 1
        return self.observe(), self.reward, self.count == self.length, False, self.info


def problems(findings):
    return [finding for finding in findings if finding.level != "note"]


def reused_array():
    array = ONES.copy()
    return lambda: np.negative(array, out=array)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Taxi", "Blackjack-v1"])
def test_sound_environments_pass(env_id):
    assert problems(check_env(env_id)) == []


NESTED = spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]))
FAULTS = [
    ({"reset": lambda seed: ONES}, "error", "old Gym API"),
    ({"step": lambda action: (ONES, 0, False, {})}, "error", "4 values"),
    ({"step": lambda action: (ONES, 0, None, False, {})}, "error", "terminated is None"),
    ({"step": lambda action: (ONES, 0, True, False, [])}, "error", "return a dict"),
    ({"step": lambda action: 1 / 0}, "error", "step() raised ZeroDivisionError"),
    ({"close": lambda: 1 / 0}, "error", "close() raised"),
    ({"reward": ONES}, "error", "not a number"),
    ({"reward": np.nan}, "error", "reward is NaN"),
    ({"observe": lambda: ONES * np.nan}, "error", "holds NaN"),
    ({"observe": lambda: np.ones(3)}, "error", "has shape (3,)"),
    ({"observation_space": spaces.Text(3)}, "error", "use Gymnasium's Box"),
    ({"observation_space": spaces.Box(0, 9, (2,), np.uint8), "observe": lambda: ONES / 2}, "error", "uint8"),
    ({"observation_space": NESTED, "observe": lambda: {"b": 0}}, "error", "has the parts ['b']"),
    ({"observation_space": NESTED, "observe": lambda: {"a": (2, ONES)}}, "error", "['a'][0] is outside"),
    ({"observation_space": NESTED, "observe": lambda: {"a": (1, ONES * 2)}}, "warning", "[1] is outside"),
    ({"info": {"action_mask": [1, 0]}}, "error", "give 3 booleans"),
    ({"info": {"action_mask": [0, 0, 0]}}, "error", "allows nothing"),
    ({"observe": lambda: np.array([0.001, 50])}, "warning", "--norm-obs"),
    ({"observe": lambda: ONES * 5000}, "warning", "--norm-obs"),
    ({"action_space": spaces.Box(-np.inf, np.inf, (1,))}, "warning", "unbounded"),
    ({"action_space": spaces.Dict(a=spaces.Text(2))}, "error", "actions of type Text"),
    ({"observe": lambda: ONES * (1 + 1 / (1 + next(UNSEEDED)))}, "warning", "self.np_random"),
]


@pytest.mark.parametrize(("changes", "level", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_each_fault_is_reported_once(changes, level, message):
    (finding,) = problems(check_env(lambda: Toy(**changes), steps=20))
    assert finding.level == level and message in finding.message


def test_the_old_api_is_named_through_a_wrapper():
    old = Toy(step=lambda action: (ONES, 0, False, {}))
    assert "old Gym API" in check_env(lambda: gymnasium.wrappers.TimeLimit(old, 5))[0].message


def test_an_old_api_that_training_adapts_is_only_a_note():
    findings = check_env(lambda: Toy(reset=ONES.copy, step=lambda action: (ONES.copy(), 0, True, {})), steps=20)
    assert not problems(findings) and "TimeLimit.truncated" in findings[0].message


@pytest.mark.parametrize(
    "changes",
    [
        {"action_space": spaces.Box(0, 500, (1,))},
        {"observation_space": spaces.Box(0, 255, (8, 8, 3)), "observe": lambda: np.full((8, 8, 3), 200.0)},
    ],
)
def test_what_policies_scale_by_themselves_is_no_problem(changes):
    assert problems(check_env(lambda: Toy(**changes), steps=20)) == []


def test_an_environment_object_is_checked_and_left_open():
    env = Toy(observe=lambda: ONES * (1 + 1 / (1 + next(UNSEEDED))), close=lambda: pytest.fail("closed"))
    (finding,) = problems(check_env(env, steps=20))
    assert "self.np_random" in finding.message


def test_a_reused_array():
    (finding,) = problems(check_env(lambda: Toy(observe=reused_array()), steps=20))
    assert "return a copy" in finding.message


def test_endless_episodes_need_a_time_limit():
    (finding,) = problems(check_env(lambda: Toy(length=None)))
    assert "--time-limit" in finding.message
    assert problems(check_env(lambda: gymnasium.wrappers.TimeLimit(Toy(length=None), 5000))) == []


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (spaces.Discrete(3, start=5), [False, True, False], 6),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 1, 0, 0, 1]), [1, 2]),
        (spaces.MultiDiscrete([2, 3]), ([0, 1], [1, 0, 0]), [1, 0]),
        (spaces.MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
def test_only_legal_actions_are_taken(space, mask, legal):
    changes = {"action_space": space, "accept": lambda action: np.array_equal(action, legal)}
    assert problems(check_env(lambda: Toy(**changes, info={"action_mask": mask}), steps=20)) == []
    assert problems(check_env(lambda: gymnasium.Wrapper(Toy(**changes, action_masks=lambda: mask)))) == []
    assert "illegal move" in check_env(lambda: Toy(**changes), steps=20)[0].message


@pytest.mark.parametrize(("live", "expected"), [(False, ["open", "close"] * 2), (True, ["open", "close"])])
def test_one_environment_is_open_at_a_time(live, expected):
    events = []

    def make():
        events.append("open")
        return Toy(metadata={"live": live}, close=lambda: events.append("close"))

    check_env(make, steps=5)
    assert events == expected


def test_a_slow_environment_is_cut_short(monkeypatch):
    monkeypatch.setattr(check, "_PLAY_SECONDS", 0.02)
    findings = check_env(lambda: Toy(accept=lambda action: time.sleep(0.005) or True))
    assert "--workers" in findings[0].message
    assert any("of 1,000 steps were checked" in finding.message for finding in findings)


def test_buffer_memory_counts_one_frame_of_a_stack():
    frame = np.zeros((100, 100), np.uint8)

    def make():
        env = Toy(observation_space=spaces.Box(0, 255, frame.shape, np.uint8), observe=frame.copy)
        return gymnasium.wrappers.FrameStackObservation(env, 4)

    (note,) = check_env(make, steps=6, buffer_size=10_000)
    assert note.level == "note" and "100 MB" in note.message
    (warning,) = check_env(make, steps=6, buffer_size=10**10)
    assert warning.level == "warning" and "--buffer-size" in warning.message


def test_bad_arguments():
    with pytest.raises(UsageError, match="not an environment"):
        check_env(None)
    with pytest.raises(UsageError, match="steps must be"):
        check_env(Toy, steps=0)


def test_a_vector_environment_of_single_ones_is_checked_by_its_first():
    assert check_env(f"{__name__}:vector_toy") == check_env(Toy())


def vector_toy():
    return gymnasium.vector.SyncVectorEnv([Toy])
