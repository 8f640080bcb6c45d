"""Exports a policy, so that it runs without this library."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from rl.common.spaces import space_tree, zeros
from rl.common.tree import Tree, named_leaves, tree_map
from rl.common.validation import import_extra, require
from rl.files.atomic import atomic_file
from rl.files.text import PathLike
from rl.nn.policies import Policy


def export_policy(policy: Policy, outfile: PathLike) -> None:
    """Write the deterministic policy for `torch.export.load` (`.pt2`), or as ONNX (`.onnx`).

    The inputs are a batch of raw observations in the space's dtype, then `state` if the policy is recurrent, then
    `action_mask` if it trained with masks. The output is `action`, and for a recurrent policy also `next_state`.
    A `.pt2` takes them by position, with a Dict as a dict. ONNX has an input or an output for each leaf, as `obs.key`
    and `action.key`. The `critic_only` keys are not inputs, and a mask at `obs["action_mask"]` is not given twice.
    """
    require(isinstance(policy, Policy), f"policy must be a policy, such as agent.policy, not {type(policy).__name__}")
    suffix = Path(outfile).suffix.lower()
    require(suffix in (".pt2", ".onnx"), f"{outfile} must end in .pt2 (torch.export) or .onnx")
    if suffix == ".onnx":
        import_extra("onnxscript", "onnx")
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    policy.zero_grad()
    # With an example batch of 1, the batch size would be fixed.
    inputs = {"obs": tree_map(torch.from_numpy, zeros(policy.actor_space, 2))}
    if policy.state_shape:
        inputs["state"] = torch.zeros(2, *policy.state_shape)
    if policy.was_masked:
        inputs["action_mask"] = torch.ones(2, policy.actions.mask_size, dtype=torch.bool)
    batch = torch.export.Dim("batch")
    example = tuple(inputs.values())
    shapes = (tree_map(lambda _: {0: batch}, example),)
    with atomic_file(outfile) as partial, _quiet():
        program = torch.export.export(_Exported(policy, list(inputs)), example, dynamic_shapes=shapes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        if suffix == ".pt2":
            with partial.open("wb") as file:
                torch.export.save(program, file)
        else:
            _save_onnx(program, inputs, space_tree(policy.action_space), partial)


def _save_onnx(program: torch.export.ExportedProgram, inputs: dict[str, Tree], actions: Tree, path: Path) -> None:
    names, outputs = list(named_leaves(inputs)), list(named_leaves(actions, "action"))
    if "state" in inputs:
        outputs.append("next_state")
    onnx = torch.onnx.export(program, input_names=names, output_names=outputs, verbose=False)
    assert onnx is not None
    onnx.rename_axes({str(value.shape[0]): "batch" for value in onnx.model.graph.inputs if value.shape})
    onnx.save(path, external_data=False)


class _Exported(nn.Module):
    def __init__(self, policy: Policy, names: list[str]) -> None:
        super().__init__()
        self.policy, self.names = policy, names

    def forward(self, *inputs: Tree) -> Tree:
        action, state = self.policy(**dict(zip(self.names, tree_map(_signed, inputs), strict=True)))
        return action if state is None else (action, state)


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
