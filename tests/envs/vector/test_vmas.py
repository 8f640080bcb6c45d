"""The real VMAS."""

import pytest
import torch
import vmas

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.algos.sac import SAC, SACConfig
from rl.envs import ensure_vec_env

PPO_CONFIG = PPOConfig(hidden=(8,), rollout_length=4, batch_size=8, epochs=1, stagger_episodes=True)
SAC_CONFIG = SACConfig(hidden=(8,), learning_starts=12, batch_size=4, buffer_size=600, update_period=4)


def navigation(worlds=3, **options):
    return vmas.make_env("navigation", worlds, **{"max_steps": 5, "n_agents": 2, "collisions": False} | options)


def train(agent, turns):
    for _ in range(turns):
        agent.collect()
        agent.update()
    return agent.policy.state_dict()


@pytest.mark.parametrize("options", [{}, {"dict_spaces": True}, {"terminated_truncated": True, "clamp_actions": True}])
def test_each_agent_has_a_lane_that_gives_what_vmas_itself_gives(options):
    lanes, plain = ensure_vec_env(navigation(**options)), navigation()
    assert torch.equal(lanes.reset_all(7).obs, torch.stack(plain.reset(seed=7), 1).flatten(0, 1))
    for step, actions in enumerate(torch.rand(5, 3, 2, 2, generator=torch.Generator().manual_seed(0)), 1):
        outcome, (obs, reward, *_) = lanes.step_all(actions.flatten(0, 1)), plain.step(list(actions.unbind(1)))
        assert torch.equal(outcome.final_obs, torch.stack(obs, 1).flatten(0, 1))
        assert torch.equal(outcome.reward, torch.stack(reward, 1).flatten())
        assert outcome.truncated.tolist() == [step == 5] * 6 and not outcome.terminated.any()
    assert not outcome.obs[:, 2:4].any() and outcome.final_obs[:, 2:4].all()  # an episode starts at rest


def test_a_world_is_reset_alone():
    lanes = ensure_vec_env(navigation())
    lanes.reset_all(0)
    lanes.stagger(torch.tensor([0, 0, 0.9, 0.9, 0, 0]))
    outcome = lanes.step_all(torch.ones(6, 2))
    is_new = (outcome.obs != outcome.final_obs).any(1)
    assert is_new.tolist() == outcome.truncated.tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize(("algo", "config"), [(PPO, PPO_CONFIG), (SAC, SAC_CONFIG)])
def test_a_resume_is_exact(algo, config, tmp_path):
    train(agent := algo(navigation(), config, seed=0), 2)
    rl.save(agent, tmp_path)
    torch.testing.assert_close(train(rl.load(tmp_path, navigation()), 3), train(agent, 3), rtol=0, atol=0)


def test_evaluating_on_it_changes_nothing_of_the_training(tmp_path):
    agents = [PPO(navigation(), PPO_CONFIG, seed=0) for _ in range(2)]
    rows = []
    rl.train(agents[0], 72, eval_period=24, eval_episodes=3, progress=False, on_metrics=rows.append)
    torch.testing.assert_close(agents[0].policy.state_dict(), train(agents[1], 3), rtol=0, atol=0)
    assert [row["eval_length"] for row in rows] == [5] * 3 and all("env/pos_rew" in row for row in rows)


def test_discrete_actions_and_no_time_limit():
    with pytest.warns(UserWarning, match="no max_steps"):
        agent = PPO(navigation(continuous_actions=False, max_steps=None), PPO_CONFIG, seed=0)
    assert agent.collect() == 24 and agent.policy.action_space.n == 9 and agent.env.time_limit == 200


def test_agents_that_differ_get_a_policy_for_each_group():
    agent = PPO(vmas.make_env("simple_tag", 2, max_steps=5), PPO_CONFIG, seed=0)
    agent.collect()
    shapes = {name: own.data.storage.batch["obs"].shape[1] for name, own in agent.groups.items()}
    assert shapes == {"adversary": 16, "agent": 14}
