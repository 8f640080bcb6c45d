"""`rl tune`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from rl.cli import arguments, continuing, seeds
from rl.cli.quoting import command_line
from rl.common.validation import require
from rl.envs.recipe import EnvRecipe
from rl.run import launch
from rl.run.config_file import read_config, read_search
from rl.run.signals import STOPPED
from rl.study import tuning
from rl.study.search import described


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="search for better settings, and test them on fresh seeds",
        description="Any setting of rl train is a flag too, and is then not searched. Run the command again to go on.",
    )
    parser.add_argument("algo", metavar="ALGO", help="as for rl train, but not auto")
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:Id or module:factory")
    parser.add_argument(
        "--trials", type=arguments.count, help=f"(default: {tuning.TRIALS}, or with --minutes no limit)"
    )
    parser.add_argument("--minutes", type=float, help="start no trial after this long")
    parser.add_argument("--steps", type=arguments.count, help="of each run (default: as for rl train)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="(default: runs/tune-ALGO-ENV)")
    text = "a setting to search, as in lr=1e-4..1e-2 or gamma=0.9,0.99"
    parser.add_argument("--search", nargs="+", action="extend", default=[], metavar="NAME=VALUES", help=text)
    text = "search the algorithm's usual settings too, as is the default"
    parser.add_argument("--default-search", action=argparse.BooleanOptionalAction, default=True, help=text)
    text = f"runs for each trial (default: {tuning.TRIAL_SEEDS})"
    parser.add_argument("--trial-seeds", type=arguments.count, default=tuning.TRIAL_SEEDS, metavar="N", help=text)
    text = f"fresh runs of the winner, and of the defaults (default: {tuning.FINAL_SEEDS})"
    parser.add_argument("--final-seeds", type=arguments.count, default=tuning.FINAL_SEEDS, metavar="N", help=text)
    text = f"runs at a time (default: one for each core, or {tuning.REMOTE_JOBS} on Slurm)"
    parser.add_argument("--parallel", type=arguments.count, metavar="N", help=text)
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="settings, and a table [search]")
    parser.add_argument("--device", help="as for rl train")
    parser.add_argument("--threads", type=arguments.count, help="as for rl train")
    seeds.add_flags(parser)
    arguments.add_env_args(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    require(args.argv[1:3] == [args.algo, args.env], "give an algorithm and an environment, and then any flags")
    require(not launch.is_under_torchrun(), "rl tune starts its own processes: run it without torchrun")
    require(
        not {"--seed", "--seeds"} & {word.partition("=")[0] for word in args.rest},
        "rl tune chooses the seeds: give their numbers with --trial-seeds and --final-seeds",
    )
    args.rest = [word for word in args.rest if word != "--resume"]  # it always does
    settings, file = continuing.asked_settings(args), read_config(args.config, None)
    del settings["algo"], settings["env"], settings["args"]
    flagged = dict(_named(word) for word in args.search)
    # Flags override the file: a searched setting its value, and a value its search.
    in_flags = {_field(word[2:].partition("=")[0].removeprefix("no-")) for word in args.rest if word.startswith("--")}
    search = {
        _field(key): value for key, value in read_search(args.config).items() if _field(key) not in in_flags
    } | flagged
    settings = {name: value for name, value in settings.items() if name in in_flags or name not in flagged}
    run_flags = {name: vars(args)[name] or file.run.get(name) for name in ("steps", "device", "threads")}
    out = args.out or tuning.default_folder(args.algo, args.env)
    options = {
        name: vars(args)[name]
        for name in ("trials", "minutes", "default_search", "trial_seeds", "final_seeds", "parallel")
    }
    options |= settings | {name: value for name, value in run_flags.items() if value}
    env = EnvRecipe(args.env, args=file.env.get("args", {}) | arguments.env_args(args))
    try:
        tuned = tuning.tune(args.algo, env, out, search=search, executor=seeds.executor_of(args, out), **options)
    except KeyboardInterrupt:
        print("stopped; the same command goes on", file=sys.stderr)
        return STOPPED
    first, *others = tuned.comparison.rankings[0].groups
    advice = (
        "Train with them"
        if first.name == "tuned" and all(own.iqm != first.iqm for own in others)
        else "They did no better than the defaults, so keep those, or try more trials. They train with"
    )
    lines = [f"On fresh seeds and episodes, {tuned.comparison}", "", f"The tuned settings: {described(tuned.settings)}"]
    print(
        *lines,
        f"{advice}: {command_line(tuned.command)}",
        f"The report: {out / 'report.html'}",
        sep="\n",
        file=args.results,
    )
    return 0


def _named(word: str) -> tuple[str, str]:
    name, equals, values = word.partition("=")
    require(name and equals, f"--search takes NAME=LOW..HIGH or NAME=A,B,C, not {word!r}")
    return _field(name), values


def _field(key: str) -> str:
    return arguments.setting_name(key, ["lambda_"])
