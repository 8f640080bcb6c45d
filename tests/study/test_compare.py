import base64
import html.parser
import json
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rl
from tests.run.support import TINY_PPO, WALK, same_weights
from tests.study.support import FIXTURES, write_runs

LOW, HIGH = [1, 2, 3, 4, 5], [6, 7, 8, 9, 100]


def test_groups_are_named_by_what_differs_and_ranked(command):
    write_runs("a", LOW, lr=0.1)
    write_runs("b", HIGH[:3], lr=0.2)
    write_runs("elsewhere/b", HIGH[3:], lr=0.2, first_seed=3, workers=2)
    result = json.loads(command("compare", ".", "--json").out)
    ((groups, (pair,)),) = [(ranking["groups"], ranking["pairs"]) for ranking in result["rankings"]]
    assert [(own["name"], own["runs"], own["iqm"]) for own in groups] == [("ppo lr=0.2", 5, 8), ("ppo lr=0.1", 5, 3)]
    assert (pair["probability"], pair["p_value"]) == (1, pytest.approx(2 / 252))
    assert command("compare", ".").out.splitlines()[-1].startswith("ppo lr=0.2 is better than ppo lr=0.1")


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (LOW[:3], HIGH[:3], "too few seeds to tell .* takes 4 in each group"),
        ([1, 3, 5, 7, 9], [2, 4, 6, 8, 10], "can't tell"),
        ([500] * 5, [500] * 5, "can't tell"),
    ],
)
def test_chance_is_not_called_a_difference(first, second, words):
    write_runs("a", first)
    write_runs("b", second)  # the same settings and seeds, as after a change of code
    comparison = rl.compare(["a", "b"])
    assert {*comparison.groups} == {"ppo in a", "ppo in b"} and len(comparison.scores) == 2 * len(first)
    assert re.search(words, comparison.verdict)


def test_the_runs_metric_and_direction_are_the_default(mistake):
    train = {"metric": "sum:profit", "minimize": True}
    write_runs("a", LOW, train=train, gamma=0.5)
    write_runs("b", HIGH, train=train)
    assert (best := rl.compare(".").rankings[0].groups[0]).name == "ppo gamma=0.92" and best.iqm == -8
    assert rl.compare(".", minimize=False).verdict.startswith("ppo gamma=0.5 is better")
    assert rl.compare(".", metric="return").verdict.startswith("ppo gamma=0.92 is better")
    assert "choose from return, sum:profit" in mistake("compare", ".", "--metric", "profit")
    write_runs("c", LOW, gamma=0.1)
    assert "choose one with --metric" in mistake("compare", ".")


def test_environments_are_scaled_and_their_presets_are_one_group():
    for env, scale, preset in ("A-v0", 1, 0.1), ("B-v0", 1000, 0.2):
        write_runs(f"{env}/preset", [0, scale, 2 * scale], env, asked={}, lr=preset)
        write_runs(f"{env}/mine", [3 * scale, 3 * scale, 4 * scale], env, asked={"lr": 0.5}, lr=0.5)
    overall, *each = rl.compare(".").rankings
    assert [(own.name, own.iqm) for own in overall.groups] == [("ppo lr=0.5", 0.8125), ("ppo lr=preset", 0.25)]
    assert [ranking.pairs[0].outcome for ranking in (overall, *each)] == ["better", "too few seeds", "too few seeds"]


def test_a_name_has_three_settings_and_any_that_are_needed():
    many = {"lr": 0.5, "gamma": 0.5, "rollout_length": 5, "lambda_": 0.5}
    for folder, settings in {"a": {}, "b": many, "c": many | {"epochs": 5}}.items():
        write_runs(folder, [1], **settings)
    assert [*rl.compare(".").groups][-1] == "ppo lr=0.5 gamma=0.5 rollout_length=5 epochs=5"


def test_an_environments_arguments_are_settings_if_nothing_else_differs():
    write_runs("a", LOW, args={"g": 1})
    write_runs("b", HIGH, args={"g": 2})
    comparison = rl.compare(".")
    assert comparison.verdict.startswith("ppo g=2 is better than ppo g=1") and "means the same" in comparison.notes[0]


def test_copies_unfinished_runs_and_stale_evaluations_are_left_out(command):
    write_runs("a", LOW)
    shutil.copytree("a/seed0", "backup")
    run = json.loads(Path("a/seed4/run.json").read_text())
    Path("a/seed4/run.json").write_text(json.dumps(run | {"steps": 128}))
    comparison = rl.compare(".")
    assert sorted(comparison.scores.values()) == LOW[:4] and "seed4" in comparison.notes[0]
    assert "backup" in comparison.notes[1]
    assert "x=1 " in command("compare", "x=1=a", "y=backup").out


def test_extra_steps_and_unknown_environments_are_noted():
    write_runs("a", LOW)
    Path("a/seed0/evaluation.json").write_text('{"steps": 128, "mean_reward": 9}')
    for path in Path("a").glob("*/run.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"env": None}))
    steps, env = rl.compare("a").notes
    assert "took from 64 to 128 steps" in steps and "don't record which" in env


def test_runs_of_every_format_are_compared(command):
    result = json.loads(command("compare", *FIXTURES.glob("format-*"), "--json").out)
    scores = {Path(run["path"]).name: run["score"] for run in result["runs"]}
    assert len(scores) == len([*FIXTURES.glob("format-*")]) and scores["format-1-ppo"] == -60.13558


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_the_report():
    name = '</td><script>"$\\x{" & 電\n$(id)'
    write_runs("a", LOW, env="<b>env</b>", args={"<i>": "'; rm"})
    write_runs("b", HIGH, env="<b>env</b>", args={"<i>": "'; rm"}, lr=0.5)
    rl.study.write_report(rl.compare({name: "a", "other": "b"}), "report.html")
    page = Page("report.html")
    assert not {"script", "b", "i"} & page.tags and name in page.text and "There is no clip" in page.text
    pictures = [ElementTree.fromstring(base64.b64decode(source.partition(",")[2])) for source in page.sources]
    assert len(pictures) == 2 and '<script>"$\\x{" & 電' in "".join(pictures[0].itertext())
    words = shlex.split(page.text[page.text.index("rl train ") : page.text.index("--no-minimize")])
    assert {"<b>env</b>", "<i>='; rm", f"{name}=again/1"} <= {*words}


def test_the_report_has_a_clip_and_its_command_repeats_the_run(command, monkeypatch):
    command("train", "ppo", WALK, *TINY_PPO, "--steps", 32, "--seed", 3, "--env-arg", "length=5", "--out", "run")
    command("compare", "run", "--out", "report.html", "--env", WALK, "--env-arg", "length=5")
    page = Page("report.html")
    assert all(source.startswith("data:") for source in page.sources) and page.sources[-1].startswith("data:video/mp4")
    words = shlex.split(page.text[page.text.index("rl train") :].splitlines()[0])
    command(*(word.replace("--seeds", "--seed") for word in words[1:]))
    assert same_weights("run", "again/1")
