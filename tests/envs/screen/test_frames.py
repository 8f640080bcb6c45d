import contextlib
import dataclasses
import math
import sys
import threading
import time
from unittest import mock

import cv2
import numpy as np
import pytest

from examples.boss_fight.script import PROFILE
from rl.envs.screen import frames
from rl.envs.screen.profile_file import load_profile
from rl.errors import EnvError, UsageError
from tests.envs.screen.support import wait_until


def source(name, **changes):
    screen = dataclasses.replace(load_profile(PROFILE).screen, source=str(name), **changes)
    return contextlib.closing(frames.FrameSource(screen))


@pytest.mark.parametrize("as_url", [False, True])
def test_a_video_keeps_only_its_newest_frame_in_rgb_and_then_is_dead(tmp_path, as_url):
    if as_url and sys.platform == "win32":
        pytest.skip("ffmpeg takes no drive letter in a file:// URL")
    path = tmp_path / "clip.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 100, (32, 16))
    for red in range(0, 201, 50):
        writer.write(np.full((16, 32, 3), (0, 0, red), np.uint8))
    writer.release()
    with source(path.as_uri() if as_url else path) as video:
        wait_until(lambda: video.dead)
        np.testing.assert_allclose(video.frame_after(-math.inf)[8, 8], (200, 0, 0), atol=5)
        with pytest.raises(EnvError, match="clip.avi is dead .*no more frames"):
            video.frame_after(time.perf_counter())


def test_a_frame_from_before_the_moment_is_never_returned_and_latency_counts(monkeypatch):
    def captures(_):
        for moment in range(10):
            yield moment, np.full((2, 2, 3), moment, np.uint8)
            time.sleep(0.01)

    monkeypatch.setattr(frames, "_open", captures)
    with source("card", latency=3) as card:
        assert card.frame_after(5)[0, 0, 0] == 9


def test_a_source_that_hangs_is_dead_and_its_password_stays_out_of_the_error(monkeypatch):
    unplugged = threading.Event()

    def captures(_):
        yield 0, np.zeros((2, 2, 3), np.uint8)
        unplugged.wait()

    monkeypatch.setattr(frames, "_open", captures)
    with source("rtsp://me:secret@camera/live?key=secret", timeout=0.05) as stream:
        stream.frame_after(-1)
        with pytest.raises(EnvError, match=r"rtsp://camera/live is dead \(no new frame"):
            stream.frame_after(1)
        unplugged.set()


@pytest.mark.parametrize("name", ["absent.mp4", "9" * 20])
def test_a_missing_source_is_explained(name):
    with pytest.raises(UsageError, match="there is no frame source"):
        source(name)


@pytest.mark.parametrize("name", ["notes.mp4", "notes.png"])
def test_an_unreadable_file_is_the_users_mistake(tmp_path, name):
    (tmp_path / name).write_text("no pixels")
    with source(tmp_path / name) as video, pytest.raises(UsageError, match=f"{name} is no picture or video"):
        video.frame_after(0)


@pytest.mark.parametrize("name", ["José/画面.png", "José/clip.avi"])
def test_a_path_may_have_any_letters(tmp_path, name):
    pixels, plain = np.full((16, 32, 3), (0, 0, 200), np.uint8), tmp_path / f"plain{name[-4:]}"
    if name.endswith(".png"):
        cv2.imwrite(str(plain), pixels)
    else:
        writer = cv2.VideoWriter(str(plain), cv2.VideoWriter_fourcc(*"MJPG"), 100, (32, 16))
        writer.write(pixels)
        writer.release()
    (tmp_path / "José").mkdir()
    with source(plain.rename(tmp_path / name)) as file:
        np.testing.assert_allclose(file.frame_after(-math.inf)[8, 8], (200, 0, 0), atol=5)
        if name.endswith(".png"):
            assert file.frame_after(time.perf_counter()).shape == (16, 32, 3)  # a picture stays


@pytest.mark.parametrize(("platform", "size", "settings"), [("darwin", 256, 0), ("win32", 640, 2)])
def test_a_slow_capture_card_is_waited_for_and_macos_opens_it_on_our_thread(monkeypatch, platform, size, settings):
    card, threads = mock.Mock(), []
    card.get.return_value, card.read.side_effect = size, [(True, np.zeros((2, 2, 3), np.uint8)), (False, None)]
    card.isOpened = lambda: time.sleep(0.1) or True
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: threads.append(threading.current_thread()) or card)
    monkeypatch.setattr(frames, "_SECONDS_TO_OPEN", 0)
    monkeypatch.setattr(frames, "sys", mock.Mock(platform=platform))
    with source(0) as device:
        assert device.frame_after(-math.inf).shape == (2, 2, 3)
    assert (threads == [threading.current_thread()]) == (platform == "darwin") and card.set.call_count == settings
