import json
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.algos.dqn import DQN, DQNConfig
from rl.algos.ppo import PPO, PPOConfig
from rl.cli import main
from rl.data import BatchedReplayBuffer, ReplayBuffer, ReplayBufferDataManager, RolloutDataManager
from rl.envs import EnvRecipe, check_env, ensure_vec_env
from rl.errors import EnvError, UsageError
from tests.eval.test_record import read
from tests.toys import Counter, Echoes, Shifts, zero_act_fn, zero_actor

SHIFTS = "tests.toys:Shifts"
GAME = [[1, 0], [1, 1], [1, 2], [2, 0], [2, 1], [3, 0], [3, 0]]  # every observation that is acted on, by lane


def shifts(**changes):
    return type("Toy", (Shifts,), changes)()


def value_is_age(obs):
    return {"action": zero_actor(obs), "value": obs[:, 1]}


@pytest.mark.parametrize(("length", "workers"), [(5, 0), (None, 0), (5, 2)])
def test_a_rollout_holds_only_the_steps_of_agents_that_were_there(length, workers):
    env = ensure_vec_env(Shifts, num_envs=2, workers=workers)
    data = RolloutDataManager(env, value_is_age, "cpu", rollout_length=length, gamma=0.5, lambda_=0)
    for _ in range(2):
        assert data.rollout() == 14 and (env.num_envs, env.copies) == (8, 2)
        assert data.storage.batch["obs"].tolist() == GAME * 2
        assert data.storage.batch["value_target"].tolist() == [1.5, 2, 2.5, 2.5, 2, 3.5, 3] * 2
        first_copy = sorted((own.lane, own.reward, own.length) for own in data.episodes if own.lane < 4)
        assert first_copy == [(0, 3, 3), (1, 4, 2), (2, 3, 1), (2, 3, 1)]
    env.close()


def test_a_rollout_that_ends_in_mid_game_bootstraps_and_loses_nothing():
    data = RolloutDataManager(Shifts, value_is_age, "cpu", rollout_length=1, gamma=0.5, norm_rewards=True)
    seen = []
    for _ in range(5):
        data.rollout()
        batch = data.storage.batch
        seen += batch["obs"].tolist()
        assert (batch["next_value"] == batch["obs"][:, 1] + 1).all()
    assert sorted(seen) == GAME
    returns = [1, 1.5, 1.75, 2, 3, 3, 3]
    assert float(data.return_norm.std) == pytest.approx(np.std(returns), abs=1e-3)


@pytest.mark.parametrize("history", [1, 2])
def test_replay_holds_only_real_transitions(history):
    buffer = BatchedReplayBuffer(*[ReplayBuffer(5, history) for _ in range(4)])
    data = ReplayBufferDataManager(buffer, Shifts, lambda obs: {"action": zero_actor(obs)}, "cpu", 28, seed=0)
    assert data.step_until_update() == 28
    batch = data.sample(200)
    obs, next_obs = (batch[key].reshape(200, -1, 2)[:, -1] for key in ("obs", "next_obs"))
    assert (next_obs == obs + torch.tensor([0, 1])).all() and (batch["reward"] == obs[:, 0]).all()
    assert set(obs[:, 0].tolist()) == {1, 2, 3} and not batch["terminated"][obs[:, 0] == 1].any()


def test_evaluation_gives_each_agents_return_and_the_teams():
    result = rl.rl_evaluate(ensure_vec_env(Shifts, num_envs=2), zero_actor, 3, save_info=True)
    assert result["agent_rewards"] == {"late": [3] * 3, "early": [4] * 3, "twice": [6] * 3, "never": [None] * 3}
    assert result["mean_agent_rewards"] == {"late": 3, "early": 4, "twice": 6}
    assert result["team_rewards"] == [13] * 3 and result["mean_team_reward"] == 13
    assert result["episode_rewards"] == pytest.approx([13 / 3] * 3) and result["episode_lengths"] == [5] * 3
    assert result["info"][2][3] == {"late": {"time": 4}, "twice": {"time": 4}}


