"""Hindsight keeps all of Gymnasium-Robotics' contract for goal environments."""

import contextlib
import copy
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rl
from rl.data.replay.infos import pack, rows_for, stored_infos
from rl.data.replay.ring import PACKED_INFO, Ring
from rl.envs import ensure_vec_env
from rl.errors import UsageError
from tests.algos.test_contract import same_weights
from tests.algos.toys import learn, make_agent
from tests.data.replay.test_replay import collected, distinct

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Road(gym.Env):
    """Moves from 0 to its goal at 4, and pays a toll of 10 times the place. Its methods take one step at a time."""

    observation_space = spaces.Dict({key: spaces.Box(0, 9, (1,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.info = {}  # one dict for all steps

    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > 0) - info["toll"]

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)

    def compute_truncated(self, achieved, desired, info):
        return False

    def observe(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([4])}

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        self.info["toll"] = 10 * self.place
        goals = np.float32([self.place]), np.float32([4]), self.info
        return self.observe(), Road.compute_reward(self, *goals), self.place == 4, False, self.info


def road(**methods):
    return type("Road", (Road,), methods)()


def sampled(env, steps=8, strategy="episode", **options):
    """The set of (start, end, goal, reward, terminated)."""
    return outcomes(collected(env, steps, hindsight=strategy, hindsight_share=1.0, **options))


def outcomes(manager):
    batch = manager.sample(600)
    places = {"start": batch["obs"]["achieved_goal"], "end": batch["next_obs"]["achieved_goal"]}
    if "discount" in batch:
        expected = manager.gamma ** (places["end"] - places["start"]).flatten() * (1 - batch["terminated"])
        assert batch["discount"].tolist() == expected.tolist()
    return distinct(
        batch | places | {"goal": batch["obs"]["desired_goal"]}, "start", "end", "goal", "reward", "terminated"
    )


PLACES = 1, 2, 3, 4
ONE_STEP = {(end - 1, end, goal, -10 * end - (end != goal), end == goal) for end in PLACES for goal in PLACES}


def only_batches(self, achieved, desired, infos):
    return -1.0 * (achieved != desired).any(1) - [info["toll"] for info in infos]


def wrong_on_batches(self, achieved, desired, info):
    return -1.0 * (achieved != desired).any(-1) - (info["toll"] if isinstance(info, dict) else 0)


@pytest.mark.parametrize("reward", [Road.compute_reward, only_batches, wrong_on_batches])
def test_the_reward_uses_the_steps_info_and_the_end_follows_the_goal(reward):
    assert sampled(road(compute_reward=reward)) == ONE_STEP


@pytest.mark.parametrize(
    "make",
    [
        lambda: ensure_vec_env(Road, num_envs=2, workers=1, start_method="fork"),
        lambda: gym.vector.SyncVectorEnv([Road] * 2, autoreset_mode="SameStep"),
        lambda: gym.vector.SyncVectorEnv([Road] * 2),
    ],
)
def test_in_workers_and_vector_environments(make):
    with contextlib.closing(make()) as env:
        assert sampled(env, 16) == ONE_STEP


@pytest.mark.parametrize("ends_by", ["terminated", "truncated"])
def test_an_n_step_sum_stops_where_the_episode_would_have(ends_by):
    swapped = {"compute_terminated": lambda _, here, goal, info: here[0] == goal[0] == 4}
    env = Road() if ends_by == "terminated" else road(**swapped, compute_truncated=Road.compute_terminated)
    expected = set()
    for start in range(4):
        for goal in PLACES:
            end = min(start + 3, 4, goal if goal > start else 4)
            reward = sum(0.5**step * (-10 * at - (at != goal)) for step, at in enumerate(range(start + 1, end + 1)))
            expected.add((start, end, goal, reward, end == goal and (ends_by == "terminated" or end == 4)))
    assert sampled(env, n_step=3, gamma=0.5) == expected


def test_an_end_that_the_goal_does_not_explain_stays():
    class Cliff(gym.Wrapper):
        def step(self, action):
            obs, reward, _, truncated, info = super().step(action)
            return obs, reward, obs["achieved_goal"][0] == 2, truncated, info

    ends = {(end, goal, terminated) for _, end, goal, _, terminated in sampled(Cliff(Road()))}
    assert ends == {(1, 1, 1), (1, 2, 0), (2, 1, 1), (2, 2, 1)}


def unwritten(*_):
    raise NotImplementedError


@pytest.mark.parametrize("method", [unwritten, lambda *_: None])
def test_without_compute_terminated_the_real_ends_show_where_episodes_end(method):
    assert sampled(road(compute_terminated=method)) == ONE_STEP


def test_gymnasiums_reward_wrappers_apply_to_new_rewards_too():
    env = gym.wrappers.ClipReward(gym.wrappers.TransformReward(Road(), lambda reward: reward / 2), -20, 0)
    assert sampled(env) == {(*row[:3], max(row[3] / 2, -20), row[4]) for row in ONE_STEP}


def test_so_does_a_reward_wrapper_of_your_own():
    class Doubled(gym.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    assert sampled(Doubled(road(compute_reward=only_batches))) == {(*row[:3], 2 * row[3], row[4]) for row in ONE_STEP}


def test_a_method_that_fails_is_an_error_with_its_cause():
    with pytest.raises(UsageError, match="given one step, it raised KeyError: 'fee'"):
        sampled(road(compute_reward=lambda self, achieved, desired, info: info["fee"]))


def test_goals_may_be_dicts():
    class Nested(gym.ObservationWrapper):
        observation_space = spaces.Dict({key: spaces.Dict(x=box) for key, box in Road.observation_space.items()})

        def observation(self, obs):
            return {key: {"x": goal} for key, goal in obs.items()}

        def compute_reward(self, achieved, desired, info):
            return self.env.compute_reward(achieved["x"], desired["x"], info)

        def compute_terminated(self, achieved, desired, info):
            return achieved["x"] == desired["x"]

    batch = collected(Nested(Road()), 8, hindsight="future").sample(100)
    end, goal = (batch["next_obs"][key]["x"].flatten() for key in ("achieved_goal", "desired_goal"))
    assert set(goal.tolist()) == {*PLACES} and batch["reward"].equal(-10 * end - (end != goal).float())


@pytest.mark.parametrize(
    "way", [Road.compute_reward, lambda self, a, d, info: Road.compute_reward(self, a, d, {"toll": 0} | info)]
)
def test_transitions_that_were_stored_without_infos_keep_their_goals_if_they_need_them(way):
    old, new = collected(Road(), 4), collected(road(compute_reward=way), 1, hindsight="episode", hindsight_share=1.0)
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert outcomes(new) == {row for row in ONE_STEP if row[2] == 4}
    for _ in range(4):
        new.step_until_update()
    assert outcomes(new) == ONE_STEP


def test_infos_are_saved_and_survive_another_buffer_size(tmp_path):
    agent = make_agent("dqn", Road, hindsight="episode", hindsight_share=1.0)
    learn(agent, 22)
    rl.save(agent, tmp_path)
    smaller = rl.load(tmp_path, Road, config=type(agent.config)(**vars(agent.config) | {"buffer_size": 16}))
    assert outcomes(smaller.data) == ONE_STEP
    resumed = rl.load(tmp_path, Road)
    assert learn(resumed, 40) == learn(agent, 40) and same_weights(resumed, agent)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | st.text("aé名 ", max_size=5)
    | st.builds(np.ones, st.sampled_from([(0,), (2,), (1, 3)]), st.sampled_from([np.int8, np.float32]))
    | st.builds(np.float16, st.integers(0, 9)),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.integers(0, 3), inner),
    max_leaves=5,
)


def through_a_ring(infos):
    ring, obs = Ring([len(infos)], 1), np.zeros((1, 1))
    for info in infos:
        ring.add([0], obs, obs, {"reward": obs[0], PACKED_INFO: rows_for(ring, [pack(info)])}, [0], [0])
    return stored_infos(ring, np.arange(len(infos))).tolist()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1, max_size=4))
