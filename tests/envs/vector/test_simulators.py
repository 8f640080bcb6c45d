"""Exact answers on the stand-ins. `make third-party-check` runs the simulators themselves."""

import csv
import warnings
from types import SimpleNamespace

import imageio.v3 as iio
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.algos.sac import SAC, SACConfig
from rl.common.tree import leaves
from rl.data import RolloutDataManager
from rl.envs import ensure_vec_env
from rl.errors import UsageError
from rl.eval import export_policy
from rl.nn.encoders import ImageEncoder
from tests.envs.vector import stand_ins
from tests.envs.vector.stand_ins import (
    LENGTHS,
    Brax,
    IsaacLab2,
    IsaacLab3,
    ManiSkill,
    ManiSkillVectorEnv,
    Mjlab,
    Playground,
    PufferLib,
    RslRlWrapper,
    WrappedPufferLib,
)

pytestmark = pytest.mark.filterwarnings("ignore:this simulator doesn't give")
SMALL_PPO = PPOConfig(hidden=(4,), rollout_length=30, batch_size=90, epochs=1)
SMALL_SAC = {"hidden": (4,), "learning_starts": 60, "batch_size": 4, "buffer_size": 300}


def mjlab_for_rsl_rl():
    return RslRlWrapper(Mjlab())


def pufferlib_with_no_flag():
    return PufferLib(flags_time_outs=False)


WITH_FINAL_OBS = [IsaacLab3, Mjlab, mjlab_for_rsl_rl, ManiSkill, ManiSkillVectorEnv, WrappedPufferLib]
ALL = [*WITH_FINAL_OBS, IsaacLab2, Brax, Playground, PufferLib, pufferlib_with_no_flag]


def counts(obs):
    return leaves(obs)[0][:, 0] % 100


def valued_by_count(obs):
    return {"action": torch.zeros(len(counts(obs)), 1), "value": counts(obs)}


def standing_still(obs):
    return valued_by_count(obs)["action"]


@pytest.mark.parametrize("make", ALL)
def test_a_time_out_bootstraps_from_the_final_observation_wherever_there_is_one(make):
    manager = RolloutDataManager(make(), valued_by_count, "cpu", rollout_length=12, gamma=0.5, lambda_=0)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        manager.rollout()
    batch, has_final_obs = manager.storage.batch, make in WITH_FINAL_OBS
    targets, goes_on = batch["value_target"], ~(batch["terminated"] | batch["truncated"])
    assert targets[batch["truncated"]].tolist() == [1 + 0.5 * (5 if has_final_obs else 4)] * 2
    assert set(targets[batch["terminated"]].tolist()) == {1}
    assert torch.equal(targets[goes_on], 1 + 0.5 * (batch["value"][goes_on] + 1))
    assert {(each.lane, each.reward, each.length) for each in manager.episodes} == {(0, 5, 5), (1, 3, 3), (2, 2, 2)}
    assert len(said) == (not has_final_obs)


@pytest.mark.parametrize("make", ALL)
def test_replay_learns_from_no_reset(make):
    agent = SAC(make(), SACConfig(**SMALL_SAC), seed=0)
    while agent.steps <= 60:
        agent.collect()
        agent.update()
    batch = agent.data.sample(500)
    before, after, goes_on = counts(batch["obs"]), counts(batch["next_obs"]), batch["terminated"] == 0
    assert torch.equal(after[goes_on], before[goes_on] + 1) and (batch["reward"] == 1).all()
    assert after.max() == (5 if make in WITH_FINAL_OBS else 4) and set(before[~goes_on].tolist()) == {1, 2}


@pytest.mark.parametrize("make", ALL)
def test_evaluation_takes_each_lanes_episodes_in_turn(make):
    result = rl.rl_evaluate(make(), standing_still, 5)
    assert result["episode_lengths"] == result["episode_rewards"] == [*LENGTHS, 5, 3]
    assert result.get("success_rate") == (3 / 5 if make in (ManiSkill, ManiSkillVectorEnv) else None)


def test_the_simulator_is_left_set_up_as_it_was():
    for env in (isaac := IsaacLab3()), (mjlab := Mjlab()), (native := PufferLib()):
        PPO(env, SMALL_PPO).collect()
    assert not isaac.cfg.compute_final_obs and "final_obs" not in isaac.extras and mjlab.cfg.auto_reset
    assert native.log_interval == 4


def term(**changes):
    return SimpleNamespace(**{"history_length": 0, "delay_max_lag": 0, "modifiers": None, "params": {}} | changes)


