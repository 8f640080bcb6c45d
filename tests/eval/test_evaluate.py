import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rl.data import RolloutDataManager
from rl.errors import UsageError
from rl.eval import rl_evaluate
from tests.toys import Counter, MaskedCounter, ReusingCounter, counter, zero_act_fn, zero_actor


@pytest.mark.parametrize(("count", "lengths"), [(4, [1, 10, 1, 10]), (3, [1, 10, 1]), (1, [1])])
def test_each_environment_has_a_fixed_quota(count, lengths):
    envs = [counter(length, info=lambda self: {"count": self.count}) for length in (1, 10)]
    result = rl_evaluate(envs, zero_actor, count, save_info=True)
    assert result.pop("info") == [[{"count": step + 1} for step in range(length)] for length in lengths]
    mean = {4: 5.5, 3: 4, 1: 1}[count]
    assert result == {"episode_lengths": lengths, "episode_rewards": lengths, "mean_length": mean, "mean_reward": mean}
    assert sum(env.resets for env in envs) == count


def test_no_episodes(tmp_path):
    assert rl_evaluate(Counter, zero_actor, 0, tmp_path / "result.json") is None and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "actor",
    [
        lambda obs: obs[:, 0] > 0,
        lambda obs: obs.numpy().astype(int),
        lambda obs: int(obs),
        lambda obs: SimpleNamespace(action=obs),
        lambda obs: {"action": obs},
        nn.Identity(),
        torch.sign,
    ],
)
def test_kinds_of_actor(actor):
    env = Counter(3)
    rl_evaluate(env, actor, 1)
    assert env.actions == [0, 1, 1]


def test_a_module_is_in_evaluation_mode_only_meanwhile():
    actor, env = nn.Sequential(nn.Dropout(1.0), nn.BatchNorm1d(1), nn.Identity().eval()), Counter(3)
    rl_evaluate(env, actor, 1)
    assert env.actions == [0, 1, 1] and actor[1].running_mean == 0
    assert [module.training for module in actor.modules()] == [True, True, True, False]


def test_a_recurrent_actor_forgets_between_episodes():
    class Actor(nn.Module):
        def forward(self, obs, hidden):
            hidden = torch.zeros(2) if hidden is None else hidden
            return SimpleNamespace(action=hidden, state=hidden + 1)

    envs = [Counter(2), Counter(3)]
    rl_evaluate(envs, Actor(), 4)
    assert [env.actions for env in envs] == [[0, 1] * 2, [0, 1, 1] * 2]


def test_masks_reach_an_actor_that_takes_them():
    env = MaskedCounter(4)
    rl_evaluate(env, lambda obs, *, action_mask: action_mask.int().argmax(1), 1)
    assert env.actions == [0, 1, 2, 0]


def test_a_seed_fixes_the_episodes_and_the_sampling():
    def actor(obs, deterministic, generator):
        return zero_actor(obs) if deterministic else torch.randint(2, (len(obs),), generator=generator)

    first, again, other = [rl_evaluate("CartPole-v1", actor, 5, seed=seed, deterministic=False) for seed in (1, 1, 2)]
    assert first == again != other and first["mean_length"] > 12 > rl_evaluate("CartPole-v1", actor, 5)["mean_length"]


def test_saved_infos_are_copies_and_success_is_counted():
    result = rl_evaluate(ReusingCounter(2), zero_actor, 1, save_info=True)
    assert [info["count"].item() for info in result["info"][0]] == [1, 2]
    env = counter(2, info=lambda self: {"is_success": np.bool_(self.resets == 1 and self.count == 2)})
    assert rl_evaluate(env, zero_actor, 4)["success_rate"] == 0.25


@pytest.mark.parametrize("through_manager", [False, True])
def test_evaluating_on_the_training_environment_truncates_its_episode(through_manager):
    env = Counter(5)
    manager = RolloutDataManager(env, lambda obs: {**zero_act_fn(obs), "value": obs}, "cpu", 8, 2, 1, 0)
    for _ in range(2):
        manager.rollout()
        assert manager.storage.batch["obs"].ravel().tolist() == [0, 1]
        assert manager.storage.batch["value_target"].tolist() == [2, 3]
        assert rl_evaluate(manager.env if through_manager else env, zero_actor, 1)["episode_lengths"] == [5]
    assert [episode.length for episode in manager.episodes] == [2] and env.closes == 0


def test_outfiles_hold_whatever_an_info_has(tmp_path):
    info = {"array": np.arange(2, dtype=np.uint16), "number": np.float32(0.5), "path": Path("a"), 3: {(1, 2): np.inf}}
    for name in "new/result.json", "result.pt":
        rl_evaluate(counter(1, np.float32(2), info=lambda self: info), zero_actor, 1, tmp_path / name, "cpu", True)
    text, binary = json.loads((tmp_path / "new/result.json").read_text()), torch.load(tmp_path / "result.pt")
    assert text["episode_rewards"] == binary["episode_rewards"] == [2] and text["mean_length"] == 1
    assert text["info"] == [[{"array": [0, 1], "number": 0.5, "path": "a", "3": {"(1, 2)": None}}]]
    assert binary["info"][0][0]["array"].tolist() == [0, 1] and binary["info"][0][0][3] == {"(1, 2)": np.inf}


def test_a_failure_keeps_the_old_outfile_and_closes_what_was_made(tmp_path):
    outfile, env = tmp_path / "result.json", Counter()
    outfile.write_text("old")
    with pytest.raises(ZeroDivisionError):
        rl_evaluate(lambda: env, lambda obs: 1 / 0, 1, outfile)
    assert outfile.read_text() == "old" and os.listdir(tmp_path) == ["result.json"] and env.closes == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nepisodes": -1}, "nepisodes must be"),
        ({"actor": object()}, "such as agent.policy"),
        ({"actor": lambda obs: (zero_actor(obs), None)}, "must return the actions"),
        ({"actor": lambda obs: {"move": 0}}, "must return the actions"),
        ({"actor": lambda obs, state: {"action": 0, "state": torch.zeros(2, 1, 8)}}, "'state' has shape"),
        ({"outfile": "."}, "is a folder"),
        ({"device": "abacus"}, "unknown device"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_calls(changes, message):
    with pytest.raises(UsageError, match=message):
        rl_evaluate(**{"env": Counter, "actor": zero_actor, "nepisodes": 1, **changes})
