import pytest

from rl.envs.screen.conditions import parse_condition
from rl.envs.screen.profile_file import load_profile
from rl.envs.screen.rules import Watchdog, outcome, step_reward

PROFILE = load_profile("elden-ring")
FIGHT = {"player": 0.4, "boss": 0.5, "boss_name": True, "loading": False, "lost_connection": False}


@pytest.mark.parametrize(
    ("change", "since", "end", "reward"),
    [
        ({}, {}, None, 0),  # past progress pays nothing, so stalling doesn't either
        ({"boss": 0.48}, {}, None, 0.3),
        ({"boss": 0.52}, {}, None, -0.3),
        ({"boss": 0.4}, {}, None, 1),
        ({"boss": 0.0}, {}, None, 0),
        ({"boss": 0.45, "boss_name": False}, {}, None, -0.01),
        ({"player": 0.3}, {}, None, -0.1),
        ({"player": 0.8}, {"heal": 1}, None, 0.05),
        ({"player": 0.8}, {"heal": 3, "jump": 0}, None, 0),
        ({"player": 0.0}, {}, "death", -1),
        ({}, {}, "timeout", -1),
    ],
)
def test_rewards_worked_out_by_hand(change, since, end, reward):
    assert step_reward(PROFILE.reward, FIGHT, FIGHT | change, since, end) == pytest.approx(reward)


def test_a_vanished_bar_beside_a_name_read_earlier_is_no_win():
    bars = {"player": 0.4, "boss": 0.0}
    assert outcome(PROFILE, bars, FIGHT, 1) is None
    assert outcome(PROFILE, bars, FIGHT | bars | {"boss_name": False}, 1) is None
    assert outcome(PROFILE, bars, FIGHT | bars, 1) == "win"


def test_a_death_does_not_wait_for_text_and_outranks_the_time_out():
    assert outcome(PROFILE, {"player": 0.0, "boss": 0.5}, FIGHT, 120) == "death"
    assert outcome(PROFILE, FIGHT, FIGHT, 120) == "timeout"


def test_an_alternative_that_needs_no_text_does_not_wait_for_it():
    rule = parse_condition("player <= 0 or boss <= 0 and boss_name", ["player", "boss"], ["boss_name"])
    assert rule.holds(FIGHT, {"player": 0.0, "boss": 0.5})
    assert not rule.holds(FIGHT, {"player": 0.4, "boss": 0.0})


def test_only_an_unbroken_loading_screen_is_stuck():
    watchdog = Watchdog(PROFILE.recovery)
    looks = [(0, True), (29, True), (30, False), (31, True), (60, True), (61, True)]
    problems = [watchdog.problem({}, FIGHT | {"loading": loading}, now) for now, loading in looks]
    assert problems == [None] * 5 + ["the screen showed `loading` for 30 s"]