def test_an_evaluation_on_the_training_game_truncates_those_who_have_acted():
    data = RolloutDataManager(Shifts(), value_is_age, "cpu", rollout_length=3)
    data.rollout()
    rl.rl_evaluate(data.env, zero_actor, 1)
    data.rollout()
    assert data.storage.batch["obs"].tolist() == [[1, 0], [2, 0], [2, 1], [3, 0]]
    assert (data.episodes[0].lane, data.episodes[0].length) == (0, 1)


def test_preprocessing_applies_to_each_agent_and_the_time_limit_to_the_game():
    recipe = EnvRecipe(SHIFTS, time_limit=3, frame_stack=2, clip_rewards=True)
    data = RolloutDataManager(recipe, zero_act_fn, "cpu")
    data.rollout()
    batch = data.storage.batch
    assert batch["obs"][:, :, 1].tolist() == [[0, 0], [0, 0], [0, 1], [0, 0]] and (batch["reward"] == 1).all()
    assert batch["truncated"].tolist() == [True, False, False, True] and data.env.properties.stack_size == 2
    assert rl.rl_evaluate(recipe, zero_actor, 1)["mean_agent_rewards"] == {"late": 1, "early": 4, "twice": 3}


class Pushers(Shifts):
    def action_space(self, agent):
        return spaces.Box(0, 10, (1,))

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, {agent: action.item() for agent, action in actions.items()}, *rest


def test_each_agents_actions_are_rescaled():
    recipe = EnvRecipe(f"{__name__}:Pushers", rescale_actions=True)
    assert rl.rl_evaluate(recipe, zero_actor, 1)["mean_team_reward"] == pytest.approx(5 * len(GAME))


def test_stepping_the_lanes_by_hand():
    env = ensure_vec_env(Shifts)
    playing = [env.reset(seed=0)[1]["is_playing"].tolist()]
    playing += [env.step(np.zeros(4, int))[4]["is_playing"].tolist() for _ in range(6)]
    assert [np.flatnonzero(row).tolist() for row in playing] == [[1, 2], [1], [0], [0, 2], [0], [], [1, 2]]


def make_ppo(**changes):
    return PPO(Echoes, PPOConfig(num_envs=4, rollout_length=16, batch_size=64, epochs=2, lr=1e-2, **changes), seed=0)


def make_dqn(**changes):
    config = DQNConfig(num_envs=4, hidden=(16,), learning_starts=50, batch_size=32, gradient_steps=1, **changes)
    return DQN(Echoes, config, seed=0)


@pytest.mark.parametrize(
    ("make", "steps"), [(make_ppo, 1500), (lambda: make_dqn(lr=1e-2, target_period=20, gamma=0.5), 1500)]
)
def test_a_shared_policy_is_learned_while_agents_come_and_go(make, steps):
    agent = make()
    assert rl.rl_evaluate(Echoes, agent.policy, 10, seed=0)["mean_team_reward"] < 10
    rl.train(agent, steps, progress=False)
    assert rl.rl_evaluate(Echoes, agent.policy, 10, seed=0)["mean_agent_rewards"] == {"a": 6, "b": 6, "c": 4}