@pytest.mark.parametrize(
    ("cfg", "observed", "is_asked"),
    [
        ({"frame_stack": 2}, term(), False),
        ({}, term(params={"frame_stack": 2}), False),
        ({}, term(history_length=1), False),
        ({}, term(delay_max_lag=2), False),
        ({}, term(modifiers=[SimpleNamespace(func=SimpleNamespace(reset=print))]), False),
        ({"frame_stack": 1}, term(params={"frame_stack": 1}, modifiers=[SimpleNamespace(func=abs)]), True),
    ],
)
def test_isaac_lab_does_not_observe_twice_where_that_would_change_a_stack_or_a_filter(cfg, observed, is_asked):
    class Counted(IsaacLab3):
        observation_manager, calls = SimpleNamespace(_group_obs_term_cfgs={"policy": [observed]}), 0

        def observe(self):
            self.calls += 1
            return super().observe()

    vars((env := Counted()).cfg).update(cfg)
    lanes = ensure_vec_env(env)
    lanes.step_all(torch.zeros(3, 1))
    env.calls = 0
    assert (lanes.step_all(torch.zeros(3, 1)).final_obs is not None) == is_asked and env.calls == 1 + is_asked


def test_the_time_limit_of_a_finite_horizon_is_a_termination():
    (env := IsaacLab3()).cfg.is_finite_horizon = True
    manager = RolloutDataManager(env, valued_by_count, "cpu", rollout_length=5, gamma=0.5, lambda_=0)
    manager.rollout()
    batch = manager.storage.batch
    assert batch["value_target"][batch["value"] == 4].tolist() == [1] and not batch["truncated"].any()


def test_a_final_observation_that_the_reset_wrote_over_is_not_used():
    class OneBuffer(IsaacLab3):
        buffer = torch.zeros(3, 1)

        def observe(self):
            return {"policy": self.buffer.copy_(self.lanes.count)}

    manager = RolloutDataManager(OneBuffer(), valued_by_count, "cpu", rollout_length=5, gamma=0.5, lambda_=0)
    manager.rollout()
    assert manager.storage.batch["value_target"][manager.storage.batch["truncated"]].tolist() == [1 + 0.5 * 4]


@pytest.mark.parametrize(
    ("make", "seen", "hidden"), [(IsaacLab2, "policy", "critic"), (Playground, "state", "privileged_state")]
)
@pytest.mark.parametrize("algo", [PPO, SAC])
def test_a_privileged_group_reaches_only_the_critic(make, seen, hidden, algo):
    agent = algo(make(), seed=0, config=SMALL_PPO if algo is PPO else SACConfig(**SMALL_SAC))
    obs = {seen: torch.ones(3, 1, requires_grad=True), hidden: torch.ones(3, 1, requires_grad=True)}
    policy, inputs = agent.policy, list(obs.values())
    action = policy(obs, deterministic=True).action
    assert np.allclose(policy.predict({seen: np.ones(1, np.float32)})[0], action[0].detach())
    value = policy.value(obs) if algo is PPO else agent.critics(obs, action.detach())
    assert all(gradient.any() for gradient in torch.autograd.grad(value.sum(), inputs))


def test_an_export_has_no_input_for_it_unless_the_user_shows_it_to_the_actor(tmp_path):
    described = export_policy(PPO(Mjlab(), SMALL_PPO).policy, tmp_path / "policy.pt2")
    assert "actor" in str(described["inputs"]) and "critic" not in str(described["inputs"])
    assert set(PPO(Mjlab(), PPOConfig(critic_only=())).policy.actor_space) == {"actor", "critic"}


@pytest.mark.parametrize(("given", "reach"), [({}, 1), ({"action_range": 4.0}, 4)])
@pytest.mark.filterwarnings("ignore:.*the resume is not exact")
def test_unbounded_actions_get_a_range_that_is_stated_and_stored(given, reach, tmp_path, capsys):
    agent = SAC(env := Mjlab(), SACConfig(**SMALL_SAC, **given), seed=0)
    rl.train(agent, 63, tmp_path / "run", eval_period=None)
    assert f"takes them from -{reach} to {reach}" in capsys.readouterr().err
    assert 0.8 * reach < torch.cat(env.lanes.actions).abs().max() <= reach
    policy = rl.load_policy(tmp_path / "run")
    assert policy.action_space == spaces.Box(-reach, reach, (1,))
    assert rl.load(tmp_path / "run", Mjlab()).config.action_range == reach
    assert rl.rl_evaluate(Mjlab(), policy, 3)["episode_lengths"] == LENGTHS


def test_a_range_for_actions_that_have_bounds_is_refused():
    with pytest.raises(UsageError, match="action_range"):
        SAC(Brax(), SACConfig(**SMALL_SAC, action_range=2.0))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_camera_that_is_declared_as_unbounded_floats_gets_convolutions(dtype):
    class WithCamera(IsaacLab3):
        def observe(self):
            return {"policy": self.lanes.count[:, None, None].expand(-1, 12, 12, 3).to(dtype)}

    (env := WithCamera()).single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (12, 12, 3)))
    agent = PPO(env, SMALL_PPO, seed=0)
    agent.collect()
    assert np.isfinite(list(agent.update().values())).all()
    assert any(isinstance(module, ImageEncoder) for module in agent.policy.modules())


