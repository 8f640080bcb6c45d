"""What `auto` chooses for each kind of task, and that the choice is an ordinary run."""

import argparse
import itertools
import json
import shlex
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import rl
from rl.cli.choosing import choice_for
from rl.envs import EnvRecipe
from rl.errors import UsageError
from rl.nn import Networks
from rl.run.auto.choice import choose
from tests.algos import toys
from tests.data.replay import test_hindsight_outcomes as goals
from tests.run.support import WALK, Walk, live_walk, same_weights

VECTOR, PUSH = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))


@pytest.fixture(autouse=True)
def short_survey(monkeypatch):
    monkeypatch.setattr("rl.run.auto.survey.FEWEST_STEPS", 50)
    monkeypatch.setattr("rl.run.auto.survey.MOST_STEPS", 100)
    monkeypatch.setattr("rl.run.auto.trials.LARGEST_SHARE", 0)
    monkeypatch.setattr("rl.run.auto.task.COSTLY_STEP_SECONDS", 600)  # on a busy machine any step may seem costly


def of_spaces(observations=VECTOR, actions=PUSH):
    return partial(toys.AnySpace, observations, actions)


def paying(reward):
    return lambda: gym.wrappers.TransformReward(Walk(), lambda right: reward * right)


def camera(height=120, width=160):
    return toys.AnySpace(spaces.Box(0, 255, (height, width, 3), np.uint8), spaces.Discrete(2))


class Crashing(Walk):
    def __init__(self, continuous=True):
        super().__init__(length=60, continuous=continuous)

    def step(self, action):
        obs, reward, terminated, *rest = super().step(action)
        return obs, -100.0 if terminated else reward + self.np_random.random(), terminated, *rest


def jolting_choices():
    noise = np.random.default_rng(0)
    jolts = itertools.cycle([0] * 44 + [-100])
    return gym.wrappers.TransformReward(Walk(), lambda _: noise.random() + next(jolts))


KINDS = {
    "choices": (Walk, "dqn", {"norm_obs": True, "reward_scale": 1}),
    "choices with crashes": (partial(Crashing, False), "dqn", {"gamma": 0.995, "tau": 0.01, "reward_scale": 0.05}),
    "choices beside a penalty": (jolting_choices, "dqn", {"n_step": 1}),
    "continuous": (of_spaces(), "crossq", {}),
    "rare crashes": (Crashing, "tqc", {}),
    "unbounded": (of_spaces(actions=spaces.Box(-np.inf, np.inf, (1,))), "ppo", {}),
    "several choices": (of_spaces(spaces.Discrete(4), spaces.MultiDiscrete([2, 3])), "ppo", {"norm_obs": False}),
    "nested pictures": (partial(toys.FindTheDot, nested=True), "dqn", {"image_features": 64}),
    "continuous from pictures": (of_spaces(spaces.Box(0, 255, (8, 8), np.uint8)), "tqc", {}),
    "codes": (of_spaces(spaces.Box(0, 9, (5, 5), np.uint8), spaces.Discrete(2)), "ppo", {"code_grids": True}),
    "masks": (toys.PickALegalOne, "dqn", {}),
    "goals": (toys.BitFlipping, "dqn", {"hindsight": "future"}),
    "goals that end episodes": (goals.RIGHT["like parking"], "tqc", {"hindsight": "future"}),
    "live": (live_walk, "ppo", {"rollout_length": None, "num_envs": None}),
    "live and continuous": (partial(live_walk, continuous=True), "tqc", {"update_period": None}),
    "many lanes": (lambda: gym.make_vec("CartPole-v1", 64), "dqn", {"num_envs": None, "batch_size": 256}),
    "large rewards": (paying(1e4), "dqn", {"reward_scale": 1e-4}),
    "small rewards": (paying(1e-5), "dqn", {"reward_scale": 1e5}),
    "no way forward": ("MountainCar-v0", "dqn", {"noise_color": 2}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_task_gets_an_agent_that_fits(kind, capsys):
    env, algo, settings = KINDS[kind]
    agent = rl.auto(env, 600, seed=0, **({"gradient_steps": 1} if algo != "ppo" else {}))
    assert (agent.name, {name: vars(agent.config)[name] for name in settings}) == (algo, pytest.approx(settings))
    assert capsys.readouterr().err.startswith(f"auto chose {algo}:\n- ")
    assert agent.collect() > 0 and all(map(np.isfinite, agent.update().values()))


@pytest.mark.parametrize(("space", "steps"), [(spaces.Discrete(3), 500), (spaces.Box(5, 9, (1,)), 800)])
def test_it_learns_from_observations_far_from_0(space, steps):
    env = partial(toys.Echo, space, offset=1000.0)
    agent = rl.auto(env, steps, seed=0, hidden=(32, 32), batch_size=32)
    toys.learn(agent, steps)
    assert toys.score(env, agent) > 0.8


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (goals.REFUSED["is_success"][0], "reads info['is_success']"),
        (goals.REFUSED["a wrapper's step"][0], "its own compute_reward"),
        (goals.REFUSED["dense, with no word of success"][0], "compute_terminated"),
        (goals.RIGHT["a cost in the info"], "info['effort'] to be the same for every goal"),
        (type("Live", (goals.Plane,), {"metadata": {"live": True}}), "can't be tried"),
    ],
)
def test_hindsight_stays_off_unless_it_is_seen_to_be_right(env, reason):
    choice = choose(env, 100, {})
    assert "hindsight" not in choice.plan.settings and reason in choice.reasons()[-1]


