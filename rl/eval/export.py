"""Exports a policy, so that it runs without this library."""

import contextlib
import copy
import io
import json
import logging
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.common.added_inputs import without_added
from rl.common.preprocessing import Preprocessing
from rl.common.spaces import space_to_json, space_tree, zeros
from rl.common.tree import Tree, named_leaves, tree_map
from rl.common.validation import import_extra, require
from rl.eval.export_preprocessing import FrameStack, action_scaling, picture_changes
from rl.files.atomic import atomic_file
from rl.files.text import PathLike
from rl.nn.compile_wrappers import uncompiled, without_compile_wrappers
from rl.nn.group_policies import GroupPolicies
from rl.nn.policies import Policy

ATARI = (
    "the atari recipe can't go inside an export, because it skips frames and presses keys: export with "
    "--no-preprocess, or preprocess=False, and run that behind the same wrappers"
)
MEANINGS = {
    "obs": "the environment's observations",
    "state": "zeros at an episode's first step, and after that the last next_state",
    "action_mask": "true for each legal choice",
    "agent_id": "the place of each row's agent among those that share the policy",
    "action": "the environment's actions",
    "next_state": "the state for the next step",
}


def export_policy(policy: Policy | GroupPolicies, outfile: PathLike, *, preprocess: bool = True) -> dict[str, Any]:
    """Write the deterministic policy for `torch.export.load` (`.pt2`), or as ONNX (`.onnx`).

    It takes the environment's own observations and gives its own actions: the run's preprocessing is inside, unless
    `preprocess` is off. The inputs are a batch of observations, then `state` if there is memory or a frame stack, then
    `action_mask` if it trained with masks, then `agent_id` under `agent_ids`.

    The outputs are `action` and any `next_state`. A `.pt2` takes its inputs by position, with a Dict as a dict.
    ONNX has an input or an output for each leaf, as `obs.key` and `action.key`. The `critic_only` keys are not
    inputs, and a mask at `obs["action_mask"]` is not given twice.

    Returns the description of the inputs and outputs that the file holds. Groups get a file each, such as
    `policy.prey.pt2`, and then the descriptions are by file.
    """
    if isinstance(policy, GroupPolicies):
        files = {Path(outfile).with_suffix(f".{name}{Path(outfile).suffix}"): own for name, own in policy.items()}
        policies = {file: own for file, own in files.items() if isinstance(uncompiled(own), Policy)}  # no script
        return {str(file): export_policy(own, file, preprocess=preprocess) for file, own in policies.items()}
    policy = uncompiled(policy)
    require(isinstance(policy, Policy), f"policy must be a policy, such as agent.policy, not {type(policy).__name__}")
    suffix = Path(outfile).suffix.lower()
    require(suffix in (".pt2", ".onnx"), f"{outfile} must end in .pt2 (torch.export) or .onnx")
    if suffix == ".onnx":
        import_extra("onnxscript", "onnx")
    wrappers = policy.preprocessing if preprocess else None
    wrappers = wrappers() if callable(wrappers) else wrappers
    with without_compile_wrappers(policy):
        policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    policy.zero_grad()
    module = _Exported(policy, wrappers or Preprocessing(without_added(policy.observation_space), policy.action_space))
    example, description = tuple(module.example.values()), module.describe()
    batch = torch.export.Dim("batch")
    with atomic_file(outfile) as partial, _quiet():
        program = torch.export.export(module, example, dynamic_shapes=(tree_map(lambda _: {0: batch}, example),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        # Through memory, because torch's own writer aborts the process when the disk is full.
        partial.write_bytes(_as_pt2(program, description) if suffix == ".pt2" else _as_onnx(program, description))
    return description


def _as_pt2(program: torch.export.ExportedProgram, description: dict[str, Any]) -> bytes:
    torch.export.save(program, file := io.BytesIO(), extra_files={"description.json": json.dumps(description)})
    return file.getvalue()


def _as_onnx(program: torch.export.ExportedProgram, description: dict[str, Any]) -> bytes:
    inputs, outputs = description["inputs"], description["outputs"]
    onnx = torch.onnx.export(program, input_names=list(inputs), output_names=list(outputs), verbose=False)
    assert onnx is not None
    onnx.rename_axes({str(value.shape[0]): "batch" for value in onnx.model.graph.inputs if value.shape})
    onnx.model.metadata_props["description"] = json.dumps(description)
    for value in *onnx.model.graph.inputs, *onnx.model.graph.outputs:
        value.doc_string = (inputs | outputs)[value.name]["meaning"]
    return bytes(onnx.model_proto.SerializeToString())


class _Exported(nn.Module):
    def __init__(self, policy: Policy, wrappers: Preprocessing) -> None:
        super().__init__()
        require(not wrappers.atari, ATARI)
        self.policy, self.wrappers, self.observation_space = policy, wrappers, wrappers.observation_space
        if policy.actor_space is not policy.observation_space and isinstance(policy.actor_space, spaces.Dict):
            own, needed = cast(spaces.Dict, self.observation_space), policy.actor_space
            self.observation_space = spaces.Dict({key: own[key] for key in needed})
        self.pictures = picture_changes(self.observation_space, wrappers.resize, wrappers.grayscale)
        self.stack = FrameStack(policy.actor_space) if wrappers.frame_stack > 1 else None
        self.scaling = action_scaling(wrappers.action_space) if wrappers.rescale_actions else nn.Identity()
        # With an example batch of 1, the batch size would be fixed.
        self.example = {"obs": tree_map(torch.from_numpy, zeros(self.observation_space, 2))}
        if self.stack:
            self.sizes = [sum(self.stack.sizes), math.prod(policy.state_shape or [0])]
            self.example["state"] = torch.zeros(2, sum(self.sizes), dtype=self.stack.dtype)
        elif policy.state_shape:
            self.example["state"] = torch.zeros(2, *policy.state_shape)
        if policy.was_masked:
            self.example["action_mask"] = torch.ones(2, policy.actions.mask_size, dtype=torch.bool)
        if policy.agent_ids:
            self.example["agent_id"] = torch.zeros(2, dtype=torch.int64)
        self._require_fit()

    def forward(self, *given: Tree) -> Tree:
        inputs = dict(zip(self.example, tree_map(_signed, given), strict=True))
        inputs["obs"] = self.pictures(inputs["obs"])
        if self.stack:
            frames, memory = inputs.pop("state").split(self.sizes, dim=1)
            inputs["obs"], frames = self.stack.push(inputs["obs"], frames)
            if self.policy.state_shape:
                inputs["state"] = memory.float().reshape(-1, *self.policy.state_shape)
        action, state = self.policy(**inputs)
        if self.stack:
            state = frames if state is None else torch.cat([frames, state.flatten(1).to(frames.dtype)], dim=1)
        return self.scaling(action) if state is None else (self.scaling(action), state)

    def describe(self) -> dict[str, Any]:
        actions = tree_map(torch.from_numpy, zeros(self.wrappers.action_space, 2))
        outputs = {"action": actions} | ({"next_state": self.example["state"]} if "state" in self.example else {})
        own = named_leaves(
            {"obs": space_tree(self.observation_space), "action": space_tree(self.wrappers.action_space)}
        )

        def entries(tensors: dict[str, Tree]) -> dict[str, Any]:
            return {
                name: {"shape": ["batch", *leaf.shape[1:]], "dtype": str(leaf.dtype).removeprefix("torch.")}
                | {"meaning": MEANINGS[name.partition(".")[0]]}
                | ({"space": space_to_json(own[name])} if name in own else {})
                for name, leaf in named_leaves(tensors).items()
            }

        names = "rescale_actions", "resize", "grayscale", "frame_stack"
        inside = {name: vars(self.wrappers)[name] for name in names}
        return {"inputs": entries(self.example), "outputs": entries(outputs), "preprocessing_inside": inside}

    def _require_fit(self) -> None:
        """A factory may have put wrappers of its own around a recipe's."""
        stack = (self.wrappers.frame_stack,) * bool(self.stack)
        made = named_leaves(self.pictures(self.example["obs"]))
        needed = {name: part.shape for name, part in named_leaves(space_tree(self.policy.actor_space)).items()}
        actions = [
            {name: (type(part), part.shape) for name, part in named_leaves(space_tree(each.action_space)).items()}
            for each in (self.wrappers, self.policy)
        ]
        require(
            {name: (*stack, *leaf.shape[1:]) for name, leaf in made.items()} == needed and actions[0] == actions[1],
            "a wrapper of your own changes the spaces after the EnvRecipe's, and can't go inside an export: "
            "export with --no-preprocess, or preprocess=False, and run that behind the same wrappers",
        )


def _signed(leaf: Tensor) -> Tensor:
    """As in training: torch has almost no operations on the wider unsigned types."""
    return leaf.long() if leaf.dtype in (torch.uint16, torch.uint32, torch.uint64) else leaf


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own deprecations, and of torchvision, which no policy here uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)
