"""Settings that know which of them nobody has chosen, so that those can still be fitted to an environment."""

import copy
import dataclasses
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Self

from rl.common.settings import Settings

# By the object's id. A field or an attribute would be taken for a setting, by `fields` or by `vars`.
_OPEN: dict[int, frozenset[str]] = {}


class OpenSettings(Settings):
    """A setting is open unless it was given, even at its default value. `dataclasses.replace` keeps it so."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        self, caller, fields = super().__new__(cls), sys._getframe(1), list(cls.__dataclass_fields__)
        names = set(fields) - given.keys()
        if caller.f_globals is vars(dataclasses) and given.keys() <= set(fields):
            # `replace` has no hook. It gives the changes first, and then the other settings in their own order.
            order = list(map(fields.index, given))
            changes = max((place for place in range(1, len(order)) if order[place - 1] > order[place]), default=0)
            for old in [value for value in caller.f_locals.values() if type(value) is cls]:
                kept = {name for name in list(given)[changes:] if given[name] is vars(old).get(name)}
                names = kept & old.open_settings
        _OPEN[id(self)] = frozenset(names)
        weakref.finalize(self, _OPEN.pop, id(self))
        return self

    def __getstate__(self) -> tuple[dict[str, Any], frozenset[str]]:
        return vars(self), self.open_settings

    def __setstate__(self, state: tuple[dict[str, Any], frozenset[str]]) -> None:
        vars(self).update(state[0])
        _OPEN[id(self)] = state[1]

    @property
    def open_settings(self) -> frozenset[str]:
        """The names of those that nobody has chosen."""
        return _OPEN.get(id(self), frozenset())

    def with_open(self, names: Iterable[str]) -> Self:
        """A copy in which just these settings are open."""
        copied = copy.copy(self)
        _OPEN[id(copied)] = frozenset(names)
        return copied

    def with_defaults(self, **values: Any) -> Self:
        """With those of `values` whose settings are open. They stay open."""
        changes = {name: value for name, value in values.items() if name in self.open_settings}
        return dataclasses.replace(self, **changes).with_open(self.open_settings)
