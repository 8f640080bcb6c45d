"""What each method protects, and what happens at a change of task."""

import copy
import warnings

import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.algos.ppo import PPO, PPOConfig
from rl.continual import EWC, ClonEx, Finetune, Method, PackNet
from rl.errors import UsageError
from rl.nn import Networks
from rl.run.checkpoint.methods import METHODS
from tests.algos.test_contract import NESTED, env_for
from tests.algos.toys import PickALegalOne
from tests.compiling.conftest import quick_backend  # noqa: F401
from tests.continual.toys import Signs, first, make, outputs, second, success, tasks_for, third, train_task

OBS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
ENCODER = Networks(encoder=lambda space: nn.Sequential(nn.Linear(4, 32), nn.ReLU()))
WITH_STATISTICS = Networks(encoder=lambda space: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout()))
QUICK = {"num_envs": 16, "batch_size": 128, "epochs": 8, "lr": 1e-2, "hidden": (32, 32), "activation": "relu"}
ENOUGH = {"capacity": 2, "importance_states": 32, "memory_states": 256, "memory_batch_size": 64}


class Mixed(Signs):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-1, 1))

    def step(self, action):
        return super().step(action["a"])


def same(left, right):
    left, right = (each.state_dict() for each in (left, right))
    return all(torch.equal(left[name], right[name]) for name in left)


@pytest.mark.parametrize("method", METHODS)
def test_only_fine_tuning_forgets(method):
    settings = {name: ENOUGH[name] for name in ENOUGH.keys() & METHODS[method].method_config.__dataclass_fields__}
    agent = make(method, "ppo", first, **QUICK, **settings)
    train_task(agent, None, 2000)
    assert success(first, agent.policy) > 0.95
    train_task(agent, second, 3000)
    kept = success(first, agent.policy_of(0))
    assert success(second, agent.policy) > 0.9 and (kept < 0.85 if method == "finetune" else kept > 0.9)


@pytest.mark.parametrize("method", ["l2", "ewc", "mas", "clonex"])
def test_a_penalty_holds_the_encoder_that_only_the_critics_train(method):
    def drift(coef):
        agent = make(method, "discrete-sac", first, networks=ENCODER, penalty_coef=coef, lr=3e-3)
        agent.policy.actor.head[0].requires_grad_(False)  # so that only the encoder can move the old task's outputs
        train_task(agent, None, 20)
        before = outputs(agent.policy_of(0), OBS)
        train_task(agent, second, 100)
        return (outputs(agent.policy_of(0), OBS) - before).abs().mean()

    assert drift(1e5) < drift(0) / 2


@pytest.mark.parametrize(
    ("algo", "changes"),
    [
        ("ppo", {"norm_obs": True, "layer_norm": True, "weight_decay": 0.1, "keep_optimizers": True}),
        ("ppo", {"memory": "lstm", "memory_size": 4, "sequence_length": 4, "head_per_task": False}),
        ("a2c", {"networks": ENCODER, "share_encoder": False}),
        ("sac", {"networks": WITH_STATISTICS, "norm_obs": True, "keep_normalizers": True, "keep_critics": False}),
        ("discrete-sac", {"networks": ENCODER, "keep_buffer": True, "head_per_task": False}),
        ("dqn", {"warm_up": False}),
        ("td3", {}),
        ("crossq", {}),
        ("flashsac", {}),
        ("tqc", {}),
    ],
)
def test_under_packnet_an_old_tasks_outputs_never_change_by_a_bit(algo, changes):
    tasks = tasks_for(algo)
    agent, learned = make("packnet", algo, tasks[0], lr=1e-2, **changes), []
    for task in tasks:
        train_task(agent, task, 48)
        learned.append(outputs(copy.deepcopy(agent.policy).eval(), OBS))
        assert all(torch.equal(outputs(agent.policy_of(index), OBS), then) for index, then in enumerate(learned))
    assert not torch.equal(learned[1], learned[2])
    for name, owner in agent.owners.items():
        shares = [(owner == task).sum().item() for task in range(3)]
        assert max(shares) - min(shares) <= 1 if owner.ndim > 1 else not owner.any(), name
    assert any(agent.shared_parameters[name][owner == 2].any() for name, owner in agent.owners.items())
    with pytest.raises(UsageError, match="no weights left for task 3.*capacity of at least 4"):
        agent.begin_task(first, 48)


def test_packnet_keeps_the_largest_weights_and_ends_no_task_without_retraining():
    agent = make("packnet", "ppo", first, hidden=(1,), capacity=2)
    agent.begin_task(None, 1000)
    weight = agent.policy.actor.head[0].weight
    weight.data[:] = torch.tensor([1.0, -4, 3, -2])
    with pytest.raises(UsageError, match="not been pruned and retrained.*lower task_end"):
        agent.end_task()
    assert weight.tolist() == [[1, -4, 3, -2]]
    agent.task_end = agent.steps + 1
    agent.collect()
    agent.update()
    agent.end_task()
    assert weight.detach().round().tolist() == [[0, -4, 3, 0]]


