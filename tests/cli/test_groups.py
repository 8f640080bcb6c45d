"""The commands on a game with groups."""

import json

import pytest
import torch
from matplotlib.figure import Figure

import rl
from rl.cli import main
from rl.envs import read_episodes
from rl.eval.curves import read_metrics
from rl.eval.plots import draw_runs
from tests.eval.test_record import read

DUEL, CAT = "tests.agent.test_groups:Duel", "tests.agent.test_groups:perfect_cat"
SMALL = "--num-envs 2 --rollout-length 6 --epochs 1 --hidden 8 --eval-period 72 --eval-episodes 2 --log-period 36"


def train(out, steps, *flags):
    return main(["train", "ppo", DUEL, "--steps", str(steps), "--out", str(out), *SMALL.split(), *flags])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups") / "run"
    assert train(folder, 144, "--central-critic", "--info-keys", "sum:hit") == 0
    return folder


def columns(folder):
    table = read_metrics(folder / "metrics.csv")
    return {name: repr(table.numbers(name)) for name in table.columns if "second" not in name and "time_" not in name}


def test_the_logs_and_the_best_keep_the_groups_apart(run):
    table, episodes = read_metrics(run / "metrics.csv"), read_episodes(run)
    assert not {"episode_reward", "eval_reward", "eval_team_reward", "actor_loss"} & {*table.columns}
    for name in "cat", "mouse":
        own = episodes.rewards[episodes.extras["group"] == name]
        assert table.numbers(f"{name}/episode_reward")[-1] == pytest.approx(own[-20:].mean())
        best = json.loads((run / "best" / name / "checkpoint.json").read_text())
        assert best["score"] == max(table.numbers(f"{name}/eval_reward")[1::2])
    assert table.numbers("cat/eval_info_sum:hit")[-1] == table.numbers("cat/eval_reward")[-1]


def test_each_group_has_its_curve(run):
    axes = Figure().add_subplot()
    draw_runs(axes, run, window=1)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["run: cat", "run: mouse"]
    cat, mouse = (line.get_ydata() for line in axes.lines)
    assert (len(cat), len(mouse)) == (24, 12) and cat.max() <= 4 < mouse.max()
    for metric, count in ("eval_reward", 2), ("mouse/entropy", 1):
        draw_runs(axes := Figure().add_subplot(), run, metric=metric)
        assert len(axes.lines) == count


def test_runs_are_compared_by_one_groups_return(run, capfd):
    assert main(["compare", str(run)]) == 2 and "cat/eval_reward" in capfd.readouterr().err
    assert main(["compare", str(run), "--metric", "cat/eval_reward"]) == 0
    score = json.loads((run / "evaluation.json").read_text())["groups"]["cat"]["mean_reward"]
    assert f"cat/eval_reward {score:.2f}" in capfd.readouterr().out


def test_a_resume_gives_the_same_run(run, tmp_path, capfd):
    assert train(tmp_path, 72, "--central-critic", "--info-keys", "sum:hit") == 0
    assert main(["resume", str(tmp_path), "--steps", "144", "--env", DUEL]) == 0
    assert "not exact" not in capfd.readouterr().err and columns(tmp_path) == columns(run)
    torch.testing.assert_close(*(rl.load_policy(each).state_dict() for each in (run, tmp_path)), rtol=0, atol=0)


def test_evaluating_recording_and_exporting(run, tmp_path, capfd):
    assert main(["eval", str(run / "best" / "mouse"), "--env", DUEL, "--player", f"cat={CAT}"]) == 0
    assert "cat: mean return per agent 4.00 +/- 0.00 over 20 episodes, team return 8.00" in capfd.readouterr().out
    assert main(["record", str(run), str(tmp_path / "duel.mp4"), "--env", DUEL]) == 0
    assert len(read(tmp_path / "duel.mp4")[1]) == 5
    assert main(["export", str(run), str(tmp_path / "policy.pt2")]) == 0
    obs = torch.tensor([[0.0], [1.0]])
    assert torch.equal(torch.export.load(tmp_path / "policy.cat.pt2").module()(obs), rl.load_policy(run)["cat"](obs)[0])
    assert (tmp_path / "policy.mouse.pt2").exists()


@pytest.mark.parametrize("is_saved", [True, False])
def test_training_against_a_player(run, is_saved, tmp_path, capfd):
    player = ["--player", f"cat={run if is_saved else CAT}"]
    assert train(tmp_path, 36, *player) == 0
    resume = ["resume", str(tmp_path), "--steps", "72", "--env", DUEL]
    if not is_saved:
        assert main(resume) == 2 and "--player cat=MODULE:FUNCTION" in capfd.readouterr().err
    assert main(resume + player * (not is_saved)) == 0
    assert [path.name for path in (tmp_path / "best").iterdir()] == ["mouse"] and "cat/lr" not in columns(tmp_path)
    if is_saved:
        torch.testing.assert_close(*(rl.load_policy(each)["cat"].state_dict() for each in (run, tmp_path)))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train sac Pendulum-v1 --central-critic", "sac has no setting --central-critic: it is for ppo, a2c"),
        ("train ppo CartPole-v1 --player a={run}", "needs groups"),
        ("train ppo {env} --player dog={run}", "no group 'dog'"),
        ("train ppo {env} --player cat", "GROUP=RUN"),
        ("train ppo {env} --background", "turn off background"),
        ("train ppo {env} --init {run}", "--player"),
        ("eval {run}/best", "each group's best: name one"),
    ],
)
def test_refusals(run, command, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main([word.format(run=run, env=DUEL) for word in command.split()]) == 2
    assert message in capfd.readouterr().err and not list(tmp_path.iterdir())


def test_a_run_can_be_judged_by_one_groups_return(run, tmp_path, capfd):
    flags = "--central-critic", "--info-keys", "sum:hit", "--metric"
    assert train(tmp_path, 144, *flags, "dog/eval_reward") == 2 and "cat/eval_reward or" in capfd.readouterr().err
    assert train(tmp_path, 144, *flags, "cat/eval_reward") == 0 and columns(tmp_path) == columns(run)
    for name in "cat", "mouse":  # best/ still goes by each group's own
        first, second = (json.loads((own / "best" / name / "checkpoint.json").read_text()) for own in (run, tmp_path))
        assert first["score"] == second["score"]
    assert rl.compare(tmp_path).metric == "cat/eval_reward"
