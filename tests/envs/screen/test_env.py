"""The environment's logic, against a stand-in for the host, the screen and Tesseract."""

import threading
import time

import gymnasium as gym
import numpy as np
import pytest

from examples.boss_fight.script import LEFT, STRIKE, WAIT
from rl.envs.screen import ScreenEnv
from rl.envs.screen.client import HostLost, Status
from rl.errors import EnvError, UsageError
from tests.envs.screen.support import edited_profile

BANNERS = ["Ember Golem", "Loading", "Press Enter", "Connection lost"]
pytestmark = pytest.mark.filterwarnings("ignore:at .*, (restarting|the episode was cut short)")


class FakeGame:
    dead = False

    def __init__(self):
        self.log = []
        self.running, self.reachable = False, True
        self.banner, self.after_launch, self.after_leaving = "Loading", "Press Enter", "Press Enter"
        self.boss = self.player = 200
        self.acted_at = self.wanted_after = 0
        self.before_frame = self.before_ocr = lambda: None

    def connect(self):
        if not self.reachable:
            raise HostLost("no answer")

    def send(self, do, name=""):
        self.connect()
        if do != "status":
            self.log.append(name or do)
        if do == "restart":
            self.running, self.banner = True, self.after_launch
        elif name == "start":
            self.banner, self.boss, self.player = "Ember Golem", 200, 200
        elif do == "sequence":
            self.banner = self.after_leaving
        elif name == "strike":
            self.boss -= 4
            self.acted_at = time.perf_counter()
        return Status(self.running, focused=True, playing=False, cut_short=False)

    def release_if_possible(self):
        self.log.append("release")

    def close(self):
        pass

    def frame_after(self, moment):
        self.before_frame()
        self.wanted_after = moment
        frame = np.zeros((256, 256, 3), np.uint8)
        if self.running:
            frame[4:18] = 10 * (1 + BANNERS.index(self.banner))
            frame[36:46, 28 : 28 + self.boss] = (255, 220, 0)
            frame[236:246, 28 : 28 + self.player] = (230, 30, 30)
        return frame

    def ocr(self, image, *args, **kwargs):
        self.before_ocr()
        return BANNERS[image[0, 0] // 10 - 1]


@pytest.fixture
def game(monkeypatch):
    game = FakeGame()
    monkeypatch.setattr("rl.envs.screen.env.HostClient", lambda *_: game)
    monkeypatch.setattr("rl.envs.screen.env.FrameSource", lambda *_: game)
    monkeypatch.setattr("rl.envs.screen.readings._prepare_tesseract", lambda _: None)
    monkeypatch.setattr("pytesseract.image_to_string", game.ocr)
    return game


@pytest.fixture
def make(game, tmp_path):
    def make(*edits, kind=ScreenEnv):
        quick = [("rate = 15", "rate = 200"), ("[bars]", "[ocr]\nperiod = 0\n[bars]")]
        env = kind(edited_profile(tmp_path, *quick, *edits))
        env.reset()
        game.log.clear()
        return env

    return make


def test_nothing_happens_before_reset(game, tmp_path):
    profile = edited_profile(tmp_path, ("[64, 64]", "[48, 32]"))
    env = gym.make("ScreenGame-v0", profile=str(profile), render_mode="rgb_array")
    assert game.log == [] and env.metadata["live"] is True
    with pytest.raises(UsageError, match="call reset"):
        env.unwrapped.step(0)
    obs, _ = env.reset()
    assert game.log == ["restart", "start"]
    assert obs.shape == (32, 48, 3) and obs in env.observation_space
    assert env.render()[240, 100].tolist() == [230, 30, 30]
    for action in (-1, 4, 0.5):
        with pytest.raises(UsageError, match="from 0 to 3"):
            env.unwrapped.step(action)


def test_a_step_sees_and_is_paid_for_its_own_action(game, make):
    env = make()
    _, reward, terminated, truncated, info = env.step(np.int64(STRIKE))
    assert game.wanted_after >= game.acted_at > 0
    assert (reward, terminated, truncated) == (pytest.approx(15 * 0.02), False, False)
    assert info.keys() == {"readings", "late", "missed_deadlines"}
    assert env.step(WAIT)[1] == 0


def test_what_happens_while_the_start_is_read_is_seen_by_reset_and_not_paid_to_the_first_action(game, tmp_path):
    game.before_ocr = lambda: setattr(game, "player", 100)
    env = ScreenEnv(edited_profile(tmp_path))
    obs, info = env.reset()
    assert info["readings"]["player"] == 0.5 and not obs[60, 50].any()
    assert env.step(WAIT)[1] == 0


def test_lateness_is_counted_within_an_episode(make):
    env = make()
    time.sleep(0.05)
    info = env.step(WAIT)[4]
    assert info["late"] > 0.04 and info["missed_deadlines"] == 1
    env.reset()
    info = env.step(WAIT)[4]
    assert info["missed_deadlines"] == (info["late"] > 0)


@pytest.mark.parametrize(
    ("empty", "outcome", "reward", "way_out"),
    [("boss", "win", 1, "after_win"), ("player", "death", -1, "after_death"), ("", "timeout", 0, "leave")],
)
def test_each_ending_lets_go_of_the_keys_and_has_its_own_way_out(game, make, empty, outcome, reward, way_out):
    env = make(("max_seconds = 20", "max_seconds = 0.01"))
    time.sleep(0.02)
    setattr(game, empty, 0)
    *step, info = env.step(LEFT)
    assert step[1:] == [reward, outcome != "timeout", outcome == "timeout"]
    assert (info["outcome"], info["is_success"]) == (outcome, outcome == "win")
    assert game.log == ["left", "release"]
    env.reset()
    assert game.log[2:] == [way_out, "start"]


def test_an_action_waits_for_its_rule(game, make):
    env = make(('hold = "a"', 'when = "player < 0.5", hold = "a"'))
    game.player = 50
    env.step(LEFT)
    assert game.log == []
    env.step(LEFT)
    assert game.log == ["left"]


def test_python_can_override_the_reward(make):
    class Thrifty(ScreenEnv):
        def reward(self, before, after, action, outcome):
            return super().reward(before, after, action, outcome) - (action == "strike")

    assert make(kind=Thrifty).step(STRIKE)[1] == pytest.approx(-0.7)


def test_steps_go_on_while_text_is_read_and_a_lost_connection_restarts_the_game(game, make):
    env = make(
        ("[texts]", '[texts]\nlost = { rows = [4, 32], columns = [48, 208], contains = ["server", "LOST"] }'),
        ('when = "loading", seconds = 10', 'when = "lost"'),
    )
    ocr_may_finish = threading.Event()
    game.banner, game.before_ocr = "Connection lost", lambda: ocr_may_finish.wait(10)
    assert not any("outcome" in env.step(WAIT)[4] for _ in range(5))
    ocr_may_finish.set()
    while "outcome" not in (step := env.step(WAIT))[4]:
        pass
    assert step[1:4] == (0, False, True) and step[4]["outcome"] == "interrupted"
    with pytest.warns(UserWarning, match=r"at \d\d:\d\d:\d\d, restarting Boss fight, as the screen showed `lost`"):
        env.reset()
    assert game.log[-3:] == ["release", "restart", "start"]


def test_a_game_that_vanishes_after_the_action_is_no_death(game, make):
    env = make()
    last_good = env.step(WAIT)[0]
    game.before_frame = lambda: setattr(game, "running", False)
    obs, reward, terminated, truncated, _ = env.step(WAIT)
    assert (reward, terminated, truncated) == (0, False, True)
    np.testing.assert_array_equal(obs, last_good)


@pytest.mark.parametrize("edit", [("seconds = 10", "seconds = 0.05"), ("patience = 20", "patience = 0.05")])
def test_a_stuck_screen_restarts_the_game_but_not_for_ever(game, make, edit):
    env = make(edit)
    game.after_leaving = "Loading"
    env.reset()
    assert game.log == ["release", "leave", "restart", "start"]
    env.step(WAIT), env.step(WAIT)
    game.after_launch, game.log = "Loading", []
    with pytest.raises(EnvError, match="no fight after 3 restarts .* `rl calibrate`"):
        env.reset()
    assert game.log.count("restart") == 3


def test_the_sixth_instant_death_in_a_row_restarts_the_game(game, make):
    env = make()
    for _ in range(6):
        assert "restart" not in game.log
        game.player = 0
        env.step(WAIT)
        env.reset()
    assert game.log[-2:] == ["restart", "start"]


def test_a_lost_host_cuts_the_episode_and_is_waited_for_but_not_for_ever(game, make):
    env, impatient = make(), make(("patience = 20", "reconnect_timeout = 0.01"))
    game.reachable = False
    with pytest.warns(UserWarning, match="cut short: no answer"):
        assert env.step(WAIT)[1:4] == (0, False, True)
    with pytest.raises(EnvError, match="no answer"):
        impatient.reset()
    threading.Timer(0.1, setattr, [game, "reachable", True]).start()
    env.reset()
    assert game.log[-2:] == ["leave", "start"]


def test_a_dead_source_is_an_error_and_lets_go_of_the_keys(game, make):
    def unplugged():
        raise EnvError("dead")

    env = make()
    game.before_frame = unplugged
    with pytest.raises(EnvError, match="dead"):
        env.step(LEFT)
    with pytest.raises(EnvError, match="dead"):
        env.reset()
    assert game.log == ["left", "release", "release"]