# In 30 steps, 6 episodes last 5 steps, 10 last 3, and 15 last 2. A log has the mean of those that end in its step.
BY_EPISODE = 90 / 31
BY_LOG = np.mean([np.mean(ends) for step in range(1, 31) if (ends := [each for each in LENGTHS if step % each == 0])])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (IsaacLab2, {"env/Episode_Reward/alive": BY_LOG}),
        (Mjlab, {"env/Episode_Reward/alive": BY_LOG}),
        (ManiSkillVectorEnv, {"env/success_once": 25 / 31, "env/episode_len": BY_EPISODE, "success_rate": 16 / 20}),
        (ManiSkill, {"success_rate": 16 / 20, "eval_success_rate": 3 / 5}),
        (Brax, {"env/length": BY_EPISODE}),
        (Playground, {"env/reward/upright": 0.25}),
        (PufferLib, {"env/episode_length": BY_LOG}),
    ],
)
def test_the_simulators_own_metrics_reach_the_logs(make, expected, tmp_path):
    rl.train(PPO(make(), SMALL_PPO, seed=0), 90, tmp_path / "run", progress=False)
    with open(tmp_path / "run/metrics.csv") as file:
        *_, row = csv.DictReader(file)
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("make", [IsaacLab2, Mjlab, ManiSkill, ManiSkillVectorEnv, Brax, Playground])
def test_many_lanes_stagger_their_first_episodes_and_an_evaluation_does_not(make):
    agent = PPO(env := make(99), PPOConfig(hidden=(4,), rollout_length=10), seed=0)
    agent.collect()
    lengths = [[each.length for each in agent.data.episodes if each.lane == lane] for lane in range(0, 99, 3)]
    assert {own[0] for own in lengths} == {1, 2, 3, 4, 5} and {own[1] for own in lengths} == {5}
    assert rl.rl_evaluate(env, agent.policy, 99)["episode_lengths"] == LENGTHS * 33


def test_a_maniskill_that_can_only_reset_all_lanes_together_is_not_staggered():
    (env := ManiSkillVectorEnv(99)).base_env.reconfiguration_freq = 1
    assert not PPO(env).config.stagger_episodes


def test_one_with_no_clock_to_set_is_not_staggered():
    assert not PPO(PufferLib(99)).config.stagger_episodes
    with pytest.raises(UsageError, match="stagger_episodes"):
        PPO(PufferLib(99), PPOConfig(stagger_episodes=True))


@pytest.mark.parametrize("make", [IsaacLab2, Mjlab, ManiSkill, ManiSkillVectorEnv, Brax, stand_ins.envpool])
def test_a_video_shows_the_first_lane(make, tmp_path):
    rl.rl_record(make(), standing_still, 1, tmp_path / "video.gif")
    assert iio.imread(tmp_path / "video.gif")[:5, 0, 0, 0].tolist() == pytest.approx([0, 40, 80, 120, 160], abs=4)


def test_an_unknown_object_is_told_what_we_looked_for():
    class Mystery:
        num_envs = 4

    with pytest.raises(UsageError, match=r"Mystery has num_envs, but .* VMAS \(n_agents, scenario, reset_at\);") as e:
        ensure_vec_env(Mystery())
    assert all(name in str(e.value) for name in ("Isaac Lab", "mjlab", "ManiSkill", "Brax", "Playground", "PufferLib"))
    with pytest.raises(UsageError, match="reset.*step.*num_envs"):
        ensure_vec_env(object())
    with pytest.raises(UsageError, match="VectorGymWrapper"):
        ensure_vec_env(SimpleNamespace(reset=print, step=print, observation_size=4))


def test_a_resume_after_the_last_evaluation_says_that_it_is_not_exact(tmp_path):
    rl.train(PPO(Mjlab(), SMALL_PPO, seed=0), 90, tmp_path / "run", progress=False)
    with pytest.warns(UserWarning, match="the resume is not exact"):
        rl.load(tmp_path / "run", Mjlab())


def test_a_row_has_the_mean_of_more_episodes_with_more_lanes():
    agent, rows = PPO(Mjlab(96), PPOConfig(hidden=(4,), rollout_length=3, stagger_episodes=False)), []
    rl.train(agent, 288, progress=False, eval_period=None, on_metrics=rows.append)
    assert rows[0]["episode_length"] == pytest.approx((28 * 2 + 32 * 3) / 60)
