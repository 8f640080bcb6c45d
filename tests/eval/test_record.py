import os
import subprocess
import sys
import tracemalloc

import imageio_ffmpeg
import numpy as np
import pytest

from rl.envs import ensure_vec_env
from rl.errors import UsageError
from rl.eval import record, rl_evaluate, rl_record
from tests.toys import Counter, counter, zero_actor


def showing(render, length=2):
    return counter(length, 1.0, "truncated", "rgb_array", render=render)


def read(path):
    reader = imageio_ffmpeg.read_frames(str(path.absolute()))
    about = next(reader)
    return about, np.array([np.frombuffer(frame, np.uint8).reshape(*about["size"][::-1], 3) for frame in reader], int)


@pytest.mark.parametrize(
    ("name", "encoding"), [("take:1.mp4", ("h264", "yuv420p")), ("-new/folder 100%d/video.GIF", ("gif", "bgra"))]
)
def test_episodes_follow_one_another(tmp_path, monkeypatch, name, encoding):
    monkeypatch.chdir(tmp_path)
    result = rl_record(Counter([2, 3], render_mode="rgb_array"), zero_actor, 2, name, "cpu", 10)
    about, frames = read(tmp_path / name)
    assert result == rl_evaluate(Counter([2, 3]), zero_actor, 2)
    assert frames.mean((1, 2, 3)) == pytest.approx([0, 40, 80, 0, 40, 80, 120], abs=3) and about["fps"] == 10
    assert (about["codec"].rstrip(","), about["pix_fmt"].partition("(")[0]) == encoding
    assert len(os.listdir((tmp_path / name).parent)) == 1


ORANGE = np.broadcast_to(np.array([255, 128, 0], np.uint8), (17, 201, 3))


@pytest.mark.parametrize(
    ("frame", "colour"),
    [
        (ORANGE[::-1], [255, 128, 0]),
        (ORANGE / 254.99, [255, 128, 0]),
        (ORANGE.astype(np.float32), [255, 128, 0]),
        (np.dstack([ORANGE, ORANGE[..., 0]]), [255, 128, 0]),
        (ORANGE[..., 1], [128, 128, 128]),
        ([ORANGE * 0, ORANGE], [255, 128, 0]),
    ],
    ids=["strided", "floats-to-1", "floats-to-255", "alpha", "grey", "list"],
)
def test_frames_of_odd_size_and_any_type(tmp_path, frame, colour):
    rl_record(showing(lambda self: frame), zero_actor, 1, tmp_path / "video.mp4")
    _, frames = read(tmp_path / "video.mp4")
    assert frames.shape == (3, 18, 202, 3) and frames[1, 6, 8] == pytest.approx(colour, abs=10)


@pytest.mark.parametrize(
    ("name", "shape", "zoom"), [("a.mp4", (10, 10), 40), ("a.gif", (7, 5), 58), ("a.mp4", (1, 210), 16)]
)
def test_tiny_frames_are_enlarged_with_sharp_pixels(tmp_path, name, shape, zoom):
    board = (np.indices(shape).sum(0) % 2 * 255).astype(np.uint8)
    rl_record(showing(lambda self: board, 1), zero_actor, 1, tmp_path / name)
    frame = read(tmp_path / name)[1][0, ..., 0]
    expected = np.kron(board, np.ones((zoom, zoom), int))
    assert frame.shape == expected.shape and np.abs(frame - expected).max() < 40


@pytest.mark.parametrize("workers", [0, 1])
def test_the_first_of_several_cartpoles_is_recorded_in_silence(tmp_path, monkeypatch, capfd, workers):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    env = ensure_vec_env("CartPole-v1", num_envs=2, workers=workers)
    result = rl_record(env, zero_actor, 1, tmp_path / "video.mp4", seed=0)
    env.close()
    assert "XDG_RUNTIME_DIR" not in capfd.readouterr().err and "XDG_RUNTIME_DIR" not in os.environ
    assert read(tmp_path / "video.mp4")[1].shape == (result["mean_length"] + 1, 400, 600, 3)


def test_imageios_ffmpeg_is_used_when_the_path_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    rl_record(Counter(render_mode="rgb_array"), zero_actor, 1, tmp_path / "video.mp4")
    assert len(read(tmp_path / "video.mp4")[1]) == 4


def test_memory_stays_flat(tmp_path):
    env = showing(lambda self: np.full((64, 64, 3), self.count % 256, np.uint8), length=1000)
    tracemalloc.start()
    try:
        rl_record(env, zero_actor, 1, tmp_path / "video.mp4")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000  # the frames take 12 MB


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for ffmpeg is a shell script")
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no encoder >&2; exit 3", r"exit status 3\): no encoder"),
        ('for last; do :; done; cat > "${last#file:}"; echo disk full >&2; exit 1', "disk full"),
        ("cat > /dev/null", "wrote no video"),
    ],
)
def test_a_failing_ffmpeg_leaves_the_old_video(tmp_path, monkeypatch, script, message):
    ffmpeg, video = tmp_path / "ffmpeg", tmp_path / "video.mp4"
    ffmpeg.write_text(f"#!/bin/sh\n{script}\n")
    ffmpeg.chmod(0o755)
    video.write_text("old")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(OSError, match=message):
        rl_record(showing(lambda self: np.zeros((200, 200, 3), np.uint8)), zero_actor, 1, video)
    assert sorted(os.listdir(tmp_path)) == ["ffmpeg", "video.mp4"] and video.read_text() == "old"


def test_an_interruption_leaves_no_file_and_no_process(tmp_path, monkeypatch):
    def actor(obs):
        raise KeyboardInterrupt

    started, start = [], subprocess.Popen
    monkeypatch.setattr(record.subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    with pytest.raises(KeyboardInterrupt):
        rl_record(Counter(render_mode="rgb_array"), actor, 1, tmp_path / "video.mp4")
    assert started and started[-1].returncode is not None and not os.listdir(tmp_path)


def not_implemented(self):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (Counter(), {}, "render_mode='rgb_array'"),
        (showing(lambda self: None), {}, "gives no frames"),
        (showing(lambda self: "X|O"), {}, "gives no frames"),
        (showing(not_implemented), {}, "gives no frames"),
        (showing(lambda self: np.zeros((8 + self.count, 8, 3))), {}, "must keep one size"),
        (showing(Counter.render), {"outfile": "video.txt"}, "end it in .mp4"),
        (showing(Counter.render), {"fps": 0}, "fps must be"),
    ],
)
def test_bad_calls_leave_nothing(tmp_path, monkeypatch, env, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        rl_record(env, zero_actor, 1, **{"outfile": "video.mp4", **changes})
    assert not os.listdir(tmp_path)


def test_no_episodes(tmp_path):
    assert rl_record(Counter, zero_actor, 0, tmp_path / "video.mp4") is None and not os.listdir(tmp_path)
