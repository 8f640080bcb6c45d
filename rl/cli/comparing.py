"""`rl compare`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rl.cli import arguments
from rl.common.validation import require
from rl.study.comparison import compare
from rl.study.report import write_report


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("compare", help="say which settings are better, and how sure that is")
    text = "runs, or folders of runs; write all as NAME=DIR to choose the groups yourself"
    parser.add_argument("dirs", nargs="+", metavar="DIR", help=text)
    text = "return, length, success_rate, a logged info key, or a column of metrics.csv (default: the runs')"
    parser.add_argument("--metric", help=text)
    text = "whether lower is better (default: as the runs have it)"
    parser.add_argument("--minimize", action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument("--json", action="store_true", help="print every figure and run, as JSON")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="write a report, as one web page")
    clip = parser.add_argument_group("for the report's clip")
    clip.add_argument("--algo", metavar="MODULE:CLASS", help="the agent's class; needed again if it is your own")
    arguments.add_stored_env(clip)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    require(
        not args.out or args.out.suffix.lower() in (".html", ".htm"),
        f"the report is a web page: end {args.out} in .html",
    )
    named: dict[str, list[str]] = {}
    for word in args.dirs:
        # A name may hold = too, and so may a folder.
        cuts = [
            index for index, letter in enumerate(word) if letter == "=" and index and Path(word[index + 1 :]).is_dir()
        ]
        if cuts and not Path(word).exists():
            named.setdefault(word[: cuts[0]], []).append(word[cuts[0] + 1 :])
    require(
        sum(map(len, named.values())) in (0, len(args.dirs)),
        "write every folder as NAME=DIR, or none, and see that each exists",
    )
    comparison = compare(named or args.dirs, metric=args.metric, minimize=args.minimize)
    print(json.dumps(comparison.to_dict()) if args.json else comparison, file=args.results)
    if args.out:
        write_report(comparison, args.out, env=args.env, env_args=arguments.env_args(args), algo=args.algo)
        print(f"the report is in {args.out}", file=sys.stderr)
