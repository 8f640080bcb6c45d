"""Turns an agent's attributes into plain data that a checkpoint can hold, and back.

`pack` gives the data, and beside it a tag that says which types it was made of. Data that is plain already has the
tag None, as all of format 1 has.
"""

import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import random
import sys
import types
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from rl.common.tree import to_tensors
from rl.errors import UsageError

Tag: TypeAlias = dict[str, Any] | None

COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, torch.Size)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict, Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, set, deque, dict, OrderedDict, Counter)}


def _numpy_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    kinds = np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64
    generator: np.random.BitGenerator = {kind.__name__: kind for kind in kinds}[state["bit_generator"]]()
    generator.state = state
    return generator


# Each type's name, class, conversion to plain data, and conversion back.
VALUES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda value: np.frombuffer(value, np.uint8), bytes),
    "bytearray": (bytearray, lambda value: np.array(value, np.uint8), bytearray),
    "complex": (complex, str, complex),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda data: range(*data)),
    "slice": (slice, lambda value: [value.start, value.stop, value.step], lambda data: slice(*data)),
    "path": (PurePath, str, Path),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "fraction": (fractions.Fraction, str, fractions.Fraction),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, lambda value: str(value).removeprefix("torch."), lambda name: vars(torch)[name]),
    "numpy dtype": (np.dtype, lambda value: value.str, np.dtype),
}
GENERATORS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "torch generator": (torch.Generator, torch.Generator.get_state),
    "numpy generator": (np.random.Generator, lambda generator: generator.bit_generator.state),
    "numpy random state": (np.random.RandomState, lambda generator: generator.get_state(legacy=False)),
    "random": (random.Random, random.Random.getstate),
}


class NotData(Exception):
    """Names the part of an attribute that can't be saved, and its type."""


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and not isinstance(value, type)