def test_packnet_refuses_to_prune_a_frozen_actor():
    agent = make("packnet", "ppo", first)
    agent.policy.actor.requires_grad_(False)
    with pytest.raises(UsageError, match="later tasks would get none"):
        train_task(agent, None, 16)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_clonex_counts_the_states_of_every_earlier_task(algo, monkeypatch):
    monkeypatch.setattr("rl.continual.clonex.memory_in_use", lambda: 0)
    monkeypatch.setattr("rl.common.machine.memory_limit", lambda: 10**9)
    agent = make("clonex", algo, tasks_for(algo)[0], memory_states=10**7, memory_batch_size=1000)  # 0.16 GB of obs
    agent.check_task_count(2)
    with pytest.raises(UsageError, match="ClonEx on 8 tasks.*lower memory_states"):
        agent.check_task_count(8)


@pytest.mark.parametrize(("algo", "part"), [("discrete-sac", "encoder"), ("ddpg", "actor")])
def test_under_packnet_a_target_never_follows_the_steps_that_are_undone(algo, part):
    tasks = tasks_for(algo)
    agent = make("packnet", algo, tasks[0], networks=ENCODER, lr=1e-2, tau=1.0)
    target = agent.target_actor.network if part == "actor" else agent.target_critics.network.encoder
    for task in tasks[:2]:
        train_task(agent, task, 24)
        torch.testing.assert_close(target.state_dict(), agent.policy.get_submodule(part).state_dict())


def test_a_penalty_with_no_gradient_is_refused_unless_it_is_0_or_nothing_can_change():
    class Constant(Method):
        def penalty(self, batch):
            return self.value

    agent = make(Constant, "ppo", first)
    for agent.value in sum([]), 0.0, torch.zeros(()):
        assert "idle_penalty" not in train_task(agent, None, 16)
    agent.value = torch.ones(())
    with pytest.raises(UsageError, match="penalty has no gradient"):
        train_task(agent, None, 16)
    linear = make("clonex", "ppo", first, hidden=())
    assert [train_task(linear, task, 16)["task"] for task in (first, second)] == [0, 1]


@pytest.mark.parametrize("method", ["ewc", "clonex"])
def test_a_task_that_could_not_end_goes_on_and_is_protected(method):
    agent = make(method, "ppo", first, lr=1e-2)
    agent.begin_task(None, 16)
    with pytest.raises(UsageError, match="collect and update before you end it"):
        agent.end_task()
    agent.collect()
    agent.update()
    agent.end_task()
    assert train_task(agent, second, 32)["penalty"] > 0


def test_what_starts_again_with_a_task_and_what_is_kept():
    def after_change(algo, **changes):
        agent = make("finetune", algo, first, norm_obs=True, lr=rl.LinearSchedule(0.01, 0.001, 40), **changes)
        built = copy.deepcopy(agent)
        train_task(agent, None, 40)
        agent.begin_task(second, 40)
        return agent, built

    def is_fresh(agent, built):
        critics = [each.critics.branches[0].head for each in (agent, built)]
        return {
            "head": same(agent.policy.actor.head[-1], built.policy.actor.head[-1]) and same(*(c[-1] for c in critics)),
            "buffer": not len(agent.data.buffer),
            "warm_up": agent.data.random_steps_left == 10,
            "optimizers": not agent.critic_optimizer.state,
            "schedules": agent.current(agent.config.lr) == 0.01 and agent.log_temperature == built.log_temperature,
            "critics": same(*(critic[0] for critic in critics)),
            "normalizers": same(agent.policy.normalizer, built.policy.normalizer),
        }

    usual = is_fresh(*after_change("discrete-sac"))
    assert usual == dict.fromkeys(usual, True) | {"critics": False}
    for part in usual:
        setting = {"head": "head_per_task", "warm_up": "warm_up"}.get(part, f"keep_{part}")
        agent, built = after_change("discrete-sac", **{setting: part not in ("head", "warm_up", "critics")})
        assert is_fresh(agent, built) == usual | {part: not usual[part]}, part
        assert same(agent.critics, agent.target_critics.network)
    for keeps in False, True:
        assert (after_change("ppo", norm_rewards=True, keep_normalizers=keeps)[0].data.return_norm.count > 0) == keeps


