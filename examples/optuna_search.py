"""A search over settings with Optuna (`pip install optuna`), which drops poor trials early."""

import optuna

import rl
from rl.algos.ppo import PPO


def objective(trial: optuna.Trial) -> float:
    lr = trial.suggest_float("lr", 1e-4, 3e-2, log=True)
    epochs = trial.suggest_int("epochs", 1, 8)
    agent = PPO("CartPole-v1", rl.preset("ppo", "CartPole-v1", lr=lr, epochs=epochs), seed=trial.number)

    def prune_if_poor(row: dict[str, float]) -> None:
        if "eval_reward" in row:
            trial.report(row["eval_reward"], int(row["steps"]))
            if trial.should_prune():
                raise optuna.TrialPruned

    return rl.train(agent, 6000, eval_period=2000, on_metrics=prune_if_poor, progress=False)["eval_reward"]


def main(trials: int = 20) -> optuna.Study:
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=trials)
    return study


if __name__ == "__main__":
    print(main().best_params)