def test_infos_come_back_as_they_were(infos):
    assert repr(through_a_ring(infos)) == repr(infos)


def test_large_values_and_objects_are_left_out():
    assert through_a_ring([{"frame": np.zeros((64, 64, 3)), "lock": object(), "toll": 5}]) == [{"toll": 5}]


@pytest.mark.filterwarnings("ignore")
def test_a_point_maze_that_ends_at_its_goal():
    pytest.importorskip("gymnasium_robotics")
    env = partial(gym.make, "gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False)
    agent = make_agent("sac", env, hindsight="future", learning_starts=200)
    agent.collect()
    with warnings.catch_warnings(action="error"):
        batch = agent.data.sample(200)
    assert batch["terminated"].equal(batch["reward"]) and 0 < batch["reward"].mean() < 1


class Plane(gym.Env):
    """Its reward has a term from the info, `extra(place, goal, move, rng)`."""

    observation_space = spaces.Dict({key: spaces.Box(-20, 20, (2,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, extra, declared=()):
        self.extra, self.goal_independent_infos = extra, declared

    def compute_reward(self, achieved, desired, info):
        return info["extra"] - np.linalg.norm(achieved - desired)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.age = np.zeros(2, "f"), self.np_random.uniform(-2, 2, 2).astype("f"), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, move):
        self.place, self.age = self.place + move, self.age + 1
        info = {"extra": float(self.extra(self.place, self.goal, move, self.np_random))}
        reward = float(self.compute_reward(self.place, self.goal, info))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, self.age == 8, info


def sample_from(extra, declared=()):
    agent = make_agent("sac", partial(Plane, extra, declared), hindsight="future", learning_starts=300, buffer_size=400)
    agent.collect()
    return agent.data.sample(8)


OF_THE_GOAL = {
    "heading": lambda place, goal, move, _: move @ (goal - place + move) / np.linalg.norm(goal - place + move),
    "one axis": lambda place, goal, *_: -abs(place[1] - goal[1]),
    "a bonus not yet paid": lambda place, goal, *_: 10 * (np.linalg.norm(place - goal) < 0.001),
}
OF_ANY_GOAL = {
    "effort": lambda place, goal, move, _: -move @ move,
    "a hazard": lambda place, *_: -float(place[0] > 1.5),
    "noise": lambda *given: given[-1].normal(),
}


@pytest.mark.parametrize("extra", OF_THE_GOAL)
def test_an_info_that_may_follow_the_goal_is_refused_unless_declared(extra):
    with pytest.raises(UsageError, match=r"goal_independent_infos = \['extra'\]"):
        sample_from(OF_THE_GOAL[extra])
    assert len(sample_from(OF_THE_GOAL[extra], ["extra"])["reward"]) == 8


@pytest.mark.parametrize("extra", OF_ANY_GOAL)
def test_other_infos_need_no_declaration(extra):
    assert len(sample_from(OF_ANY_GOAL[extra])["reward"]) == 8