class Packer:
    """`owned` has the agent's modules and parameters by path, since other attributes may refer to them."""

    def __init__(self, owned: Mapping[str, nn.Module | Tensor], device: torch.device) -> None:
        self._owned, self._device = owned, device
        self._paths = {id(part): path for path, part in reversed(list(owned.items()))}

    def pack(self, value: Any, name: str) -> tuple[Any, Tag]:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value, None
        if isinstance(value, Tensor):
            return self._pack_tensor(value, name)
        if isinstance(value, np.ndarray | np.generic):
            return self._pack_array(value, name)
        if has_state_dict(value):
            return self._pack_object(value, name)
        if kind in COLLECTIONS.values():
            items, tags = self._pack_all(enumerate(value), name)
            if kind in (list, tuple):
                return kind(items), {"kind": kind.__name__, "items": tags} if tags else None
            return items, {"kind": kind.__name__, "items": tags, "maxlen": value.maxlen if kind is deque else None}
        if kind in MAPPINGS.values():
            return self._pack_mapping(value, name)
        if isinstance(value, enum.Enum):
            return self.pack(value.value, name)[0], {"kind": "enum", "class": _class_name(kind)}
        if (fields := _fields_of(value)) is not None:
            data, tag = self._pack_mapping(fields, name)
            return data, {"kind": "record", "class": _class_name(kind), "fields": tag}
        for label, (base, to_data) in ({label: entry[:2] for label, entry in VALUES.items()} | GENERATORS).items():
            if isinstance(value, base):
                device = {"device": value.device.type} if isinstance(value, torch.Generator) else {}
                return to_data(value), {"kind": label, **device}
        raise NotData(f"{name} is a {kind.__name__}")

    def unpack(self, data: Any, tag: Tag, present: Any, name: str) -> Any:
        """The saved value. What `present` already holds is filled in place where others may refer to it."""
        kind = tag["kind"] if tag else None
        tag = tag or {}
        if kind == "object" or (kind is None and isinstance(data, dict) and has_state_dict(present)):
            return self._unpack_object(data, tag, present, name)
        if kind in GENERATORS or (kind is None and isinstance(present, torch.Generator | np.random.Generator)):
            return self._unpack_generator(data, tag, present)
        if kind in VALUES:
            return VALUES[kind][2](data)
        if kind == "numpy":
            array = np.array(data, tag["dtype"]).reshape(tag["shape"])
            return array[()] if tag["is_scalar"] else array
        if kind == "enum":
            return _find_class(tag["class"], present, name)(data)
        if kind == "record":
            fields = self.unpack(data, tag["fields"], _fields_of(present), name)
            return _make_record(_find_class(tag["class"], present, name), fields)
        if kind in MAPPINGS or isinstance(data, dict):
            return self._unpack_mapping(data, tag, present, name)
        if isinstance(data, list | tuple):
            known = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
            tags = tag.get("items") or [None] * len(data)
            items = [self.unpack(data[i], tags[i], known.get(i), f"{name}[{i}]") for i in range(len(data))]
            return deque(items, tag["maxlen"]) if kind == "deque" else COLLECTIONS.get(kind or "", type(data))(items)
        if isinstance(data, Tensor):
            return self._unpack_tensor(data, tag, present)
        return data.copy() if isinstance(data, np.ndarray) else data

    def _pack_all(self, named: Any, name: str) -> tuple[list[Any], list[Tag] | None]:
        pairs = [self.pack(item, f"{name}[{key!r:.30}]") for key, item in named]
        tags = [tag for _, tag in pairs]
        return [data for data, _ in pairs], tags if any(tags) else None

    def _pack_tensor(self, value: Tensor, name: str) -> tuple[Any, Tag]:
        if value.layout != torch.strided or value.is_quantized:
            raise NotData(f"{name} is a sparse or quantised tensor")
        path = self._paths.get(id(value))
        data = torch.view_as_real(value) if value.is_complex() else value
        traits = {
            "is_complex": value.is_complex(),
            "is_parameter": isinstance(value, nn.Parameter),
            "requires_grad": value.requires_grad and value.is_leaf,
            "on_cpu": value.device != self._device,
            "path": path,
        }
        return data, {"kind": "tensor", **traits} if any(traits.values()) else None

    def _unpack_tensor(self, data: Tensor, tag: dict[str, Any], present: Any) -> Tensor:
        data = torch.view_as_complex(data) if tag.get("is_complex") else data
        present = self._owned.get(tag.get("path") or "", present)
        is_trained = isinstance(present, nn.Parameter) or (isinstance(present, Tensor) and id(present) in self._paths)
        if is_trained and present.shape == data.shape:
            present.data.copy_(data)
            same: Tensor = present
            return same
        device = present.device if isinstance(present, Tensor) else "cpu" if tag.get("on_cpu") else self._device
        tensor: Tensor = to_tensors(data.detach().clone(), torch.device(device))
        tensor = nn.Parameter(tensor, False) if tag.get("is_parameter") else tensor
        return tensor.requires_grad_(tag.get("requires_grad", False))

    def _pack_array(self, value: Any, name: str) -> tuple[Any, Tag]:
        is_scalar, dtype = isinstance(value, np.generic), value.dtype
        if not is_scalar and type(value) is not np.ndarray:
            raise NotData(f"{name} is a {type(value).__name__}")
        if dtype.kind in "biuf" and not is_scalar:
            return value, None
        if dtype.kind not in "biufUc":
            raise NotData(f"{name} is an array of {dtype}")
        data = (value.astype(str) if dtype.kind == "c" else value).tolist()
        return data, {"kind": "numpy", "dtype": dtype.str, "shape": list(value.shape), "is_scalar": is_scalar}

    def _pack_mapping(self, value: Mapping[Any, Any], name: str) -> tuple[Any, Tag]:
        keys, key_tags = self._pack_all((("key", key) for key in value), name)
        for key in value:
            if has_state_dict(key) or (isinstance(key, Tensor) and id(key) not in self._paths):
                raise NotData(f"a key of {name} is a {type(key).__name__}, known only by its identity")
        items, tags = self._pack_all(value.items(), name)
        pairs = list(zip(keys, items, strict=True))
        if type(value) is dict and not tags and not key_tags:
            return dict(pairs), None
        tag = {"kind": type(value).__name__, "keys": key_tags, "items": tags}
        if isinstance(value, defaultdict):
            tag["factory"] = next((label for label, each in FACTORIES.items() if each is value.default_factory), None)
        return pairs if key_tags else dict(pairs), tag

    def _unpack_mapping(self, data: Any, tag: dict[str, Any], present: Any, name: str) -> Any:
        result: dict[Any, Any] = MAPPINGS[tag.get("kind", "dict")]()
        if isinstance(result, defaultdict):
            result.default_factory = FACTORIES.get(tag["factory"])
            if tag["factory"] is None and isinstance(present, defaultdict):
                result.default_factory = present.default_factory
            elif tag["factory"] is None:
                warnings.warn(f"{name} has lost its default_factory, which is code: make it in build()", stacklevel=2)
        known = present if isinstance(present, dict) else {}
        key_tags, tags = (tag.get(part) or [None] * len(data) for part in ("keys", "items"))
        pairs = data if tag.get("keys") else data.items()
        for (key, item), key_tag, item_tag in zip(pairs, key_tags, tags, strict=True):
            key = self.unpack(key, key_tag, None, name)
            result[key] = self.unpack(item, item_tag, known.get(key), f"{name}[{key!r:.30}]")
        return result

    def _pack_object(self, value: Any, name: str) -> tuple[Any, Tag]:
        tag: dict[str, Any] = {"kind": "object", "class": type(value).__name__}
        if not isinstance(value, nn.Module):
            data, tag["state"] = self.pack(value.state_dict(), f"{name}.state_dict()")
            return data, tag
        # Such as a teacher that is made at the end of a task: a copy of the first module that is like it.
        alike = (path for path, part in self._owned.items() if type(part) is type(value) and repr(part) == repr(value))
        like = next(alike, None)
        return value.state_dict(), tag | {"like": like, "is_same": self._owned.get(like or "") is value}

    def _unpack_object(self, data: Any, tag: dict[str, Any], present: Any, name: str) -> Any:
        if not has_state_dict(present) and tag.get("like") in self._owned:
            like = self._owned[tag["like"]]
            present = like if tag["is_same"] else copy.deepcopy(like)
        if tag.get("state"):
            data = self.unpack(data, tag["state"], None, name)
        if not has_state_dict(present):
            warnings.warn(
                f"{name} was a {tag['class']}, which is code, so it now holds only its state_dict: make it in "
                "build(), or make it again and pass that to its load_state_dict",
                stacklevel=2,
            )
            return data
        # torch's optimisers keep the tensors that they are given.
        present.load_state_dict(copy.deepcopy(data) if isinstance(present, torch.optim.Optimizer) else data)
        return present

    def _unpack_generator(self, data: Any, tag: dict[str, Any], present: Any) -> Any:
        kind = tag.get("kind") or ("torch generator" if isinstance(present, torch.Generator) else "numpy generator")
        generator: Any = present if isinstance(present, GENERATORS[kind][0]) else None
        if kind == "torch generator":
            generator = generator or torch.Generator("cpu" if tag["device"] == "cpu" else self._device)
            return restore_generator(generator, data)
        if kind == "random":
            generator = generator or random.Random()
            generator.setstate(data)
        elif kind == "numpy generator":
            generator = generator or np.random.Generator(_numpy_generator(data))
            generator.bit_generator.state = data
        else:
            generator = generator or np.random.RandomState(_numpy_generator(data))
            generator.set_state(data)
        return generator


