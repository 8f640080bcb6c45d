"""A boss fight that runs on its own clock. It knows nothing of the agent: pixels go out, keys come in.

    python examples/boss_fight/game.py

Enter starts a fight and Esc leaves it. Hold A or D to dodge to one side. Hold Space to strike, which works
only from the middle and while the golem is green. Its fire covers the middle and one side.
"""

import math
import os
import random
from dataclasses import dataclass, field

import pygame

SIZE = 256
LOADING_SECONDS = 0.3
PHASE_SECONDS = {"idle": (0.3, 0.3), "open": (0.7, 1.1), "warning": (0.3, 0.3), "fire": (0.7, 1.0)}
NEXT_PHASE = {"idle": "open", "open": "warning", "warning": "fire", "fire": "open"}
# Shares of a full bar each second. Three fires kill, and three openings are too few to win.
STRIKE, BURN = 0.28, 0.55

BLACK, WHITE, GREY = (0, 0, 0), (255, 255, 255), (110, 110, 110)
RED, GREEN, BLUE, YELLOW = (230, 30, 30), (30, 230, 60), (60, 120, 255), (255, 220, 0)
EMBER, FLAME = (170, 70, 0), (255, 120, 0)


@dataclass
class Fight:
    rng: random.Random = field(default_factory=random.Random)
    player: float = 1.0
    boss: float = 1.0
    phase: str = "idle"
    phase_left: float = 0.3
    safe_side: int = 1
    side: int = 0  # -1 is left, 1 is right
    striking: bool = False

    @property
    def over(self) -> bool:
        return self.player <= 0 or self.boss <= 0

    def advance(self, seconds: float, side: int, strike: bool) -> None:
        if self.over:
            return
        self.side, self.striking = side, strike and side == 0
        if self.phase == "open" and self.striking:
            self.boss -= STRIKE * seconds
        if self.phase == "fire" and side != self.safe_side:
            self.player -= BURN * seconds
        self.phase_left -= seconds
        if self.phase_left <= 0:
            self.phase = NEXT_PHASE[self.phase]
            self.phase_left = self.rng.uniform(*PHASE_SECONDS[self.phase])
            if self.phase == "warning":
                self.safe_side = self.rng.choice((-1, 1))


def draw(canvas: pygame.Surface, font: pygame.font.Font, screen: str, fight: Fight) -> None:
    def write(text: str, y: int) -> None:
        words = font.render(text, True, WHITE)
        canvas.blit(words, words.get_rect(center=(SIZE // 2, y)))

    canvas.fill(BLACK)
    write({"loading": "Loading", "camp": "Press Enter", "fight": "Ember Golem"}[screen], 18)
    if screen != "fight":
        return
    if fight.phase in ("warning", "fire"):
        left = 0 if fight.safe_side == 1 else 86
        canvas.fill(FLAME if fight.phase == "fire" else EMBER, (left, 52, 170, 176))
    pygame.draw.circle(canvas, GREEN if fight.phase == "open" else GREY, (128, 108), 52)
    for x in (102, 138):
        canvas.fill(BLACK, (x, 92, 16, 10))
    canvas.fill(BLUE, (110 + 86 * fight.side, 188, 36, 36))
    if fight.striking:
        canvas.fill(WHITE, (125, 148, 6, 40))
    for top, health, colour in ((36, fight.boss, YELLOW), (236, fight.player, RED)):
        pygame.draw.rect(canvas, GREY, (26, top - 2, 204, 14), 1)
        canvas.fill(colour, (28, top, max(0, math.ceil(200 * health)), 10))
    if fight.over:
        write("VICTORY" if fight.boss <= 0 else "YOU DIED", 174)


def main() -> None:
    os.environ["SDL_VIDEO_WINDOW_POS"] = "0,0"  # where the profile looks
    os.environ["SDL_FRAMEBUFFER_ACCELERATION"] = "0"  # with no GPU, OpenGL costs more than the whole game
    pygame.display.init()
    pygame.font.init()
    pygame.display.set_caption("plain-rl boss fight")
    canvas = pygame.display.set_mode((SIZE, SIZE), pygame.NOFRAME)
    font, clock = pygame.font.Font(None, 28), pygame.time.Clock()
    screen, loading_left, fight = "loading", LOADING_SECONDS, Fight()
    while True:
        seconds = min(clock.tick(60) / 1000, 0.1)
        for event in pygame.event.get():
            key = event.key if event.type == pygame.KEYDOWN else None
            if event.type == pygame.QUIT:
                return
            if key == pygame.K_ESCAPE and screen == "fight":
                screen, loading_left = "loading", LOADING_SECONDS
            elif key == pygame.K_RETURN and screen == "camp":
                screen, fight = "fight", Fight()
        if screen == "loading":
            loading_left -= seconds
            screen = "loading" if loading_left > 0 else "camp"
        elif screen == "fight":
            held = pygame.key.get_pressed()
            fight.advance(seconds, held[pygame.K_d] - held[pygame.K_a], held[pygame.K_SPACE])
        draw(canvas, font, screen, fight)
        pygame.display.flip()


if __name__ == "__main__":
    main()
