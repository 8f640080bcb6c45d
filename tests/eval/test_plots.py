import json

import numpy as np
import pytest
from matplotlib.figure import Figure

from rl.errors import UsageError
from rl.eval.plots import draw_runs, plot_runs


def make_run(folder, rewards, *, algo="ppo", lr=1, world_size=1, **more):
    folder.mkdir(parents=True)
    rows = [f"{reward},10,{index + 1},{index % 2 or ''},text,\n" for index, reward in enumerate(rewards)]
    (folder / "monitor.csv").write_text('#{"t_start": 0}\nr,l,t,is_success,level,kills\n' + "".join(rows))
    if algo:
        run = {"algo": algo, "env": {"id": "X"}, "config": {"lr": lr}, "world_size": world_size}
        (folder / "run.json").write_text(json.dumps({**run, "seed": folder.name, **more}))
    return folder


def draw(runs, **options):
    axes = Figure().add_subplot()
    draw_runs(axes, runs, **options)
    return axes


def labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_one_run_over_steps_time_and_another_column(tmp_path):
    run = make_run(tmp_path / "a", [0, 2, 6], world_size=4)
    assert draw([run], window=2).lines[0].get_xydata().tolist() == [[40, 0], [80, 1], [120, 4]]
    assert draw([run / "monitor.csv"]).lines[0].get_xdata().tolist() == [40, 80, 120]
    assert draw([run], x="time").lines[0].get_xdata().tolist() == [1, 2, 3]
    assert draw([run], metric="is_success").lines[0].get_xydata().tolist() == [[40, 0], [80, 1], [120, 0]]


def test_a_folder_of_seeds_is_their_interquartile_mean_with_a_band(tmp_path):
    for seed, reward in enumerate([-100, 1, 3, 1000]):
        make_run(tmp_path / "sweep" / f"seed{seed}", [reward] * 3)
    axes = draw([tmp_path / "sweep"])
    assert labels(axes) == ["sweep (4 runs)"]
    (line,), (band,) = axes.lines, axes.collections
    np.testing.assert_allclose(line.get_ydata(), 2)
    heights = band.get_paths()[0].vertices[:, 1]
    assert -100 <= heights.min() < 2 < heights.max() <= 1000


def test_a_single_point_shows_its_interval(tmp_path):
    (band,) = draw([make_run(tmp_path / "a", [1]), make_run(tmp_path / "b", [3])]).collections
    assert band.get_linewidth()[0] > 0


def test_a_short_seed_does_not_hide_the_others(tmp_path):
    runs = [make_run(tmp_path / "a", [1] * 2), make_run(tmp_path / "b", [3] * 9)]
    assert [line.get_xdata()[-1] for line in draw(runs).lines] == [20, 90]
    assert draw(runs, x="time").lines[1].get_xydata()[0].tolist() == [2, 3]


def test_only_runs_with_equal_settings_are_merged(tmp_path):
    settings = {"a": {}, "b": {}, "c": {"lr": 2}, "d": {"algo": None}, "e": {"algo": None}}
    runs = [make_run(tmp_path / name, [1, 2], **options) for name, options in settings.items()]
    assert labels(draw([*runs, runs[0]])) == ["ppo X (2 runs)", "c", "d", "e"]
    assert labels(draw([tmp_path])) == ["ppo X (2 runs)", "c", f"{tmp_path.name} (2 runs)"]
    assert labels(draw({"all": runs, "one": runs[0]})) == ["all", "one"]


@pytest.mark.parametrize("change", [{"custom_class": "Mine"}, {"observation_space": {"shape": [9]}}, {"seed": "a"}])
def test_a_changed_algorithm_or_a_repeated_seed_is_not_another_seed(tmp_path, change):
    runs = [make_run(tmp_path / "a", [1]), make_run(tmp_path / "b", [2], **change)]
    assert labels(draw(runs)) == labels(draw(tmp_path)) == ["a", "b"]


def test_each_folder_of_seeds_is_a_curve(tmp_path):
    names = "before/seed0", "before/seed1", "later/seed2", "later/seed3", "single", "single/eval"
    runs = [make_run(tmp_path / name, [1]) for name in names]
    assert labels(draw(tmp_path))[:2] == ["before (2 runs)", "later (2 runs)"]
    assert len(labels(draw(tmp_path))) == 3
    assert labels(draw(runs[:4])) == [f"{runs[0]}, ... (2 runs)", f"{runs[2]}, ... (2 runs)"]


def test_a_column_of_the_metrics(tmp_path):
    run = make_run(tmp_path / "a", [], world_size=4)
    (run / "metrics.csv").write_text("steps,seconds,eval_reward,kl\n8,0.5,,x\n16,1.5,7,1\n24,2")
    assert draw(run, metric="eval_reward").lines[0].get_xydata().tolist() == [[16, 7]]
    assert draw(run, metric="eval_reward", x="time").lines[0].get_xydata().tolist() == [[1.5, 7]]
    for metric, message in ("eval_return", "did you mean 'eval_reward'"), ("kl", "line 2: kl is 'x'"):
        with pytest.raises(UsageError, match=message):
            draw(run, metric=metric)


def test_equal_names_are_told_apart(tmp_path):
    runs = [make_run(tmp_path / name / "run", [1], algo=name) for name in ("ppo", "dqn")]
    assert labels(draw(runs)) == [str(run) for run in runs]


def test_labels_stay_text_and_folders_are_made(tmp_path):
    out = tmp_path / "new" / "plot.svg"
    plot_runs({r"_$\nope$": make_run(tmp_path / "a", [1, 2])}, out, title=r"$\bad{$")
    assert r"_$\nope$" in out.read_text() and r"$\bad{$" in out.read_text()
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "step"}, "did you mean 'steps'"),
        ({"metric": "success"}, "did you mean 'is_success'"),
        ({"metric": "level"}, "holds text"),
        ({"metric": "kills"}, "blank in all episodes"),
        ({"window": 0}, "1 or more"),
        ({"window": 2.5}, "whole number"),
        ({"outfile": "plot.txt"}, "end it in .png"),
        ({"outfile": "a/run.json/plot.svg"}, "can't write"),
        ({"runs": []}, "nothing to plot"),
        ({"runs": ["missing"]}, "does not exist"),
        ({"runs": ["empty"]}, "no finished episode"),
        ({"runs": ["damaged"]}, "run.json does not describe a run"),
    ],
)
def test_bad_input_leaves_no_file(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "a", [1])
    make_run(tmp_path / "empty", [])
    (make_run(tmp_path / "damaged", [1]) / "run.json").write_text('{"algo"')
    with pytest.raises(UsageError, match=message):
        plot_runs(**{"runs": ["a"], "outfile": "plot.png", **options})
    assert not list(tmp_path.rglob("*plot*"))
