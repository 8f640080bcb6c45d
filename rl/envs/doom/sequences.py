"""COOM's sequences of tasks, by name."""

from typing import Any, TypeAlias

Task: TypeAlias = tuple[str, dict[str, Any]]
"""An id, and its arguments."""

SCENARIO_ORDER = (
    *("pitfall", "arms_dealer", "hide_and_seek", "floor_is_lava"),
    *("chainsaw", "raise_the_roof", "run_and_gun", "health_gathering"),
)
VARIANT_ORDER = "obstacles", "green", "resized", "monsters", "default", "red", "blue", "shadows"

CO8: list[Task] = [(f"COOM/{scenario}-v0", {}) for scenario in SCENARIO_ORDER]
CD8: list[Task] = [("COOM/run_and_gun-v0", {} if name == "default" else {"variant": name}) for name in VARIANT_ORDER]
SEQUENCES: dict[str, list[Task]] = {
    "CD4": CD8[4:],
    "CD8": CD8,
    "CD16": 2 * CD8,
    "CO4": CO8[4:],
    "CO8": CO8,
    "CO16": 2 * CO8,
    "COC": [(env_id, {"variant": "hard", "sparse_rewards": True}) for env_id, _ in CO8],
}