@pytest.mark.parametrize(
    "make",
    [lambda: make_ppo(memory="gru", memory_size=4, norm_rewards=True), lambda: make_ppo(workers=2), make_dqn],
    ids=["ppo-memory", "ppo-workers", "dqn"],
)
def test_a_resume_is_exact(make, tmp_path):
    def go_on(agent, updates):
        for _ in range(updates):
            agent.collect()
            agent.update()
        return agent.steps, [(own.lane, own.reward) for own in agent.episodes], agent.policy.state_dict()

    agent = make()
    go_on(agent, 3)
    rl.save(agent, tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        resumed = rl.load(tmp_path, Echoes)
    straight, again = go_on(agent, 3), go_on(resumed, 3)
    assert straight[:2] == again[:2]
    torch.testing.assert_close(straight[2], again[2], rtol=0, atol=0)
    agent.close()
    resumed.close()


def test_a_game_that_ignores_its_seed_resumes_with_a_warning():
    class Unseeded(Shifts):
        def observe(self, agent):
            return np.random.default_rng().random(2, np.float32)

    saved, loaded = (RolloutDataManager(Unseeded, value_is_age, "cpu", rollout_length=3, seed=0) for _ in range(2))
    saved.rollout()
    with pytest.warns(UserWarning, match="not exact"):
        loaded.load_state_dict(saved.state_dict())
    assert loaded.rollout() == 4


def make_any(**arguments):
    """As PettingZoo's factories, it doesn't say that it takes `render_mode`."""
    return Shifts(**arguments)


def test_the_commands(tmp_path, capfd):
    env, run = f"{__name__}:make_any", str(tmp_path / "run")
    settings = ["--num-envs", "2", "--rollout-length", "5", "--epochs", "1", "--eval-episodes", "2"]
    assert main(["train", "ppo", env, "--steps", "14", "--out", run, *settings]) == 0
    assert main(["resume", run, "--steps", "28", "--env", env]) == 0
    assert "not exact" not in capfd.readouterr().err
    assert main(["eval", run, "--env", env, "--episodes", "2", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["team_rewards"] == [13, 13]
    assert main(["record", run, str(tmp_path / "game.mp4"), "--env", env]) == 0
    assert read(tmp_path / "game.mp4")[1].mean((1, 2, 3)) == pytest.approx([0, 40, 80, 120, 160, 200], abs=3)
    assert rl.envs.read_episodes(run).lengths.sum() == 28


def test_a_check_plays_the_game():
    assert {finding.level for finding in check_env(Echoes, steps=30)} == {"note"}
    assert "outside its space" in check_env(shifts(observe=lambda self, agent: np.full(2, -1)), steps=30)[0].message


def test_only_games_that_were_made_here_are_closed():
    given, made = Shifts(), Shifts()
    for env in given, lambda: made:
        ensure_vec_env(env).close()
    assert (given.closes, made.closes) == (0, 1)
    preprocessed = ensure_vec_env(EnvRecipe(SHIFTS, time_limit=2))
    preprocessed.close()
    assert preprocessed.takes_any_count and preprocessed.games.envs[0].env.closes == 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (shifts(__init__=lambda self: None), "no possible_agents"),
        ([lambda: Shifts({"a": []}), lambda: Shifts({"b": []})], "the same agents"),
        ([Shifts, Counter], "the same spaces"),
    ],
)
def test_refusals(env, message):
    with pytest.raises(UsageError, match=message):
        ensure_vec_env(env)


def without(index):
    return lambda self, actions: [{} if i == index else part for i, part in enumerate(Shifts.step(self, actions))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": without(0)}, "no observation for early"),
        ({"step": without(1)}, "early acted but got no reward"),
        ({"step": without(3)}, "twice left with neither flag"),
        ({"step": lambda self, actions: ({}, {}, {}, {})}, "five dicts"),
        ({"reset": lambda self, seed: {}}, r"return \(observations, infos\)"),
    ],
)
def test_a_faulty_game_is_an_error(changes, message):
    with pytest.raises(EnvError, match=message):
        rl.rl_evaluate(shifts(**changes), zero_actor, 1)


def test_made_up_steps_of_the_dead_are_refused():
    game = Shifts()
    game.env = type("black_death_par", (), {})()
    with pytest.raises(UsageError, match="black_death_v3"):
        ensure_vec_env(game)


def test_an_attribute_named_env_need_not_be_an_environment():
    game = Shifts()
    game.env = np.zeros((3, 3))
    assert rl.rl_evaluate(game, zero_actor, 1)["mean_team_reward"] == 13
