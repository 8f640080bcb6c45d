"""Decides which runs are seeds of one group, and names the groups by the settings that differ."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from rl.run.flags import setting_text
from rl.study.runs import Run

ALWAYS_NAMED = 3  # settings
Groups: TypeAlias = dict[str, dict[str, list[Run]]]
"""The runs, by their group's name and then their environment's."""


def group_runs(runs: Sequence[Run]) -> Groups:
    """An environment's arguments make another environment, unless no two groups would then share one."""
    apart = _by_settings(runs, env_name, lambda run: run.settings)
    envs = [env for group in apart.values() for env in group]
    if len({*envs}) < len(envs):
        return apart
    return _by_settings(runs, lambda run: run.task[0], lambda run: run.settings | run.task[1])


def named_groups(runs: Mapping[str, Sequence[Run]]) -> Groups:
    apart = {name: _split(own, env_name) for name, own in runs.items()}
    if len(apart) < 2 or set.intersection(*map(set, apart.values())):
        return apart
    return {name: _split(own, lambda run: run.task[0]) for name, own in runs.items()}


def env_name(run: Run) -> str:
    name, args = run.task
    return f"{name} ({', '.join(f'{key}={_text(args[key])}' for key in sorted(args))})" if args else name


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({_key(each.get(name)) for each in settings}) > 1]


def _by_settings(runs: Sequence[Run], env_of: Callable[[Run], str], settings_of: Callable[[Run], Any]) -> Groups:
    """Presets differ between algorithms and environments, so only what differs for one of each names a group."""
    families = _split(runs, lambda run: (env_of(run), run.settings["algo"]))
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for (_, algo), family in families.items():
        names[algo] |= dict.fromkeys(_enough_to_tell_apart([settings_of(run) for run in family]))
    has_several_envs = len({env for env, _ in families}) > 1
    groups: Groups = defaultdict(dict)
    for (env, algo), family in families.items():
        cells = list(_split(family, lambda run: _key(settings_of(run))).values())
        by_value = [_name(algo, names[algo], settings_of(cell[0]), cell, False) for cell in cells]
        by_preset = [_name(algo, names[algo], settings_of(cell[0]), cell, has_several_envs) for cell in cells]
        for name, cell in zip(by_preset if len({*by_preset}) == len(cells) else by_value, cells, strict=True):
            for folder, part in _apart_if_seeds_repeat(cell).items():
                groups[f"{name} in {folder}" if folder else name].setdefault(env, []).extend(part)
    return dict(groups)


def _enough_to_tell_apart(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The first few names that differ, and of the rest only those that are needed."""

    def kinds(names: list[str]) -> int:
        return len({_key([each.get(name) for name in names]) for each in settings})

    chosen: list[str] = []
    for name in differing(settings):
        chosen += [name] * (len(chosen) < ALWAYS_NAMED or kinds([*chosen, name]) > kinds(chosen))
    return chosen


def _name(algo: str, names: Iterable[str], settings: Mapping[str, Any], runs: list[Run], says_preset: bool) -> str:
    def text(name: str) -> str:
        is_preset = name in runs[0].stored["config"] and any(
            name not in run.stored.get("asked", [name]) for run in runs
        )
        return "preset" if says_preset and is_preset else _text(settings.get(name))

    return " ".join([algo, *(f"{name.rstrip('_')}={text(name)}" for name in names)])


def _apart_if_seeds_repeat(runs: list[Run]) -> dict[str, list[Run]]:
    """Such runs are no independent samples, and probably differ in code, which run.json can't show."""

    def are_independent(part: list[Run]) -> bool:
        seeds = [run.seed for run in part if run.seed is not None]
        return len({*seeds}) == len(seeds)

    if are_independent(runs):
        return {"": runs}
    parts: dict[str, list[Run]] = {}
    for folder, part in _split(runs, lambda run: str(run.path.parent)).items():
        parts |= {folder: part} if are_independent(part) else {str(run.path): [run] for run in part}
    return parts


def _split(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> dict[Any, list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return dict(parts)


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _text(value: Any) -> str:
    return (
        ",".join(map(_text, value))
        if isinstance(value, list)
        else _key(value)
        if isinstance(value, dict)
        else setting_text(value)
    )
