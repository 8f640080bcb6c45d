"""`rl eval`, `rl record`, `rl export`, `rl plot` and `rl check`."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from rl.cli import arguments, players, running
from rl.cli.summary import summary
from rl.common.limits import require_sizes
from rl.common.settings import field_docs
from rl.common.validation import require
from rl.envs.check.playing import check_env
from rl.envs.ensure import ensure_vec_env
from rl.envs.recipe import EnvRecipe
from rl.envs.vector.base import VecEnv
from rl.errors import UsageError
from rl.eval import export_policy, plot_runs, rl_record
from rl.eval.evaluate import play, playing
from rl.eval.measures import info_keys_of
from rl.nn.policies import Policy
from rl.run.checkpoint.agents import restore_policy
from rl.run.checkpoint.description import preprocessing_in, stored_config
from rl.run.checkpoint.format import Checkpoint, find_checkpoint
from rl.run.config_file import read_config
from rl.run.run_folder import RUN_FILE, read_run
from rl.run.sequence.plan import tasks_beside
from rl.run.train_config import TrainConfig
from rl.run.tuning import tune_process

DIR_HELP = "a run's folder (its latest checkpoint), or a checkpoint such as DIR/best"


def add_commands(commands: Any) -> None:
    parser = add_playing(commands, "eval", "play episodes and print their returns", evaluate, episodes=20)
    parser.add_argument("--json", action="store_true", help="print every episode, as JSON")
    text = "keys of the last info to evaluate beside the run's, or sum:KEY for a sum over the episode"
    parser.add_argument("--info-keys", nargs="+", default=[], metavar="KEY", help=text)

    parser = add_playing(commands, "record", "record episodes to a video", record, episodes=1)
    parser.add_argument("file", type=Path, metavar="FILE", help=".mp4, .gif, .mkv, .mov or .avi")
    parser.add_argument("--fps", type=float, help="(default: the environment's)")

    parser = commands.add_parser("export", help="write the policy for torch.export or ONNX")
    parser.add_argument("dir", type=Path, metavar="DIR", help=DIR_HELP)
    parser.add_argument("file", type=Path, metavar="FILE", help=".pt2 or .onnx")
    _add_task(parser)
    arguments.add_own_class(parser)
    arguments.add_stored_env(parser)
    text = "put the run's preprocessing inside the file, as is the default"
    parser.add_argument("--preprocess", action=argparse.BooleanOptionalAction, default=True, help=text)
    parser.set_defaults(run=export)

    parser = commands.add_parser("plot", help="draw learning curves")
    parser.add_argument("dirs", type=Path, nargs="+", metavar="DIR", help="runs, folders of seeds, or monitor files")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=".png, .svg or .pdf")
    parser.add_argument("--x", choices=["steps", "time"], default="steps", help="the horizontal axis (default: steps)")
    parser.add_argument(
        "--metric", help="a column of monitor.csv or metrics.csv (default: the return, or each task's evaluations)"
    )
    parser.add_argument(
        "--window", type=arguments.count, help="episodes or rows to average over (default: 5%%, up to 100)"
    )
    parser.add_argument("--title", help="text above the plot")
    parser.set_defaults(run=plot)

    parser = commands.add_parser("check", help="find what would ruin training on an environment")
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:Id or module:factory")
    parser.add_argument("--steps", type=arguments.count, default=1000, help="how many to play (default: 1000)")
    parser.add_argument("--buffer-size", type=arguments.count, default=1_000_000, help="(default: 1000000)")
    parser.add_argument("--seed", type=arguments.whole_number, default=0, help="(default: 0)")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="apply the file's [env] table")
    arguments.add_env_args(parser)
    add_preprocessing(parser)
    parser.set_defaults(run=check)


def evaluate(args: argparse.Namespace) -> None:
    with stored_policy(args) as (env, policy):
        keys = info_keys_of(env, [*_keys_of_run(args.dir), *args.info_keys])
        with playing(env, policy, policy.device, args.seed, args.deterministic) as collector:
            result = play(collector, args.episodes, env.copies, keys=keys, required=args.info_keys)
    print(json.dumps(result) if args.json else summary(result), file=args.results)


def _keys_of_run(path: Path) -> list[str]:
    """`path` is the run's folder, or one of its checkpoints."""
    for folder in path, *path.absolute().parents[:2]:
        if (folder / RUN_FILE).exists():
            with contextlib.suppress(UsageError):  # a checkpoint plays without it
                train = read_run(folder)["train"]
                return TrainConfig.from_dict(
                    {key: train[key] for key in train.keys() & {"info_keys", "metric"}}
                ).logged_keys
    return []


def record(args: argparse.Namespace) -> None:
    with stored_policy(args) as (env, policy):
        fps = env.metadata.get("render_fps") or 30 if args.fps is None else args.fps
        result = rl_record(
            env, policy, args.episodes, args.file, fps=fps, seed=args.seed, deterministic=args.deterministic
        )
    assert result is not None
    print(f"{args.file}: {summary(result)}", file=args.results)