def restore_generator(generator: torch.Generator, state: Tensor) -> torch.Generator:
    if len(state) == len(generator.get_state()):
        return generator.set_state(state.cpu())
    warnings.warn(
        "the agent was saved on another kind of device, so the resume is not exact: its generators are seeded anew",
        stacklevel=2,
    )
    return generator.manual_seed(int(np.random.SeedSequence(state.tolist()).generate_state(1)[0]))


def _fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, a named tuple or a namespace."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return declared | (vars(value) if hasattr(value, "__dict__") else {})
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return dict(vars(value)) if type(value) is types.SimpleNamespace else None


def _make_record(kind: Any, fields: dict[str, Any]) -> Any:
    """Without calling the class, since loading runs no code that a file names."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    if kind is types.SimpleNamespace:
        return kind(**fields)
    record = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(class_name: str, present: Any, name: str) -> Any:
    """A class of plain data that the program has already. Nothing is imported."""
    module, _, path = class_name.partition(":")
    if type(present).__qualname__ == path:
        return type(present)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    if isinstance(found, type) and (
        dataclasses.is_dataclass(found)
        or issubclass(found, enum.Enum | types.SimpleNamespace)
        or (issubclass(found, tuple) and hasattr(found, "_fields"))
    ):
        return found
    raise UsageError(f"{name} was a {path}: import that class from {module} before loading, or make one in build()")
