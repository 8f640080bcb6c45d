"""Going on from another run's policy."""

import copy

import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.errors import UsageError
from rl.nn import Networks
from rl.run import init_policy
from rl.run.init_policy import init_from
from tests.algos.test_contract import NESTED, VECTOR, env_for, observations, same_weights
from tests.algos.toys import learn, make_agent
from tests.demos.support import at_random, offline_agent

NETWORKS = {"hidden": (16,), "activation": "relu", "norm_obs": True}


def trained(algo, env, **changes):
    settings = NETWORKS | changes
    agent = (
        offline_agent(algo, env, at_random(env()), **settings)
        if algo == "bc"
        else make_agent(algo, env, seed=5, lr=0.03, **settings)
    )
    learn(agent, 32)
    return agent


def actions(agent):
    return agent.policy(observations(agent.policy.observation_space, 20)).action.detach()


@pytest.mark.parametrize(
    ("source", "target"), [("bc", "ppo"), ("ppo", "bc"), ("sac", "td3"), ("td3", "sac"), ("ppo", "a2c")]
)
def test_the_actions_are_the_sources_exactly(source, target):
    env = env_for("sac", NESTED)
    rl.save(teacher := trained(source, env, image_features=4), "teacher")
    settings = NETWORKS | {"image_features": 4, "share_encoder": target != "a2c"}
    pupil = (
        offline_agent("bc", env, at_random(env(), 1), **settings)
        if target == "bc"
        else make_agent(target, env, **settings)
    )
    assert not torch.allclose(actions(pupil), actions(teacher), atol=0.01)
    assert init_from(pupil, "teacher").startswith(f"took the actor, encoder and normaliser of teacher ({source})")
    torch.testing.assert_close(actions(pupil), actions(teacher))


@pytest.mark.parametrize(("source", "target"), [("ppo", "sac"), ("td3", "ppo")])
def test_a_head_is_refitted_where_only_one_ends_in_tanh(source, target, monkeypatch):
    env = env_for("sac")
    teacher, errors = trained(source, env), []
    monkeypatch.setattr(init_policy, "REFIT_OBSERVATIONS", 200)
    for steps in 0, 300:
        monkeypatch.setattr(init_policy, "REFIT_STEPS", steps)
        pupil = make_agent(target, env, **NETWORKS)
        assert "refitted" in init_from(pupil, teacher.policy)
        errors.append((actions(pupil) - actions(teacher)).abs().mean().item())
    assert errors[1] < 0.7 * errors[0] and pupil.steps == 0, errors


@pytest.mark.parametrize("algo", ["ppo", "discrete-sac"])
def test_only_the_critic_learns_at_first_and_a_resume_keeps_to_the_schedule(algo):
    env = env_for("dqn", NESTED)
    agent = make_agent(algo, env, image_features=4, **NETWORKS)
    init_from(agent, trained("bc", env, image_features=4).policy, critic_warm_up=32)
    critic = agent.policy.critic if algo == "ppo" else agent.critics.branches
    parts = agent.policy.actor, agent.policy.encoder, critic

    def have_moved(before):
        return [
            not all(map(torch.equal, old.parameters(), new.parameters()))
            for old, new in zip(before, parts, strict=True)
        ]

    before = copy.deepcopy(parts)
    for steps, moved in (16, [False, False, True]), (32, [False, False, True]), (48, [True] * 3):
        learn(agent, steps)
        assert have_moved(before) == moved
        rl.save(agent, str(steps))
    learn(agent, 96)
    for steps in 16, 48:
        learn(loaded := rl.load(str(steps), env), 96)
        assert same_weights(loaded, agent)


def test_the_actors_first_update_is_a_quarter_of_a_full_one():
    source, moves = trained("bc", env := env_for("ppo")).policy, []
    for is_eased_in in True, False:
        init_from(agent := make_agent("ppo", env, **NETWORKS), source, critic_warm_up=32)
        learn(agent, 32)
        if not is_eased_in:
            agent._warm_start_state = None
        learn(agent, 48)
        moves.append(agent.policy.actor.head[0].weight - source.actor.head[0].weight)
    torch.testing.assert_close(moves[0], moves[1] / 4)
    assert moves[1].abs().max() > 1e-4


