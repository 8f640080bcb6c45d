"""Programs that were written against release 1 run unchanged."""

import importlib
import math
from pathlib import Path

import pytest
import torch

import rl
from rl.run.algorithms import ALGORITHMS
from tests.algos.test_contract import NESTED, OPTIONS, env_for, same_weights
from tests.algos.toys import learn, make_agent

SHORT_RUNS = {
    "curiosity": {"steps": 1500},
    "custom_encoder": {"steps": 512},
    "extra_loss": {"steps": 512},
    "optuna_search": {"trials": 1},
    "policy_gradient": {"steps": 1000},
    "self_play": {"generations": 2, "steps": 500},
    "task_sequence": {"steps": 500},
}


@pytest.mark.parametrize("algo", ["ppo", "a2c", "ddpg", "td3", "sac", "discrete-sac", "dqn"])
@pytest.mark.filterwarnings("error")
def test_a_copied_algorithm_learns_as_ours_does_and_resumes(algo, tmp_path):
    module = importlib.import_module(f"tests.release_1.algos.{algo.replace('-', '_')}")
    kind, env = getattr(module, ALGORITHMS[algo].__name__), env_for(algo, NESTED)
    ours = make_agent(algo, env, norm_obs=True, image_features=4, **OPTIONS[algo])
    copied = kind(
        env,
        kind.config_class(**{name: vars(ours.config)[name] for name in kind.config_class.__dataclass_fields__}),
        seed=0,
    )
    learn(ours, 32)
    learn(copied, 32)
    torch.testing.assert_close(copied.policy.state_dict(), ours.policy.state_dict())
    rl.save(copied, tmp_path)
    resumed = rl.load(tmp_path, env, algo=kind)
    assert learn(resumed, 64) == learn(copied, 64) and same_weights(resumed, copied)


@pytest.mark.parametrize("name", [path.stem for path in sorted(Path(__file__).parent.glob("release_1/examples/*.py"))])
def test_an_example_runs(name):
    result = importlib.import_module(f"tests.release_1.examples.{name}").main(**SHORT_RUNS[name])
    if name == "optuna_search":
        result = result.best_value
    figures = result.values() if isinstance(result, dict) else result if isinstance(result, list) else [result]
    assert figures and all(map(math.isfinite, figures))
