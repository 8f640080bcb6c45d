"""The example game's balance, played faster than real time."""

import random

import cv2
import numpy as np
import pygame
import pytest

from examples.boss_fight import game
from examples.boss_fight.script import LEFT, RIGHT, STRIKE, scripted_action


def picture(fight=None, **state):
    pygame.font.init()
    canvas = pygame.Surface((game.SIZE, game.SIZE))
    game.draw(canvas, pygame.font.Font(None, 28), "fight", fight or game.Fight(**state))
    return np.frombuffer(pygame.image.tobytes(canvas, "RGB"), np.uint8).reshape(game.SIZE, game.SIZE, 3)


def wins(choose, fights):
    count = 0
    for seed in range(fights):
        fight = game.Fight(random.Random(seed))
        for _ in range(20 * 15):
            action = choose(fight)
            for _ in range(4):
                fight.advance(1 / 60, (action == RIGHT) - (action == LEFT), action == STRIKE)
            if fight.over:
                break
        count += fight.boss <= 0
    return count


@pytest.mark.parametrize("action", range(4))
def test_no_constant_action_wins(action):
    assert wins(lambda _: action, 50) == 0


def test_random_play_loses():
    rng = random.Random(0)
    assert wins(lambda _: rng.randrange(4), 100) == 0


def test_the_script_wins_from_pixels():
    assert wins(lambda fight: scripted_action(cv2.resize(picture(fight), (64, 64))), 3) == 3
