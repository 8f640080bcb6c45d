"""Our PPO with its default settings beside rsl_rl's PPO, for the same steps on two real simulators.

    pip install vmas mjlab    # mjlab brings the rsl_rl that it is made for
    python -m benchmarks.simulators [TASK ...]

On the cart-pole, rsl_rl has the settings that mjlab ships for that task. Those are meant for a longer run, so it also
runs with ours, as far as it has them. On VMAS it has mjlab's general settings, and our adapter's lanes, since VMAS has
no wrapper for it. All stagger the first episodes. Each policy is then evaluated with its likeliest actions, on the same
episodes of a new simulator. Each result is stored as it comes, so the command can be stopped and started again.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import io
import json
import statistics
import time
from pathlib import Path

import mjlab.tasks  # noqa: F401  (registers them)
import torch
import vmas
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlOnPolicyRunnerCfg, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from tensordict import TensorDict

import rl
from rl.algos.ppo import PPO
from rl.envs import ensure_vec_env
from rl.run import tune_process

RESULTS = Path("benchmarks/results/simulators.json")
STEPS, EPISODES, EVALUATION_SEED, CURVE_POINTS = 786_432, 64, 10_000, 8
CARTPOLE = "Mjlab-Cartpole-Balance"


def navigation(worlds, seed):
    return vmas.make_env("navigation", worlds, max_steps=100, seed=seed)


def cartpole(lanes, seed):
    cfg = load_env_cfg(CARTPOLE)
    cfg.scene.num_envs, cfg.seed = lanes, seed
    return ManagerBasedRlEnv(cfg, device="cpu")


class VmasForRslRl:
    def __init__(self, env, seed):
        self.lanes, self.cfg, self.device = ensure_vec_env(env), {}, "cpu"
        self.num_envs, self.num_actions = self.lanes.num_envs, self.lanes.single_action_space.shape[0]
        self.obs = self.lanes.reset_all(seed).obs
        self.lanes.stagger(torch.rand(self.num_envs))

    def get_observations(self):
        return TensorDict({"actor": self.obs, "critic": self.obs}, [self.num_envs])

    def step(self, actions):
        self.obs, reward, terminated, truncated, *_ = self.lanes.step_all(actions.clamp(-1, 1))
        return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated & ~terminated}


def ours(env, seed):
    agent = PPO(env, seed=seed)
    while agent.steps < STEPS:
        agent.collect()
        agent.update()
    return agent.policy


def rsl_rl(env, seed, adjust=lambda cfg: cfg):
    torch.manual_seed(seed)
    is_mjlab = isinstance(env, ManagerBasedRlEnv)
    lanes = RslRlVecEnvWrapper(env) if is_mjlab else VmasForRslRl(env, seed)
    cfg = adjust(load_rl_cfg(CARTPOLE) if is_mjlab else RslRlOnPolicyRunnerCfg())
    runner = MjlabOnPolicyRunner(lanes, dataclasses.asdict(cfg), log_dir=None)  # so it logs nowhere
    runner.learn(STEPS // (cfg.num_steps_per_env * lanes.num_envs), init_at_random_ep_len=is_mjlab)
    policy = runner.get_inference_policy()

    def act(obs):
        return policy(TensorDict(obs, [len(obs["actor"])])) if is_mjlab else policy({"actor": obs}).clamp(-1, 1)

    return act


def rsl_rl_with_our_settings(env, seed):
    def adjust(cfg):
        for model in cfg.actor, cfg.critic:
            model.hidden_dims, model.activation = (64, 64), "tanh"
        losses = {"entropy_coef": 0.0, "value_loss_coef": 0.5, "use_clipped_value_loss": False, "max_grad_norm": 0.5}
        return dataclasses.replace(cfg, num_steps_per_env=24, algorithm=dataclasses.replace(cfg.algorithm, **losses))

    return rsl_rl(env, seed, adjust)


TASKS = {
    "vmas-navigation": (navigation, 64, [ours, rsl_rl]),
    "mjlab-cartpole": (cartpole, 512, [ours, rsl_rl, rsl_rl_with_our_settings]),
}


def run(task, train, seed):
    make, size, _ = TASKS[task]
    env, rewards = make(size, seed), []
    step = env.step

    def watched_step(actions):
        outcome = step(actions)
        rewards.append(torch.stack(outcome[1]) if isinstance(outcome[1], list) else outcome[1].clone())
        return outcome

    env.step, started = watched_step, time.process_time()
    actor = train(env, seed)
    seconds, rewards = time.process_time() - started, torch.stack(rewards)
    assert rewards.numel() == STEPS
    result = rl.rl_evaluate(make(EPISODES, EVALUATION_SEED), actor, EPISODES, seed=EVALUATION_SEED)
    curve = [round(mean, 4) for mean in rewards.reshape(CURVE_POINTS, -1).mean(1).tolist()]
    return {"return": round(result["mean_reward"], 3), "cpu_seconds": round(seconds), "reward_per_step": curve}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; both by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    tune_process(1)
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    results["versions"] = {name: importlib.metadata.version(name) for name in ("vmas", "mjlab", "rsl-rl-lib", "torch")}
    for task in args.tasks or TASKS:
        runs = results.setdefault(task, {})
        for seed in args.seeds:
            for train in TASKS[task][2]:
                if str(seed) not in runs.setdefault(train.__name__, {}):
                    with contextlib.redirect_stdout(io.StringIO()):  # both print tables as they start
                        runs[train.__name__][str(seed)] = run(task, train, seed)
                    args.out.write_text(json.dumps(results, indent=1) + "\n")
        for name, by_seed in runs.items():
            returns = [each["return"] for each in by_seed.values()]
            print(f"{task}, {name}: {statistics.mean(returns):.4g} from {returns}", flush=True)


if __name__ == "__main__":
    main()
