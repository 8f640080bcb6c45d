import pytest

import rl
from rl.data import RolloutDataManager
from rl.envs import ensure_vec_env
from rl.errors import UsageError
from tests.envs.test_multi_agent import value_is_age
from tests.toys import SB3Style, Shifts, zero_actor

supersuit, pettingzoo = pytest.importorskip("supersuit"), pytest.importorskip("pettingzoo")


class Pair(Shifts, pettingzoo.ParallelEnv):
    def __init__(self):
        super().__init__({"a": [(0, 2, "truncated")], "b": [(0, 2, "terminated")]})


def copies(num_cpus):
    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(Pair()), 2, num_cpus)


@pytest.mark.parametrize("num_cpus", [0, 2])
def test_truncated_agents_bootstrap_from_their_last_observation(num_cpus):
    data = RolloutDataManager(lambda: copies(num_cpus), value_is_age, "cpu", rollout_length=4, gamma=0.5, lambda_=0)
    data.rollout()
    data.env.close()
    assert data.storage.batch["value_target"].tolist() == [1.5, 2, 1.5, 2, 2.5, 2, 2.5, 2] * 2


def test_the_games_inside_are_evaluated_by_agent():
    for env in supersuit.pettingzoo_env_to_vec_env_v1(Pair()), copies(0):
        assert rl.rl_evaluate(env, zero_actor, 3)["mean_agent_rewards"] == {"a": 2, "b": 4}


def test_another_librarys_wrapper_around_it_is_refused():
    wrapper = SB3Style.__new__(SB3Style)
    wrapper.venv, wrapper.num_envs = copies(0), 4
    with pytest.raises(UsageError, match="without wrappers"):
        ensure_vec_env(wrapper)
