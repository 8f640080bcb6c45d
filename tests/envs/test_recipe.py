import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl.algos.ppo import PPO
from rl.data import ReplayBuffer, ReplayBufferDataManager, RolloutDataManager
from rl.envs import EnvRecipe
from rl.envs.wrappers.pictures import Pictures
from rl.errors import UsageError
from rl.eval import rl_evaluate
from tests.toys import Counter, GoalCounter, counter, zero_act_fn, zero_actor

COUNTER, CAMERA = "tests.toys:Counter", f"{__name__}:camera"


def camera(channels=3):
    space = spaces.Box(0, 255, (20, 30, channels) if channels else (20, 30), np.uint8)
    return counter(observation_space=space, observe=lambda self: np.full(space.shape, 100 * self.count, np.uint8))


def pong():
    return EnvRecipe(id="ALE/Pong-v5")()


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"resize": (8, 12)}, (8, 12, 3)),
        ({"resize": (8, 12), "args": {"channels": 1}}, (8, 12, 1)),
        ({"resize": (8, 12), "args": {"channels": 0}}, (8, 12)),
        ({"grayscale": True}, (20, 30)),
        ({"frame_stack": 1}, (20, 30, 3)),
        ({"resize": (8, 12), "grayscale": True, "frame_stack": 4}, (4, 8, 12)),
    ],
)
def test_frames(settings, shape):
    env = EnvRecipe(id=CAMERA, **settings)()
    env.reset()
    obs = env.step(0)[0]
    assert obs.shape == env.observation_space.shape == shape and obs.dtype == np.uint8
    assert abs(int(obs[-1].min()) - 100) <= 1 and obs[0].max() == (0 if shape[0] == 4 else obs[-1].max())


@pytest.mark.parametrize("limit", [5, 250])
def test_a_time_limit_replaces_the_registered_one(limit):
    recipe = EnvRecipe(id="Pendulum-v1", time_limit=limit)
    assert rl_evaluate(recipe, zero_actor, 1)["episode_lengths"] == [limit]


def test_rescaled_actions():
    env = EnvRecipe(id="Pendulum-v1", rescale_actions=True)()
    env.reset()
    env.step(np.array([0.5], np.float32))
    assert env.action_space == spaces.Box(-1, 1, (1,)) and env.unwrapped.last_u == 1


def taking(space):
    return counter(action_space=space, step=lambda self, action: action)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 10, (1,), np.int64), [0, 4, 5, 10]),
        (spaces.Box(0, 200, (1,), np.uint8), [0, 80, 100, 200]),
        (spaces.Box(-100, 100, (1,), np.int8), [-100, -20, 0, 100]),
        (spaces.Box(3, 3, (1,)), [3, 3, 3, 3]),
        (spaces.Box(0.1, 0.7, (1,)), [0.1, 0.34, 0.4, 0.7]),
        (spaces.Box(-6e4, 6e4, (1,), np.float16), [-6e4, -12e3, 0, 6e4]),
    ],
)
def test_rescaled_actions_are_in_the_environments_space(space, expected):
    nested = spaces.Dict(kind=spaces.Discrete(2), amounts=spaces.Tuple([space]))
    env = EnvRecipe(f"{__name__}:taking", args={"space": nested}, rescale_actions=True)()
    taken = [env.step({"kind": 1, "amounts": (np.array([value], np.float32),)}) for value in (-1, -0.2, 0, 1)]
    assert all(action in nested and action["kind"] == 1 for action in taken)
    assert [action["amounts"][0].item() for action in taken] == pytest.approx(expected, rel=1e-3)
    unit = env.action_space["amounts"][0]
    assert (unit.low, unit.high, unit.dtype.kind) == (-1, 1, "f")


def test_a_box_of_three_whole_numbers_keeps_its_type():
    env = EnvRecipe(f"{__name__}:taking", args={"space": spaces.Box(0, 2, (3,), np.int64)}, rescale_actions=True)()
    assert env.action_space == spaces.Box(-1, 1, (3,), np.int64) and env.step([-1, 0, 1]).tolist() == [0, 1, 2]


