"""What memory asks of an agent: settings that fit it, priorities for sequences, and states for demonstrations."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rl.agent.config import AgentConfig
from rl.common.tree import Array, Batch, take, to_tensors, tree_map
from rl.common.validation import require
from rl.data.demos.buffer import DemoBuffer
from rl.data.replay.windows import filled_sequences
from rl.nn.architecture import HistoryConfig, MemoryConfig, Networks
from rl.nn.layers import evaluation_mode
from rl.nn.policies import Policy

Config = TypeVar("Config", bound=AgentConfig)

TRANSFORMER_SETTINGS = "memory_window", "memory_layers"
MEMORY_SETTINGS = "memory_size", "previous_action", "sequence_length", "burn_in"
LEAST_SEQUENCES = 16  # in a sampled batch, since the steps of one are much alike
SHARE_OF_LARGEST_ERROR = 0.9


def with_own_memory(config: Config, networks: Networks) -> Config:
    """The config says "custom" for a user's module, which takes the place of a preset's memory."""
    if networks.memory is None:
        return config
    require(isinstance(config, MemoryConfig), f"{type(config).__name__} has no memory: leave out Networks(memory=...)")
    require(
        callable(networks.memory) and not isinstance(networks.memory, torch.nn.Module),
        "give Networks(memory=...) the class, or a function that makes a module from (inputs, size), not a module "
        'or a name. Ours are a setting, as in memory="gru"',
    )
    kind = vars(config)["memory"]
    require(
        kind in (None, "custom") or "memory" in config.open_settings,
        f"Networks(memory=...) takes the place of memory={kind!r}: leave out one of them",
    )
    return dataclasses.replace(config, memory="custom").with_open(config.open_settings - {"memory"})  # type: ignore[call-arg]


def fitted_to_memory(config: Config) -> Config:
    """Of the settings that the user left alone, drops a preset's for another memory, and makes batches fit."""
    if not isinstance(config, MemoryConfig):
        return config
    unused = () if config.memory == "transformer" else TRANSFORMER_SETTINGS
    fields = config.__dataclass_fields__
    names = {*unused, *(() if config.memory else MEMORY_SETTINGS)} & fields.keys()
    config = config.with_defaults(**{name: fields[name].default for name in names})
    if not (config.memory and config.batch_size):
        return config
    least = LEAST_SEQUENCES if isinstance(config, HistoryConfig) else 1
    return config.with_defaults(
        batch_size=max(config.batch_size // config.sequence_length, least) * config.sequence_length
    )


def sequences_in_a_batch(config: Any) -> int:
    count, rest = divmod(int(config.batch_size), int(config.sequence_length))
    require(not rest, f"batch_size must be a multiple of sequence_length ({config.sequence_length})")
    return count


def sequence_priorities(errors: Tensor, length: int) -> Tensor:
    """Each step gets a mix of its sequence's largest and mean error (Kapturowski et al., 2019)."""
    errors = errors.reshape(-1, length)
    mixed = torch.lerp(errors.mean(1), errors.amax(1), SHARE_OF_LARGEST_ERROR)
    return mixed[:, None].expand(-1, length).flatten()


class DemoStates:
    """The policy's state at every `sequence_length`-th step of each demonstration, from which histories begin.

    Nobody stored those while acting. They start as zeros, and each history that is drawn renews the next one.
    """

    def __init__(self, demos: DemoBuffer, policy: Policy, config: HistoryConfig) -> None:
        sequences_in_a_batch(config)
        self._demos, self._policy, self._length = demos, policy, config.sequence_length
        count = len(demos) // self._length + len(demos.ends)
        self._states = torch.zeros(count, *(policy.state_shape or ()), device=policy.device)

    def draw(self, config: HistoryConfig, rows: Array, gather: Callable[[Array], Batch]) -> Batch:
        """The batch that `gather` makes of sequences around some of `rows`, with their history as `obs`."""
        demos, length, burn_in = self._demos, self._length, config.burn_in
        drawn = rows[demos.rng.integers(len(rows), size=(sequences_in_a_batch(config), 1))]
        episode = demos.episode_of_row[drawn]
        begin, end = np.where(episode, demos.ends[episode - 1], 0), demos.ends[episode]
        start = begin + (drawn - begin - burn_in).clip(0) // length * length
        # An episode's first state is exact, so the steps after it need no burn-in.
        first, last = np.where(start == begin, start, start + burn_in), np.minimum(start + burn_in + length, end) - 1
        chosen = drawn + filled_sequences(first - drawn, last - drawn, np.arange(length))
        # Where there are too few episodes to hold out whole ones, single steps are.
        chosen = np.where(rows[rows.searchsorted(chosen).clip(max=len(rows) - 1)] == chosen, chosen, drawn)

        window, places = np.minimum(start + np.arange(burn_in + length), last), (start // length + episode).ravel()
        history = {"obs": demos.observations(window.ravel()), "action": take(demos.actions, window.ravel())}
        history = tree_map(lambda leaf: leaf.reshape(*window.shape, *leaf.shape[1:]), history)
        history = to_tensors(history | {"steps": chosen - start}, self._states.device)
        history["state"] = self._states[to_tensors(places, self._states.device)]
        self._renew(history, places, goes_on=(start + length < end).ravel())
        batch: Batch = to_tensors(gather(chosen.ravel()), self._states.device)
        del batch["obs"]
        return batch | {"obs": history}

    def state_dict(self) -> dict[str, Any]:
        return {"states": self._states, "layout": [self._demos.digest, self._length]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if list(state["layout"]) == [self._demos.digest, self._length]:
            self._states.copy_(state["states"])

    def _renew(self, history: Batch, places: Array, goes_on: Array) -> None:
        places, sequences = np.unique(places, return_index=True)
        places, sequences = places[goes_on[sequences]], sequences[goes_on[sequences]]
        if len(places):
            places, sequences = to_tensors((places, sequences), self._states.device)
            part = take(history, sequences)
            part |= take({"obs": part["obs"], "action": part["action"]}, np.s_[:, : self._length])
            with torch.no_grad(), evaluation_mode(self._policy):
                self._states[places + 1] = self._policy.state_after(part)
