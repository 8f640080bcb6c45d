"""`rl train --slurm` and `rl resume --slurm`."""

import argparse

from rl.cli import continuing, seeds, sequences, training
from rl.common.validation import require
from rl.run.config_file import read_config
from rl.run.run_folder import RUN_FILE, require_unused, seed_folders
from rl.study.seeds import Training


def on_slurm(args: argparse.Namespace) -> int:
    """A new run is not laid out here: its job chooses the device and the threads, on the node that it gets."""
    if args.run is sequences.sequence:
        require(args.seeds, "--slurm runs a sequence's --seeds: give those")
    elif args.run is sequences.resume:
        require(seed_folders(args.dir), "--slurm resumes seeds: for one run, give rl train --resume --slurm")
    if args.run is not training.train or args.help:
        return int(args.run(args))
    require(args.argv[1:3] == [args.algo, args.env], "give an algorithm and an environment, and then any flags")
    require(args.out, "--slurm needs a folder that all nodes see: give --out")
    require(not args.seeds or len({*args.seeds}) == len(args.seeds), "--seeds has the same seed twice")
    if not args.resume or (args.seeds and (args.out / RUN_FILE).exists()):
        require_unused(args.out)
    settings, file = continuing.asked_settings(args), read_config(args.config, None)
    del settings["algo"], settings["env"]
    settings |= {
        name: value for name in ("steps", "device", "threads") if (value := vars(args)[name] or file.run.get(name))
    }
    run = Training(args.algo, args.env, settings.pop("args"), settings)
    seed = file.run.get("seed", 0) if args.seed is None else args.seed
    folders = {args.out / f"seed{seed}": seed for seed in args.seeds} if args.seeds else {args.out: seed}
    return seeds.run_commands({each: run.command(seed, each, None) for each, seed in folders.items()}, args, args.out)
