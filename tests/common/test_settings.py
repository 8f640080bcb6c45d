import dataclasses
import json
from typing import Any, Literal

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rl.common.settings import Count, Fraction, LinearSchedule, Positive, Schedule, Settings, field_docs
from rl.errors import UsageError

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Example(Settings):
    size: Count | None = 1
    """How many,
    at most."""
    lr: Positive | Schedule = 0.1
    share: Fraction = 0.5
    hidden: tuple[Count, ...] = ()
    pair: tuple[Count, Count] | None = None
    names: tuple[str, ...] = ()
    kind: Literal["gru", "lstm"] | None = None
    on: bool = False
    table: dict[str, Any] = dataclasses.field(default_factory=dict)


COUNTS, RATES = st.integers(1, 2**70), st.floats(1e-300, 1e300)
EXAMPLES = st.builds(
    Example,
    size=COUNTS | st.none(),
    lr=RATES | st.builds(LinearSchedule, RATES, RATES, COUNTS),
    share=st.floats(0, 1),
    hidden=st.lists(COUNTS, max_size=3),
    pair=st.none() | st.tuples(COUNTS, COUNTS),
    names=st.lists(st.sampled_from(["Kills", "none", "1"])),
    kind=st.sampled_from(["gru", "lstm", None]),
    on=st.booleans(),
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123456789.:,-e_ naif[]²\u0661") | st.dates(),
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.text(max_size=1), parts, max_size=2),
    max_leaves=4,
)


@quick
@given(EXAMPLES)
def test_settings_come_back_from_json_and_from_text(example):
    values = example.to_dict()
    assert Example.from_dict(json.loads(json.dumps(values))) == example
    del values["table"]
    texts = {name: " ".join(map(str, v)) if isinstance(v, list) else str(v) for name, v in values.items()}
    assert Example.from_dict(texts) == example


@quick
@given(ANYTHING)
def test_any_value_is_taken_for_good_or_refused_by_name(value):
    for name in Example.__dataclass_fields__.keys() - {"table"}:
        try:
            example = Example.from_dict({name: value})
        except UsageError as error:
            assert str(error).startswith(f"{name} must be")
        else:
            assert Example.from_dict(json.loads(json.dumps(example.to_dict(), allow_nan=False))) == example


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("size", "1e6", 1_000_000),
        ("size", " 1_000 ", 1000),
        ("size", np.int8(3), 3),
        ("size", "None", None),
        ("lr", "1e-3:0:1e4", LinearSchedule(1e-3, 0, 10_000)),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", 64, (64,)),
        ("kind", "LSTM", "lstm"),
        ("on", "FALSE", False),
    ],
)
def test_usual_spellings(name, given, meant):
    value = getattr(Example.from_dict({name: given}), name)
    assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("size", value) for value in (0, 1.5, True, "1,000", "")],
        *[("lr", value) for value in ("nan", "inf", "0,001", "1:0", "1:0:0", "-1:0:5")],
        *[("share", 1.01), ("pair", [1]), ("on", 1), ("kind", "rnn"), ("table", ["ab"]), ("table", "")],
    ],
)
def test_impossible_values(name, given):
    with pytest.raises(UsageError, match=f"^{name} must be"):
        Example.from_dict({name: given})


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean 'hidden'"):
        Example.from_dict({"hiden": [1]})


def test_a_schedule_stays_at_its_end():
    assert [LinearSchedule(1, 0.5, 10)(steps) for steps in (0, 5, 10, 99)] == [1, 0.75, 0.5, 0.5]


def test_docs_are_read_from_under_the_fields():
    assert field_docs(Example) == {"size": "How many, at most."}
