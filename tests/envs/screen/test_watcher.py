"""The host watching a person play."""

import dataclasses

import pytest

from examples.boss_fight.script import LEFT, PROFILE, STRIKE, WAIT
from examples.boss_fight.stage import running_host
from rl.envs.screen import ScreenEnv
from rl.envs.screen.game import GameProcess
from rl.envs.screen.keys import Keys
from rl.envs.screen.profile_file import load_profile
from rl.envs.screen.watcher import ActionMatcher, Watcher
from tests.envs.screen.support import RecordingKeyboard, edited_profile, needs, needs_desktop, wait_until


@pytest.mark.parametrize(
    ("profile", "keys", "actions"),
    [
        (PROFILE, ["", "space", "space", "a", "a", "d", ""], "wait strike strike left left right wait"),
        (
            "elden-ring",
            ["", "w", "w 4", "w shift 4", "w a", "w", "w", "space"],
            "stop forward attack strong_attack left stop forward stop",
        ),
    ],
)
def test_the_actions_are_those_that_would_press_the_same_keys(profile, keys, actions):
    matcher = ActionMatcher(load_profile(profile).actions)
    assert " ".join(matcher.match({*down.split()}) for down in keys) == actions


class Desk:
    def __init__(self, silence=1000):
        profile = load_profile(PROFILE)
        self.profile = dataclasses.replace(profile, game=dataclasses.replace(profile.game, command=(), silence=silence))
        self.down, self.asked_for, self.looks, self.has_focus = set(), None, 0, True
        self.watcher = Watcher(self.profile, lambda: self.has_focus, self.make_reader)

    def make_reader(self, keys):
        self.asked_for = keys
        return self.read

    def read(self):
        self.looks += 1
        return set(self.down)

    def hold_for_a_moment(self, *keys):
        self.down, seen = set(keys), self.looks
        wait_until(lambda: self.looks > seen + 1)


def test_a_tap_between_two_reports_counts_once_and_typing_elsewhere_never():
    desk = Desk()
    assert desk.watcher.report() == "wait" and desk.asked_for == ["a", "d", "space"]
    desk.hold_for_a_moment("space")
    desk.hold_for_a_moment()
    assert [desk.watcher.report(), desk.watcher.report()] == ["strike", "wait"]
    desk.has_focus = False
    desk.hold_for_a_moment("a")
    assert desk.watcher.report() == "wait"
    desk.watcher.stop()


def test_it_stops_listening_when_the_client_falls_silent(capsys):
    desk = Desk(silence=0.02)
    desk.watcher.report()
    wait_until(lambda: not desk.watcher.is_listening)
    desk.watcher.stop()  # waits for its last line
    assert [line.split(":")[0] for line in capsys.readouterr().err.splitlines()] == ["Recording", "Not recording"]


@needs("flask")
def test_it_listens_only_behind_the_token_and_only_between_watch_commands():
    from rl.envs.screen.api import make_app

    desk, keyboard = Desk(), RecordingKeyboard()
    game = GameProcess(desk.profile.game, None, print)
    http = make_app(desk.profile, "token", Keys(keyboard, 1000, game.focus), game, desk.watcher).test_client()
    session = http.post("/session", headers={"Authorization": "Bearer token"}).json["session"]

    def send(number, do, token="token"):
        body = {"session": session, "number": number, "do": do, "name": ""}
        return http.post("/command", json=body, headers={"Authorization": f"Bearer {token}"})

    desk.down = {"a"}
    assert send(1, "watch", token="wrong").status_code == 401 and "action" not in send(1, "status").json
    assert desk.looks == 0
    assert send(2, "watch").json["action"] == "left" and desk.watcher.is_listening
    desk.down = {"d"}
    assert [send(number, "watch").json["action"] for number in (2, 3)] == ["left", "right"]  # a retry, then a new one
    assert "action" not in send(4, "release").json and not desk.watcher.is_listening and not keyboard.events


@needs_desktop[0]
@needs_desktop[1]
def test_real_keys_are_reported_with_the_step_that_they_were_held_in(desktop, tmp_path):
    from rl.envs.screen.keyboard import Keyboard

    patient = (
        ("[game]", f"[game]\nsilence = 100\ndirectory = '{PROFILE.parent}'"),
        ("max_seconds = 20", "max_seconds = 200"),
    )
    profile = edited_profile(tmp_path, *patient, ('death = "player <= 0"\n', ""), ("patience = 20", "patience = 200"))
    with running_host(profile) as (_, url), ScreenEnv(profile, host=url) as env:
        keyboard, played = Keyboard(), []
        env.watch_player()
        env.reset()
        for key in "a", "space", "q":
            keyboard.press(key)
            played.append(env.step(LEFT)[4]["played_action"])
            keyboard.release(key)
    assert played == [LEFT, STRIKE, WAIT]
