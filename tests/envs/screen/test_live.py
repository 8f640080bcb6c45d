"""The example game under Xvfb, with real key events, capture and Tesseract."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import time

import pytest
import requests

from examples.boss_fight.script import LEFT, PROFILE, scripted_action
from examples.boss_fight.stage import running_host
from rl.envs.screen import ScreenEnv
from rl.envs.screen.frames import FrameSource
from rl.envs.screen.profile_file import load_profile
from rl.errors import EnvError, UsageError
from tests.envs.screen.support import edited_profile, game_of, has_ended, keys_down, needs_desktop, wait_until

pytestmark = [*needs_desktop, pytest.mark.usefixtures("desktop"), pytest.mark.filterwarnings("ignore:at .*, ")]


def hold_left(env):
    def is_held():
        if "outcome" in env.step(LEFT)[4]:  # the game doesn't wait for a test that was starved of CPU
            env.reset()
        return keys_down() == {"a"}

    env.reset()
    wait_until(is_held)


def finish(env, choose):
    obs, info = env.step(LEFT)[::4]
    while "outcome" not in info:
        obs, info = env.step(choose(obs))[::4]
    return info


def test_the_script_wins_though_another_window_took_the_focus():
    from Xlib import X
    from Xlib.display import Display

    with running_host(PROFILE) as (_, url), ScreenEnv(PROFILE, host=url) as env:
        assert env.reset()[1]["readings"]["boss_name"]
        with contextlib.closing(Display()) as display:
            other = display.screen().root.create_window(280, 280, 30, 30, 0, 0, event_mask=X.KeyPressMask)
            other.set_wm_name("notes on the plain-rl boss fight")
            other.map()
            other.set_input_focus(X.RevertToParent, X.CurrentTime)
            display.sync()
            info = finish(env, scripted_action)
            for _ in range(5):  # a fight is lost if the test is starved of CPU, and never won without the keys
                if info["is_success"]:
                    break
                env.reset()
                info = finish(env, scripted_action)
            display.sync()
            events = [display.next_event().type for _ in range(display.pending_events())]
        assert X.KeyPress not in events
        assert info["is_success"] and info["readings"]["boss"] == 0 < info["readings"]["player"]
        assert not keys_down()


def test_play_goes_on_after_the_host_is_killed_and_started_again():
    with contextlib.ExitStack() as stack:
        host, url = stack.enter_context(running_host(PROFILE))
        env = stack.enter_context(ScreenEnv(PROFILE, host=url))
        hold_left(env)
        game = game_of(host)
        host.kill()
        wait_until(lambda: not keys_down() and has_ended(game))
        assert finish(env, lambda _: LEFT)["outcome"] == "interrupted"

        host, _ = stack.enter_context(running_host(PROFILE, int(url.rsplit(":", 1)[1])))
        hold_left(env)
        game = game_of(host)
        host.terminate()
        assert host.wait(60) == 0
        assert not keys_down() and has_ended(game)


def test_play_goes_on_after_the_game_is_killed_or_frozen(tmp_path):
    impatient = edited_profile(tmp_path, ('when = "loading", seconds = 10', 'when = "boss_name", seconds = 1'))
    with running_host(PROFILE) as (host, url), ScreenEnv(PROFILE, host=url) as env:
        hold_left(env)
        killed = game_of(host)
        killed.kill()
        wait_until(lambda: has_ended(killed))
        assert finish(env, lambda _: LEFT)["outcome"] == "interrupted"
        assert not keys_down()
        hold_left(env)
        frozen = game_of(host)
        frozen.send_signal(signal.SIGSTOP)
        with ScreenEnv(impatient, host=url) as second:
            assert second.reset()[1]["readings"]["boss"] == 1
        assert has_ended(frozen) and game_of(host) not in (killed, frozen)


def test_keys_come_up_after_the_client_is_killed():
    code = (
        "import sys; from rl.envs.screen import ScreenEnv; env = ScreenEnv(sys.argv[1], host=sys.argv[2])\n"
        f"while env.reset():\n  while 'outcome' not in env.step({LEFT})[4]: pass"
    )
    with running_host(PROFILE) as (host, url):
        with subprocess.Popen([sys.executable, "-c", code, PROFILE, url]) as client:
            try:
                wait_until(lambda: keys_down() == {"a"})
            finally:
                client.kill()
        wait_until(lambda: not keys_down())
        assert host.poll() is None and not has_ended(game_of(host))


def test_the_real_server_refuses_bad_requests():
    right = {"Authorization": f"Bearer {os.environ['RL_HOST_TOKEN']}"}
    with running_host(PROFILE) as (_, url), requests.Session() as http:
        assert url.startswith("http://127.0.0.1:")
        http.trust_env = False
        session = http.post(f"{url}/session", headers=right, timeout=20).json()["session"]

        def status(headers, name):
            body = {"session": session, "number": 1, "do": "action", "name": name}
            return http.post(f"{url}/command", headers=headers, json=body, timeout=20).status_code

        assert status({}, "left") == status({"Authorization": "Bearer wrong"}, "left") == 401
        assert status(right, "fly") == 404
        assert status(right, "left" * 300) == 413
        assert status(right, "left") == 200
        assert not keys_down()  # there is no game to get the key


def test_a_wrong_area_and_a_desktop_that_dies_are_errors(desktop):
    def source(name):
        return contextlib.closing(FrameSource(dataclasses.replace(load_profile(PROFILE).screen, source=name)))

    wrong = {"desktop:300x300+100+0": "within 320x320", "desktop:2": "no monitor 2", "desktop:0": "no monitor 0"}
    for name, message in wrong.items():
        with source(name) as frames, pytest.raises(UsageError, match=message):
            frames.frame_after(0)
    with source("desktop") as frames:
        assert frames.frame_after(0).shape == (320, 320, 3)
        desktop.terminate()
        desktop.wait()
        with pytest.raises(EnvError, match="desktop is dead"):
            frames.frame_after(time.perf_counter())