def test_a_stack_of_an_array_that_the_environment_reuses():
    env = EnvRecipe("tests.toys:ReusingCounter", frame_stack=2)()
    env.reset()
    assert env.step(np.zeros(1))[0].tolist() == [[0], [1]]


class CostlyGoals(GoalCounter):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 5 * super().compute_reward(achieved_goal, desired_goal, info)


def test_goal_rewards_are_clipped_like_the_real_ones():
    recipe = EnvRecipe(f"{__name__}:CostlyGoals", clip_rewards=True)
    data = ReplayBufferDataManager(ReplayBuffer(9), recipe, zero_act_fn, "cpu", 9, seed=0, hindsight="future")
    data.step_until_update()
    assert set(data.sample(100)["reward"].tolist()) == {-1, 0}


def showing(space):
    space.seed(0)
    obs = space.sample()
    return counter(observation_space=space, observe=lambda self: obs)


def test_pictures_inside_an_observation_are_as_gymnasium_makes_them():
    picture, table = spaces.Box(0, 255, (20, 30, 3), np.uint8), spaces.Box(0, 255, (2, 3), np.uint8)
    space = spaces.Dict(last=picture, rest=spaces.Tuple([spaces.Box(0, 255, (3, 20, 30), np.uint8), table]))
    env = EnvRecipe(f"{__name__}:showing", args={"space": space}, resize=(8, 12), grayscale=True)()
    obs, raw = env.reset()[0], env.unwrapped.observe()
    theirs = gym.wrappers.GrayscaleObservation(resized := gym.wrappers.ResizeObservation(showing(picture), (8, 12)))
    for ours, given in (obs["last"], raw["last"]), (obs["rest"][0], raw["rest"][0].transpose(1, 2, 0)):
        assert np.array_equal(ours, theirs.observation(resized.observation(given)))
    assert obs in env.observation_space and obs["rest"][1] is raw["rest"][1]


def test_resizing_what_looks_like_codes_gets_a_warning():
    with pytest.warns(UserWarning, match="codes and not pixels"):
        Pictures(camera(), (8, 8), False).observation(np.full((20, 30, 3), 5, np.uint8))


def test_resize_sets_the_size_of_atari_frames():
    assert EnvRecipe("ALE/Pong-v5", resize=(42, 48))().reset()[0].shape == (4, 42, 48)


def test_clipped_rewards_are_learned_and_raw_ones_reported():
    recipe = EnvRecipe(id=COUNTER, args={"reward": 100}, clip_rewards=True)
    manager = RolloutDataManager(recipe, zero_act_fn, "cpu", rollout_length=5)
    manager.rollout()
    assert manager.storage.batch["reward"].tolist() == [1] * 5 and manager.episodes[0].reward == 300
    assert rl_evaluate(manager.env, zero_actor, 2)["episode_rewards"] == [300, 300]
    manager.rollout()
    assert [episode.reward for episode in manager.episodes] == [200, 300]


def test_atari_learns_from_lives_and_reports_whole_unclipped_games():
    def act(obs):
        return {"action": torch.ones(1, dtype=torch.int64), "value": torch.zeros(1)}

    manager = RolloutDataManager(EnvRecipe(id="ALE/SpaceInvaders-v5"), act, "cpu", seed=0)
    lives, steps, clipped = 0, 0, 0.0
    while not manager.episodes:
        steps += manager.rollout()
        batch = manager.storage.batch
        lives, clipped = lives + 1, clipped + batch["reward"].sum().item()
        assert batch["obs"].shape[1:] == (4, 84, 84) and batch["obs"].dtype == torch.uint8
        assert batch["terminated"][-1] and batch["reward"].max() <= 1
    (game,) = manager.episodes
    assert lives == 3 and game.length == steps + lives  # each life begins with a press of FIRE
    assert game.reward >= 5 * clipped > 0 and game.reward % 5 == 0
    assert manager.env.get_images()[0].shape == (210, 160, 3)


def test_a_factory_is_not_given_the_atari_recipe_twice():
    assert EnvRecipe(id=f"{__name__}:pong")().observation_space.shape == (4, 84, 84)