def export(args: argparse.Namespace) -> None:
    checkpoint = find_checkpoint(args.dir, only="policy")
    algo = arguments.own_class_of(checkpoint.manifest, args)
    policy = restore_policy(checkpoint, "cpu", algo, task=args.task, prepare=arguments.prepare_of(args))
    is_earlier_task = args.task not in (None, checkpoint.manifest.get("task"))
    has_groups = "groups" in checkpoint.manifest
    if (
        args.preprocess
        and not has_groups
        and (callable(policy.preprocessing) or args.env or (is_earlier_task and policy.preprocessing))
    ):
        manifest = _with_env_of_task(checkpoint, args)
        policy.preprocessing = preprocessing_in(manifest, arguments.own_code_of(manifest, args, to_train=False)[1])
    written = export_policy(policy, args.file, preprocess=args.preprocess)
    for file, description in written.items() if has_groups else [(args.file, written)]:
        for role in "input", "output":
            for name, part in description[f"{role}s"].items():
                shape = ", ".join(map(str, part["shape"]))
                print(f"{role} {name}: {part['dtype']} ({shape}), {part['meaning']}", file=sys.stderr)
        print(file, file=args.results, flush=True)


def plot(args: argparse.Namespace) -> None:
    plot_runs(args.dirs, args.out, x=args.x, metric=args.metric, window=args.window, title=args.title)
    print(args.out, file=args.results)


def check(args: argparse.Namespace) -> int:
    """The status is 1 if there is an error among the findings."""
    findings = check_env(preprocessed_env(args), steps=args.steps, buffer_size=args.buffer_size, seed=args.seed)
    for finding in findings:
        print(f"{finding.level}: {finding.message}", file=args.results)
    levels = {finding.level for finding in findings}
    if levels <= {"note"}:
        print("no problems found", file=args.results)
    return int("error" in levels)


def add_playing(commands: Any, name: str, text: str, run: Callable[..., None], episodes: int) -> Any:
    parser = commands.add_parser(name, help=text)
    parser.add_argument("dir", type=Path, metavar="DIR", help=DIR_HELP)
    parser.add_argument("--episodes", type=arguments.count, default=episodes, help=f"(default: {episodes})")
    parser.add_argument("--seed", type=arguments.whole_number, default=0, help="(default: 0)")
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the likeliest action, not a sample",
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, mps or auto")
    _add_task(parser)
    arguments.add_own_class(parser)
    arguments.add_stored_env(parser)
    players.add_flag(parser)
    parser.set_defaults(run=run)
    return parser


def _add_task(parser: arguments.Parser) -> None:
    text = "of a sequence, the task to play, counted from 0 (default: the latest)"
    parser.add_argument("--task", type=arguments.whole_number, help=text)


def add_preprocessing(parser: arguments.Parser) -> None:
    group, docs = parser.add_argument_group("preprocessing, as for rl train"), field_docs(EnvRecipe)
    for name, field in arguments.WRAPPER_SETTINGS.items():
        types = [get_origin(option) or option for option in get_args(field.type) or [field.type]]
        number = {"nargs": "+" if tuple in types else None, "metavar": "N"}
        kind: Any = {"action": argparse.BooleanOptionalAction} if bool in types else number
        group.add_argument(arguments.flag(name), default=argparse.SUPPRESS, help=docs[name], **kind)


def preprocessed_env(args: argparse.Namespace) -> EnvRecipe:
    """ENV with the flags of `add_preprocessing`, over any --config file's."""
    flags = {name: value for name, value in vars(args).items() if name in arguments.WRAPPER_SETTINGS}
    flags = {name: " ".join(value) if isinstance(value, list) else value for name, value in flags.items()}
    return arguments.recipe_of(args, read_config(args.config, None).env | flags)


@contextlib.contextmanager
def stored_policy(args: argparse.Namespace) -> Iterator[tuple[VecEnv, Policy]]:
    require(args.dir.exists(), f"{args.dir} doesn't exist: give {DIR_HELP}")
    require_sizes(vars(args))
    tune_process(1)
    checkpoint = find_checkpoint(args.dir, only="policy")
    algo, source = arguments.own_code_of(_with_env_of_task(checkpoint, args), args, to_train=False)
    with contextlib.closing(ensure_vec_env(source)) as env:
        config = stored_config(checkpoint.manifest, algo, to_train=False)
        device, choice = running.device_of(
            args.device, config, lambda: (env.single_observation_space, env.properties.device)
        )
        policy = restore_policy(checkpoint, device, algo, task=args.task, prepare=arguments.prepare_of(args))
        if choice:
            print(choice, file=sys.stderr)
        given = players.players_of(args, device)
        require(not given or "groups" in checkpoint.manifest, f"{args.dir} has no groups: leave out --player")
        yield env, policy | given if given else policy


def _with_env_of_task(checkpoint: Checkpoint, args: argparse.Namespace) -> dict[str, Any]:
    """The checkpoint's manifest, with the environment of `--task`."""
    manifest, envs = checkpoint.manifest, [task["env"] for task in tasks_beside(checkpoint)]
    latest, ids = manifest.get("task"), [env["id"] for env in envs]
    if args.task is None and args.env in ids and args.env != ids[latest or 0]:
        index = ids.index(args.env)
        raise UsageError(f"{args.env} is task {index}: give --task {index}, or --task {latest} for the latest policy")
    if args.task in (None, latest):
        return manifest
    require(latest is not None, f"{args.dir} did not train on a sequence of tasks: leave out --task")
    require(args.task < latest, f"{args.dir} has not begun task {args.task}: choose from 0 to {latest}")
    require(envs or args.env, f"{args.dir} doesn't say which environment task {args.task} had: give it with --env")
    return manifest | ({"env": envs[args.task]} if envs else {})
