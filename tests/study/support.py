import contextlib
import io
import json
from concurrent.futures import Future
from pathlib import Path

from rl.cli import main
from rl.study.jobs import Ending

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = {"num_envs": 2, "epochs": 1, "hidden": (8,), "compile": False, "steps": 16, "progress": False}


class InProcess:
    """An executor that saves starting Python. `before(words)` may give the job another ending."""

    def __init__(self, before=lambda words: None):
        self.before, self.commands = before, []

    def submit(self, command):
        self.commands.append(command.words)
        future, out, err = Future(), io.StringIO(), io.StringIO()
        if (ending := self.before(command.words)) is None:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                ending = Ending(main(command.words), out.getvalue(), err.getvalue().strip().rpartition("\n")[2])
        future.set_result(ending)
        return future


def write_runs(folder, scores, env="Pendulum-v1", *, args=None, train=None, asked=None, first_seed=0, **config):
    """Finished runs with these mean returns, whose profit is the negative of that."""
    run = json.loads((FIXTURES / "format-1-ppo/run.json").read_text())
    run["env"] |= {"id": env, "args": args or {}, "time_limit": None}
    run["config"] |= config
    run["train"] |= train or {}
    for seed, score in enumerate(scores, first_seed):
        (path := Path(folder, f"seed{seed}")).mkdir(parents=True)
        own = run | {"seed": seed, "id": str(path)} | ({} if asked is None else {"asked": asked})
        (path / "run.json").write_text(json.dumps(own))
        (path / "metrics.csv").write_text(f"steps,seconds,episode_reward\n32,1,0\n64,2,{score / 2}\n")
        result = {"steps": 64, "mean_reward": score, "mean_info": {"sum:profit": -score}}
        (path / "evaluation.json").write_text(json.dumps(result))