def test_a_part_named_action_mask_can_be_declared_an_input():
    env = of_spaces(spaces.Dict(action_mask=spaces.MultiBinary(5)), spaces.Discrete(2))
    assert choose(env, 100, {"use_action_masks": "false"}).plan.algo.name == "dqn"


def test_the_name_plays_no_part_and_schedules_stretch():
    named, nameless = (choose(env, 5000, {}).plan for env in ("CartPole-v1", lambda: gym.make("CartPole-v1")))
    assert (named.algo, named.settings) == (nameless.algo, nameless.settings)
    longer = choose("CartPole-v1", 50_000, {}).plan.settings
    assert [longer[name].steps / named.settings[name].steps for name in ("lr", "epsilon")] == [10, 10]


class Balancing(Walk):
    def __init__(self):
        super().__init__(length=None, continuous=True)

    def step(self, action):
        return self.draw(), 1.0, self.np_random.random() < 0.1, False, {}


@pytest.mark.parametrize(("steps", "algo"), [(50_000, "crossq"), (300_000, "flashsac"), (3_000_000, "ppo")])
def test_the_length_of_the_run_decides_who_learns_to_stay_up(steps, algo):
    plan = choose(Balancing, steps, {}).plan
    assert (plan.algo.name, plan["gamma"]) == (algo, 0.997 if algo == "flashsac" else 0.99)


def test_costly_steps_get_more_gradient_steps(monkeypatch):
    cheap = choose(Walk, 10**6, {}).plan.settings
    monkeypatch.setattr("rl.run.auto.task.COSTLY_STEP_SECONDS", 0)
    assert choose(Walk, 10**6, {}).plan.settings["gradient_steps"] > cheap["gradient_steps"]


def test_large_pictures_are_scaled_and_stacked_unless_the_user_says_otherwise():
    recipe = EnvRecipe(f"{__name__}:camera")
    assert choose(recipe, 100, {}).preprocessing == {"resize": (56, 72), "frame_stack": 2}
    assert choose(EnvRecipe(recipe.id, resize=(40, 40)), 100, {}, kept=["frame_stack"]).preprocessing == {}


def test_the_users_settings_hold_and_may_decide_the_algorithm():
    agent = rl.auto(Walk, 100, gamma=0.5, num_envs=3)
    assert (agent.config.gamma, agent.env.num_envs) == (0.5, 3)
    assert rl.auto(Walk, 100, memory="gru").name == "ppo"
    with pytest.raises(UsageError, match="gama"):
        rl.auto(Walk, 100, gama=0.5)
    with pytest.raises(UsageError, match=r"use rl\.auto"):
        rl.preset("auto", "CartPole-v1")


def test_the_printed_flags_give_the_same_run_and_its_config_can_be_edited(command):
    own = WALK, "--batch-size", 8, "--eval-period", "none"
    said = command("train", "auto", *own, "--steps", 64, "--out", "auto").err
    (flags,) = (line.partition(": ")[2] for line in said.splitlines() if line.startswith("as flags"))
    command("train", "dqn", WALK, *shlex.split(flags), *own[1:], "--out", "plain")
    assert same_weights(*(rl.load_policy(folder) for folder in ("auto", "plain")))

    run = json.loads(Path("auto/run.json").read_text())
    run["config"]["gamma"] = 0.5
    Path("auto/run.json").write_text(json.dumps(run))
    command("resume", "auto", "--env", WALK, "--steps", 128)
    assert rl.load("auto", WALK).config.gamma == 0.5


