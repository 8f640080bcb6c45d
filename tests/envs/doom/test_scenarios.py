import pytest

from rl.envs.doom.scenarios import SCENARIOS, SPARSE_REWARDS, Episode, Player

START = Player(x=0, y=0, z=0, health=50, kills=0, ammo=0, dead=0, user1=0, user2=0)


@pytest.mark.parametrize(
    ("name", "changes", "rewards", "score"),
    [
        ("run_and_gun", [{"kills": 2}, {"x": 300, "y": 400}, {}, {}, {}, {}], [5, 0.5, 0.5, 0.5, 0.5, 0], 2),
        ("chainsaw", [{}, {"kills": 1, "x": 100}], [0, 5.1], 1),
        ("health_gathering", [{"health": 40}, {"health": 60}], [-0.01, 14.99], 8),
        ("hide_and_seek", [{"health": 40}, {"health": 60}, {"x": 100}], [-5, 5, 0.1], 12),
        ("raise_the_roof", [{"user2": 1}, {"x": 100}], [15.01, 0.11], 8),
        ("arms_dealer", [{"user1": 1}, {"user2": 1}, {"x": 200}], [14.9, 29.9, 0.1], 1),
        ("floor_is_lava", [{}, {"z": 8}, {"z": 0, "health": 49}, {"z": 8}], [0.1, 1.2, -0.1, 0.1], 16),
        ("pitfall", [{"x": 20}, {"x": 5}, {"x": 15}, {"x": 35}, {"dead": 1}], [2, 0, 0, 2, -1], 110),
    ],
)
def test_rewards_and_scores_worked_out_by_hand(name, changes, rewards, score):
    scenario, episode, paid = SCENARIOS[f"COOM/{name}"], Episode(START), []
    for change in changes:
        episode.record(episode.now._replace(**change), tics=4, map_reward=1000, game_over=False)
        paid.append(scenario.reward(episode))
    assert paid == pytest.approx(rewards)
    assert scenario.score(episode) == score


@pytest.mark.parametrize(
    ("name", "changes", "rewards"),
    [
        *((name, [{"x": 300}, {"kills": 1}], [0, 5]) for name in ("run_and_gun", "chainsaw")),
        *(
            (name, [{"x": 300, "health": 60}, {"user2": 1, "z": 8}], [0.01, 0.01])
            for name in ("health_gathering", "hide_and_seek", "raise_the_roof", "floor_is_lava")
        ),
        ("arms_dealer", [{"user1": 1, "x": 100}, {"user2": 1}], [0, 30]),
        ("pitfall", [{"x": 80_000}, {}, {"x": -80_000}, {"x": 80_000, "dead": 1}], [0, 1, 0, 0]),
    ],
)
def test_sparse_rewards_worked_out_by_hand(name, changes, rewards):
    episode, paid = Episode(START), []
    for change in changes:
        episode.record(episode.now._replace(**change), tics=4, map_reward=1000, game_over=False)
        paid.append(SPARSE_REWARDS[f"COOM/{name}"](episode))
    assert paid == rewards


def test_success_is_the_clipped_share_of_the_range():
    assert [SCENARIOS["COOM/run_and_gun"].success(kills) for kills in (2, 13.75, 25)] == [0, 0.5, 1]


@pytest.mark.parametrize(("dead", "score"), [(0, 1), (1, 0)])
def test_dying_is_not_reaching_the_exit(dead, score):
    episode = Episode(START)
    episode.record(START._replace(dead=dead), tics=4, map_reward=0, game_over=True)
    assert SCENARIOS["Doom/deadly_corridor"].score(episode) == score
