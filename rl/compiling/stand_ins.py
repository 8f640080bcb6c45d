"""What a step gets in place of its usual objects while it is recorded, so that nothing it reads goes unnoticed."""

import math
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from rl.compiling.graph import NotCompilable
from rl.compiling.numbers import changing, lifted, this_thread

LIFTED_MATH = types.SimpleNamespace(
    **{name: lifted(each) if callable(each) else each for name, each in vars(math).items()}
)


class Data:
    """The agent's data manager. Its numbers and `starting` can be read, and the rest is refused."""

    def __init__(self, data: Any) -> None:
        vars(self)["_data"] = data

    def __getattr__(self, name: str) -> Any:
        data, recording = self._data, this_thread.recording
        if recording is not None and name == "starting":
            return recording.fetched(data.starting_flags)
        if this_thread.recording is not None and type(getattr(data, name)) not in (int, float):
            raise NotCompilable(f"it uses self.data.{name}")
        return changing(lambda: getattr(data, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if this_thread.recording is not None:
            raise NotCompilable(f"it changes self.data.{name}")
        setattr(self._data, name, value)


def sample(space: Any, *args: Any, **kwargs: Any) -> Any:
    """Spaces are taken for constants, which they are apart from their generators."""
    if this_thread.recording is not None:
        raise NotCompilable("it samples from a space: draw with torch")
    return type(space).sample(space, *args, **kwargs)


class Members(MutableMapping[str, Any]):
    """The result of `vars`. An attribute is followed when it is looked up."""

    def __init__(
        self, members: dict[str, Any], follow: Callable[[str], None], may_be_listed: Callable[[str], bool]
    ) -> None:
        self._members, self._follow, self._may_be_listed = members, follow, may_be_listed

    def __getitem__(self, name: str) -> Any:
        self._follow(name)
        return self._members[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._follow(name)
        self._members[name] = value

    def __delitem__(self, name: str) -> None:
        self._follow(name)
        del self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def values(self) -> Any:
        """To pick parts by their class. Following them all would lead to the environment."""
        return [self[name] if self._may_be_listed(name) else _OnlyItsClass(self._members[name]) for name in self]


class _OnlyItsClass:
    def __init__(self, value: Any) -> None:
        self._kind: type = value.__class__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _refuse(self, *args: Any) -> Any:
        raise NotCompilable("it uses an attribute that it finds through vars: name that attribute")

    __getattr__ = __bool__ = __eq__ = __hash__ = __repr__ = _refuse