def test_the_printed_flags_undo_the_environments_preset(command):
    own = "CartPole-v1", "--eval-period", "none"
    said = command("train", "auto", *own, "--steps", 1, "--out", "auto").err
    (flags,) = (line.partition(": ")[2] for line in said.splitlines() if line.startswith("as flags"))
    command("train", "dqn", *own, *shlex.split(flags), "--out", "plain")
    assert rl.load("auto").config == rl.load("plain").config


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        (Walk, {"memory": "lstm"}, {"name": "ppo"}),
        (Walk, {"share_encoder": False}, {"name": "ppo"}),
        (of_spaces(), {"tau": 0.01}, {"name": "tqc"}),
        (Walk, {"num_envs": 128}, {"name": "dqn", "batch_size": 256}),
        (of_spaces(), {"memory": "lstm"}, {"name": "sac", "burn_in": 8}),
        (Walk, {"update_period": 1, "num_envs": 10}, {"gradient_steps": 2}),
        (of_spaces(), {"memory": "transformer"}, {"name": "ppo"}),
        (Walk, {"memory": "gru", "batch_size": 100}, {"sequence_length": 20}),
        (Walk, {"target_period": 500}, {"tau": 1}),
        (Walk, {"networks": Networks(actor=nn.Linear)}, {"layer_norm": False}),
        (live_walk, {"rollout_length": 16}, {"episodes_per_update": 1}),
        (partial(live_walk, continuous=True), {"update_period": 1}, {"gradient_steps": 1}),
        (of_spaces(spaces.Box(0, 255, (5, 5), np.uint8)), {"code_grids": True}, {"image_features": 512}),
    ],
)
def test_the_choice_fits_what_the_user_gave(env, given, expected):
    agent = rl.auto(env, 100_000, compile=False, **given)
    assert expected.items() <= ({"name": agent.name} | vars(agent.config)).items()


def test_no_reason_contradicts_the_user_and_each_worker_has_an_environment():
    plan = choose(toys.BitFlipping, 100, {"hindsight": "none", "noise_color": "0", "workers": "3"}).plan
    assert not [reason for reason in plan.reasons if "goals" in reason or "exploration" in reason]
    assert plan.settings["num_envs"] == 3


def test_a_factory_with_one_environment_keeps_it_open():
    game, closed = Walk(), []
    game.close = lambda: closed.append(True)
    agent = rl.auto(lambda: game, 4000)
    assert agent.collect() and agent.env.num_envs == 1 and not closed
    agent.close()
    assert closed


@pytest.mark.parametrize(
    ("source", "chosen"),
    [("ppo", "ppo"), ("dqn", "dqn"), ("sac", "tqc"), ("crossq", "crossq"), ("flashsac", "flashsac")],
)
def test_it_can_start_from_another_runs_policy(command, source, chosen):
    is_continuous = source not in toys.DISCRETE
    rl.save(toys.make_agent(source, partial(Walk, continuous=is_continuous)), "first")
    env = WALK, "--env-arg", f"continuous={is_continuous}"
    assert f"auto chose {chosen}" in command("train", "auto", *env, "--init", "first", "--steps", 1).err


@pytest.mark.parametrize(("method", "chosen"), [("l2", "dqn"), ("ewc", "ppo"), ("mas", "ppo"), ("clonex", "ppo")])
def test_the_choice_suits_the_method_of_a_sequence(command, method, chosen):
    flags = "--method", method, "--steps", 40, "--final-episodes", 1, "--eval-period", 40
    assert f"auto chose {chosen}" in command("sequence", "auto", WALK, WALK, *flags).err


def test_a_policy_with_memory_gets_batches_of_whole_sequences():
    rl.save(toys.make_agent("ppo", Walk, memory="gru", batch_size=16), "first")
    args = argparse.Namespace(config=None, env=WALK, env_arg=[], steps=100_000, rest=["--init", "first"])
    plan = choice_for(args).plan
    assert plan.algo.name == "ppo" and plan["batch_size"] % plan["sequence_length"] == 0 < plan["sequence_length"] - 1


def test_mistakes_in_the_command(mistake, command):
    assert "did you mean" in mistake("train", "auto", WALK, "--gama", 1).lower()
    assert "no setting --quantiles" in mistake("train", "auto", WALK, "--quantiles", 5)
    assert "plays a few random episodes" in command("train", "auto", "--help").out