def test_an_old_task_is_played_with_its_own_statistics():
    agent = make("finetune", "ppo", first, norm_obs=True)
    for offset in 5, -5:
        train_task(agent, lambda offset=offset: Signs(offset=offset), 32)
    assert [agent.policy_of(task).normalizer.parts[0].mean.mean().round() for task in (0, 1)] == [5, -5]


def test_clonex_warms_up_with_the_best_old_head():
    class PaysFor(Signs):
        def step(self, action):
            return super().step(action)[0], float(action == self.first), True, False, {}

    for wanted in 0, 1:
        agent = make("clonex", "discrete-sac", first)
        for task in 0, 1:
            train_task(agent, first, 12)
            agent.heads[task]["actor.head.2.bias"][task] = 100
        agent.begin_task(lambda wanted=wanted: PaysFor(wanted), 12)
        agent.collect()
        assert agent.explorer == wanted and agent.data.sample(20)["reward"].all()


@pytest.mark.parametrize("method", ["ewc", "clonex"])
@pytest.mark.parametrize(
    ("algo", "env", "changes"),
    [
        ("ppo", Mixed, {}),
        ("ppo", first, {"memory": "gru", "memory_size": 4, "sequence_length": 4}),
        ("sac", env_for("sac", NESTED), {"critic_only": ("a",), "image_features": 4, "norm_obs": True}),
        ("discrete-sac", PickALegalOne, {}),
        ("a2c", PickALegalOne, {}),
    ],
)
def test_other_spaces_and_options(method, algo, env, changes):
    agent = make(method, algo, env, lr=1e-2, **changes)
    assert [train_task(agent, env, 32).get("penalty", 0) > 0 for _ in range(2)] == [False, True]


@pytest.mark.usefixtures("quick_backend")
@pytest.mark.parametrize(
    ("method", "algo"),
    [("packnet", "ppo"), ("packnet", "sac"), ("ewc", "sac"), ("clonex", "ppo"), ("clonex", "discrete-sac")],
)
def test_compiled_steps_agree_with_eager_ones(method, algo):
    policies, tasks = [], tasks_for(algo)[:2]
    for compile in False, True:
        settings = {"networks": ENCODER, "lr": rl.LinearSchedule(1e-3, 1e-4, 20)} | (
            {"capacity": 2} if method == "packnet" else {}
        )
        agent = make(method, algo, tasks[0], compile=compile, **settings)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for task in tasks:
                calls = agent._compiler.compiled_calls if compile else -1
                train_task(agent, task, 24)
                assert not compile or agent._compiler.compiled_calls > calls + 2
        policies.append([agent.policy_of(task).state_dict() for task in range(2)])
    torch.testing.assert_close(*policies, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("method", "algo"), [("packnet", "ppo"), ("mas", "a2c"), ("clonex", "discrete-sac")])
def test_a_loop_of_your_own_resumes_exactly(method, algo):
    def go_on(agent, updates):
        for _ in range(updates):
            if agent.steps >= agent.task_end:
                agent.end_task()
                agent.begin_task(tasks[agent.task + 1], 48)
            agent.collect()
            agent.update()
        return agent

    tasks, each = tasks_for(algo), 3 if algo != "discrete-sac" else 20
    agent = make(method, algo, first, norm_obs=True)
    agent.begin_task(None, 48)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rl.save(go_on(agent, 2 * each - 1), "saved")
        loaded = rl.load("saved", second)
    assert type(loaded) is type(agent)
    assert same(rl.load_policy("saved", task=0), agent.policy_of(0))
    assert same(go_on(agent, each).policy, go_on(loaded, each).policy) and agent.task == 2


def test_mistakes_name_their_fix():
    class OwnStep(PPO):
        def update(self):
            for batch in self.batches():
                self.optimizer.minimize(self.loss(batch, self.policy.evaluate(batch)))
            return self.finish_update()

    agent = make("finetune", "ppo", first)
    for mistake, message in [
        (agent.update, "call begin_task"),
        (lambda: agent.begin_task("CartPole-v1", 10), "must be the same"),
        (lambda: agent.begin_task(None, 0), "steps must be"),
        (lambda: agent.policy_of(0), "no task 0"),
        (lambda: [agent.begin_task(task, 10) for task in (second, third)], "call end_task"),
        (lambda: EWC(first), r"EWC.on\(PPO\)"),
        (lambda: EWC.on("ppo"), "algorithm's class"),
        (lambda: PackNet.on(PPO)(first), "give capacity"),
        (lambda: make(ClonEx, "td3", tasks_for("td3")[0]), "needs a distribution"),
        (lambda: make(Method, "ppo", first, keep_buffer=True), "needs a replay algorithm"),
        (lambda: train_task(Finetune.on(OwnStep)(first, PPOConfig(rollout_length=4)), None, 4), "goes around"),
    ]:
        with pytest.raises(UsageError, match=message):
            mistake()
