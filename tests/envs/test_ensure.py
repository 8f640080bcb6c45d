"""Every kind of environment that `ensure_vec_env` takes must give the same transitions."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from rl.data import BatchedReplayBuffer, ReplayBuffer, ReplayBufferDataManager, RolloutDataManager
from rl.envs import ensure_vec_env
from rl.errors import EnvError, UsageError
from rl.eval import rl_evaluate
from tests.toys import Counter, MaskedCounter, NestedCounter, OldCounter, SB3Style, counter, zero_act_fn, zero_actor


def wrapped(factories, **options):
    return VectorWrapper(SyncVectorEnv(factories, **options))


def listed_infos(factories):
    return gym.wrappers.vector.DictInfoToList(SyncVectorEnv(factories))


GYMNASIUM_KINDS = {
    f"{kind.__name__}-{mode.value}": partial(kind, autoreset_mode=mode)
    for kind in (SyncVectorEnv, AsyncVectorEnv, wrapped)
    for mode in AutoresetMode
}
KINDS = {
    "factories": list,
    "objects": lambda factories: [factory() for factory in factories],
    "workers": partial(ensure_vec_env, workers=2),
    "statistics": lambda factories: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(factories)),
    "listed-infos": listed_infos,
    "sb3": SB3Style,
    "old": lambda factories: [OldCounter(*factory.args, **factory.keywords) for factory in factories],
    **GYMNASIUM_KINDS,
}


@pytest.fixture
def make():
    made = []

    def make(kind, *factories):
        made.append(KINDS[kind](factories))
        return ensure_vec_env(made[-1])

    yield make
    for env in made:
        getattr(env, "close", lambda: None)()


@pytest.mark.parametrize("kind", KINDS)
def test_only_real_transitions_are_stored(make, kind):
    env = make(kind, partial(Counter, 2, ending="terminated"), partial(Counter, 5))
    buffer = BatchedReplayBuffer(ReplayBuffer(100), ReplayBuffer(100))
    manager = ReplayBufferDataManager(buffer, env, zero_act_fn, "cpu", learning_starts=30, seed=0)
    assert manager.step_until_update() == len(buffer)
    for lane, length in enumerate([2, 5]):
        batch = buffer.buffers[lane].sample(200, rng=np.random.default_rng(0))
        assert set(batch["obs"].ravel()) == set(range(length))
        assert (batch["next_obs"] == batch["obs"] + 1).all() and (batch["reward"] == 1).all()
        assert (batch["terminated"] == ((batch["next_obs"][:, 0] == 2) & (lane == 0))).all()
    assert {(episode.lane, episode.reward, episode.length) for episode in manager.episodes} == {(0, 2, 2), (1, 5, 5)}


@pytest.mark.parametrize("kind", KINDS)
def test_rollouts_and_evaluations_agree_across_kinds(make, kind):
    env = make(kind, partial(Counter, 2), partial(Counter, 5))

    def act(obs):
        return {"action": zero_actor(obs), "value": obs[:, 0]}

    for length, first, second in (6, [0, 1] * 3, [0, 1, 2, 3, 4, 0]), (None, [0, 1], [0, 1, 2, 3, 4]):
        manager = RolloutDataManager(env, act, "cpu", rollout_length=length, gamma=0.5, lambda_=0)
        for _ in range(1 if length else 2):
            assert manager.rollout() == len(first + second)
            batch = manager.storage.batch
            assert batch["obs"][:, 0].tolist() == first + second
            assert batch["value_target"].tolist() == [1 + 0.5 * (obs + 1) for obs in first + second]
    for count in 1, 5:
        result = rl_evaluate(env, zero_actor, count, seed=3)
        assert result["episode_lengths"] == result["episode_rewards"] == [2, 5, 2, 5, 2][:count]


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_keeps_gymnasiums_contract(make, kind):
    env = make(kind, partial(Counter, 2), partial(Counter, 3))
    assert isinstance(env, VectorEnv) and ensure_vec_env(env) is env
    obs, _ = env.reset(seed=0)
    seen = [obs[:, 0].tolist()]
    for _ in range(5):
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        assert obs in env.observation_space and not terminated.any()
        seen.append(obs[:, 0].tolist())
        if env.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            assert reward.tolist() == [1, 1]
            assert all(info["final_obs"][lane] == [2 + lane] for lane in np.flatnonzero(truncated))
        else:
            assert (reward == (obs[:, 0] > 0)).all() and (truncated == (obs[:, 0] == [2, 3])).all()
    extra = env.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    assert seen == [[step % (2 + extra), step % (3 + extra)] for step in range(6)]


@pytest.mark.parametrize("kind", ["factories", "workers", *GYMNASIUM_KINDS])
def test_nested_observations_and_mask_methods(make, kind):
    class Board(NestedCounter):
        action_space = spaces.Discrete(3)

        def action_masks(self):
            return MaskedCounter.legal(self)

    def act(obs, action_mask):
        return {"action": action_mask.int().argmax(1), "value": obs["parts"][0].float()}

    manager = RolloutDataManager(make(kind, partial(Board, 2), partial(Board, 4)), act, "cpu", 8, 5, 1.0, 0.0)
    manager.rollout()
    batch, counts = manager.storage.batch, torch.tensor([0, 1, 0, 1, 0, 0, 1, 2, 3, 0])
    assert batch["obs"]["parts"][0].equal(counts) and batch["action"].equal(counts % 3)
    assert batch["value_target"].equal(counts + 2.0)


@pytest.mark.parametrize("kind", ["factories", "workers", "sb3", "old", "wrapped-NextStep"])
def test_get_images(make, kind):
    env = make(kind, *[partial(Counter, render_mode="rgb_array")] * 2)
    env.reset()
    env.step(np.zeros(2, int))
    assert [(image.shape, image.max()) for image in env.get_images()] == [((16, 16, 3), 40)] * 2


def test_a_vector_wrapper_is_not_bypassed():
    env = gym.wrappers.vector.TransformReward(SyncVectorEnv([Counter] * 2), lambda reward: reward * 2)
    assert rl_evaluate(env, zero_actor, 3)["episode_rewards"] == [6, 6, 6]


def test_returns_are_raw_under_an_sb3_style_normaliser():
    class Normalised(SB3Style):
        def step(self, actions):
            obs, self.raw, ended, infos = super().step(actions)
            return obs, self.raw / 50, ended, infos

        def get_original_reward(self):
            return self.raw

    env = ensure_vec_env(Normalised([partial(Counter, 3, 100), partial(Counter, 2, 100)]))
    for _ in range(2):
        assert rl_evaluate(env, zero_actor, 3)["episode_rewards"] == [300, 200, 300]
        RolloutDataManager(env, zero_act_fn, "cpu", rollout_length=1).rollout()


def test_native_cartpole():
    buffer = BatchedReplayBuffer(*[ReplayBuffer(100) for _ in range(3)])
    env = gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    manager = ReplayBufferDataManager(buffer, env, zero_act_fn, "cpu", learning_starts=120, seed=0)
    manager.step_until_update()
    batch = manager.sample(500)
    assert (batch["reward"] == 1).all() and batch["terminated"].any()
    assert torch.allclose(batch["next_obs"][:, 0], batch["obs"][:, 0] + 0.02 * batch["obs"][:, 1], atol=1e-6)
    result = rl_evaluate(env, zero_actor, 7, seed=1)
    assert result["episode_rewards"] == result["episode_lengths"] and 7 < result["mean_length"] < 12
    assert result == rl_evaluate(env, zero_actor, 7, seed=1)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_native_atari(mode):
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv("breakout", 2, max_num_frames_per_episode=40, noop_max=0, autoreset_mode=mode, num_threads=1)
    buffer = BatchedReplayBuffer(ReplayBuffer(30, 4), ReplayBuffer(30, 4))
    manager = ReplayBufferDataManager(buffer, env, zero_act_fn, "cpu", learning_starts=60, seed=2**32 - 1)
    manager.step_until_update()
    batch = manager.sample(50)
    assert batch["obs"].dtype == torch.uint8 and batch["obs"][:, 1:].equal(batch["next_obs"][:, :-1])
    assert len(manager.episodes) >= 4 and len({episode.length for episode in manager.episodes}) == 1
    assert manager.env.get_images() == [None, None]
    env.close()


def test_ids_and_factories_are_made_as_often_as_asked():
    for source in "CartPole-v1", "tests.toys:Counter", Counter, lambda: OldCounter():
        assert ensure_vec_env(source).num_envs == 1 and ensure_vec_env(source, num_envs=3).num_envs == 3
    obs, _ = ensure_vec_env("CartPole-v1", num_envs=2).reset(seed=np.int64(4))
    assert (obs == [gym.make("CartPole-v1").reset(seed=seed)[0] for seed in (4, 5)]).all()


def test_an_old_environment_is_seeded_its_own_way():
    old = OldCounter()
    ensure_vec_env(old).reset(seed=7)
    assert old.seeds == [7]


def test_only_environments_that_were_made_are_closed():
    given, made = Counter(), Counter()
    ensure_vec_env([given, lambda: made]).close()
    ensure_vec_env(lambda: given).close()
    assert (given.closes, made.closes) == (0, 1)


@pytest.mark.parametrize(("other", "num_envs"), [(NestedCounter, None), (Counter, 3), (lambda: 5, None)])
def test_a_refusal_closes_what_was_made(other, num_envs):
    made = Counter()
    with pytest.raises(UsageError):
        ensure_vec_env([lambda: made, other], num_envs=num_envs)
    assert made.closes == 1


def test_closing_does_not_wait_for_a_dead_async_worker():
    env = ensure_vec_env(lambda: AsyncVectorEnv([Counter] * 2))
    env.reset()
    dead, other = env.env.processes
    dead.kill()
    dead.join()
    with pytest.raises((EOFError, OSError)):
        env.step(np.zeros(2, int))
    env.close()
    assert not other.is_alive()


def test_a_factory_that_hands_out_a_closed_async_environment_is_told_so():
    only = AsyncVectorEnv([Counter])
    ensure_vec_env(lambda: only).close()
    with pytest.raises(UsageError, match="make a new one each time"):
        ensure_vec_env(lambda: only)


def test_async_without_shared_memory_is_refused_where_it_would_fake_a_step():
    env = AsyncVectorEnv([Counter], shared_memory=False)
    with pytest.raises(UsageError, match="shared_memory=True"):
        ensure_vec_env(env)
    env.close()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (5, {}, "is not an environment"),
        ([], {}, "empty"),
        ([Counter()] * 2, {}, "given twice"),
        ([OldCounter()] * 2, {}, "given twice"),
        ([Counter, NestedCounter], {}, "the same spaces"),
        (counter(action_space=None), {}, "has no action_space"),
        (Counter(), {"num_envs": 2}, "pass an id or a factory"),
        (Counter(), {"workers": 1}, "pass an id or factories"),
        (Counter, {"num_envs": 0}, "num_envs must be"),
        (Counter, {"workers": 2}, "can't be more than num_envs"),
        (Counter, {"workers": 1, "start_method": "thread"}, "start_method must be"),
        (lambda: SyncVectorEnv([Counter]), {"num_envs": 2}, "can't be combined"),
    ],
)
def test_bad_input(env, options, message):
    with pytest.raises(UsageError, match=message):
        ensure_vec_env(env, **options)


def test_a_reset_with_no_info_is_named():
    with pytest.raises(EnvError, match=r"return \(obs, info\)"):
        ensure_vec_env(counter(reset=lambda self, seed=None: np.zeros(2))).reset()
