import pytest
from gymnasium import wrappers

from rl.data import RolloutDataManager
from rl.data.collect.measures import value_in
from rl.envs import ensure_vec_env
from rl.envs.wrappers.episodes import EpisodeInfo
from tests.data.test_research_data import KINDS, Costly, zero_act_fn


def sums_and_lengths(env):
    data = RolloutDataManager(env, zero_act_fn, "cpu", 99, 16)
    data.collector.sums.track(["sum:cost", "sum:absent", "cost"])
    while len(data.collector.episodes) < 3:
        for _ in range(16):
            data.collector.step()
        data.collector.settle()
    env.close()
    assert not any("sum:absent" in episode.info for episode in data.collector.episodes)
    return [(episode.info["sum:cost"], episode.length) for episode in data.collector.episodes]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "workers"])
def test_a_key_is_summed_over_each_episode(kind):
    for total, length in sums_and_lengths(ensure_vec_env(KINDS[kind]())):
        assert total == length * (length + 1) / 4


def test_an_episode_that_shows_its_end_late_has_only_its_own_steps():
    assert set(sums_and_lengths(ensure_vec_env(wrappers.TimeLimit(EpisodeInfo(Costly(9)), 4)))) == {(5, 4)}


def test_a_dot_looks_inside():
    info = {"a": {"b": 1}, "c.d": 2}
    assert [value_in(info, key) for key in ("a.b", "c.d", "a.b.c", "x.y")] == [1, 2, None, None]