def test_an_id_whose_function_takes_any_keywords_is_asked_for_frames(monkeypatch):
    makers = {"Open-v0": lambda **given: Counter(**given), "Shut-v0": lambda **given: Counter(round(2.5, **given))}
    for name, make in makers.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, make))
    assert [EnvRecipe(name)().render_mode for name in ("Open-v0", "Shut-v0")] == ["rgb_array", None]


def test_a_package_that_is_missing_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(UsageError, match="pip install minigrid"):
        EnvRecipe("MiniGrid-Absent-v0")()


def test_names():
    assert EnvRecipe(id="CartPole")().spec.id == "CartPole-v1"
    assert EnvRecipe(id="gymnasium.envs:CartPole-v1")().render_mode == "rgb_array"
    assert EnvRecipe(id="CartPole-v1", args={"render_mode": None})().render_mode is None
    assert isinstance(EnvRecipe(id="tests.toys:OldCounter")(), gym.Env)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "CartPol-v1"}, "did you mean 'CartPole-v1'"),
        ({"id": "???"}, "use a Gymnasium id"),
        ({"id": "no_such_module:Env"}, "can't import 'no_such_module'"),
        ({"id": "tests.toys:missing"}, "unknown environment 'missing'"),
        ({"id": "tests.toys:SB3Style"}, "missing a required argument"),
        ({"id": COUNTER, "args": {"lenght": 2}}, "did you mean 'length'"),
        ({"id": COUNTER, "atari": True}, "not an ALE game"),
        ({"id": COUNTER, "rescale_actions": True}, "needs a bounded Box"),
        ({"id": COUNTER, "resize": (8, 8)}, "need single uint8 frames"),
        ({"id": COUNTER, "frame_stack": 0}, "frame_stack must be"),
        ({"id": CAMERA, "args": {"channels": 1}, "grayscale": True}, "grayscale needs RGB"),
    ],
)
def test_bad_recipes(settings, message):
    with pytest.raises(UsageError, match=message):
        EnvRecipe(**settings)()


def test_rescaling_keeps_the_order_of_a_dict():
    space = spaces.Dict(move=spaces.Discrete(2), force=spaces.Box(0, 5), aim=spaces.Discrete(3))
    env = EnvRecipe(f"{__name__}:taking", args={"space": space}, rescale_actions=True)()
    assert list(env.action_space) == ["move", "force", "aim"]


def test_a_policy_with_release_1s_rescaled_integers_is_evaluated():
    policy = PPO(counter(action_space=spaces.Box(-1, 1, (1,), np.int64)), seed=0).policy
    recipe = EnvRecipe(f"{__name__}:paying", args={"space": spaces.Box(0, 10, (1,), np.int64)}, rescale_actions=True)
    assert rl_evaluate(recipe, policy, 1)["mean_reward"] == 5


def paying(space):
    return counter(action_space=space, step=lambda self, action: (self.observe(), action.item(), True, False, {}))


def test_lunarlander_simulates_its_exhaust_only_once_it_is_watched():
    pytest.importorskip("Box2D")
    ours, plain = EnvRecipe("LunarLander-v3")(), gym.make("LunarLander-v3", render_mode="rgb_array")
    main_engine = 2
    ours.reset(seed=0), plain.reset(seed=0)
    for _ in range(20):
        assert np.array_equal(ours.step(main_engine)[0], plain.step(main_engine)[0])
    assert plain.unwrapped.particles
    assert not ours.unwrapped.particles

    ours.reset(seed=1), plain.reset(seed=1)
    for _ in range(5):
        assert np.array_equal(ours.render(), plain.render())
        ours.step(main_engine), plain.step(main_engine)
    assert ours.unwrapped.particles


class ShortCartPole(gym.Wrapper):
    def __init__(self, steps=3, render_mode=None):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=steps, render_mode=render_mode))


class PassingCartPole(ShortCartPole):
    def __init__(self, **arguments):
        super().__init__(**arguments)


def test_a_wrappers_class_is_an_environment():
    assert EnvRecipe(f"{__name__}:ShortCartPole")().render_mode == "rgb_array"
    assert EnvRecipe(f"{__name__}:PassingCartPole", args={"steps": 2})().spec.max_episode_steps == 2