def test_a_replay_algorithms_actor_is_held_near_the_first_policy_and_then_let_go():
    source = trained("td3", env := env_for("td3")).policy
    agent = make_agent("ddpg", env, lr=3e-4, gradient_steps=4, **NETWORKS)
    init_from(agent, source, critic_warm_up=20)
    agent.actor_optimizer.param_groups[0]["lr"], distances = 0.03, []
    learn(agent, 32)
    obs, first = agent._warm_start_state["probe"]
    for steps in 40, 70:
        learn(agent, steps)
        distances.append((agent.policy.actions.from_env(agent.policy(obs).action) - first).square().mean().sqrt())
    assert 0.01 < distances[0] < 0.1 and distances[1] > 0.2, distances


def test_a_target_network_starts_as_a_copy_of_what_was_taken():
    env = env_for("dqn")
    teacher = trained("dqn", env)
    init_from(agent := make_agent("dqn", env, **NETWORKS), teacher.policy)
    assert all(map(torch.allclose, agent.target.network.parameters(), teacher.policy.parameters()))


@pytest.mark.parametrize(
    ("algo", "changes", "space", "cause"),
    [
        ("ppo", {"hidden": (8, 8)}, VECTOR, r"the same hidden=\(16,\)"),
        ("ppo", {"activation": "tanh"}, VECTOR, "the same activation='relu'"),
        ("ppo", {"norm_obs": False}, VECTOR, "the same norm_obs=True"),
        ("ppo", {"memory": "gru", "memory_size": 3, "sequence_length": 2}, VECTOR, "memory"),
        ("ppo", {}, spaces.Box(-1, 1, (4,)), "spaces"),
        ("dqn", {"dueling": False}, VECTOR, "Q-values"),
    ],
)
def test_networks_that_do_not_fit_are_refused(algo, changes, space, cause):
    source = offline_agent("bc", env := env_for("dqn"), at_random(env()), **NETWORKS).policy
    with pytest.raises(UsageError, match=cause):
        init_from(make_agent(algo, env_for("dqn", space), **NETWORKS | changes), source)


def test_logits_of_combinations_are_not_taken_for_those_of_parts():
    env = env_for("dqn", VECTOR, spaces.Tuple([spaces.Discrete(2)] * 2))  # four outputs either way
    with pytest.raises(UsageError, match="don't fit"):
        init_from(make_agent("ppo", env, **NETWORKS), make_agent("discrete-sac", env, **NETWORKS).policy)


@pytest.mark.parametrize("algo", ["crossq", "flashsac", "td3", "ppo"])
def test_no_statistic_moves_the_actions_during_the_warm_up(algo):
    own = (
        None if algo in ("crossq", "flashsac") else Networks(encoder=nn.Sequential(nn.LazyLinear(5), nn.BatchNorm1d(5)))
    )
    source = make_agent(algo, env := env_for(algo), networks=own, **NETWORKS)
    learn(source, 32)
    init_from(agent := make_agent(algo, env, networks=own, seed=1, **NETWORKS), source.policy, critic_warm_up=32)
    first = copy.deepcopy(agent.policy).requires_grad_(False)
    learn(agent, 16)
    rl.save(agent, "saved")
    learn(agent, 32)
    assert torch.equal(actions(agent), actions(source))
    learn(agent, 96)
    moved = {name for name, buffer in first.named_buffers() if not buffer.equal(agent.policy.get_buffer(name))}
    assert "normalizer.parts.0.mean" in moved and any(name.endswith("running_mean") for name in moved)
    learn(loaded := rl.load("saved", env, networks=own), 96)
    assert torch.equal(actions(loaded), actions(agent))


def test_an_input_that_the_source_never_saw_vary_is_not_scaled():
    source = make_agent("ppo", env := env_for("ppo"), **NETWORKS).policy
    source.normalizer.update(torch.zeros(5, *VECTOR.shape))
    init_from(agent := make_agent("ppo", env, **NETWORKS), source)
    nudged = torch.full((1, *VECTOR.shape), 0.001)
    torch.testing.assert_close(agent.policy.normalizer(nudged), nudged)
    assert (source.normalizer(nudged) > 9).all()


def test_a_default_lr_is_lowered_and_the_users_own_is_kept():
    source = make_agent("td3", env := env_for("td3")).policy
    for options, lr in ({}, 3e-4), ({"keep_lr": True}, 1e-3):
        init_from(agent := make_agent("td3", env), source, **options)
        assert learn(agent, 12)["lr"] == lr
    with pytest.warns(UserWarning, match="your lr of 0.01"):
        init_from(agent := make_agent("td3", env, lr=0.01), source)
    assert learn(agent, 12)["lr"] == 0.01
