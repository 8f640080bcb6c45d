"""Runs a step under the recorder, and shows the search each function just before it runs."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from rl.compiling import stand_ins
from rl.compiling.dependencies import Search
from rl.compiling.graph import NotCompilable, reason_for
from rl.compiling.numbers import NeedsPlainSizes, this_thread
from rl.compiling.recorder import Recorder, unrecorded
from rl.compiling.rewriter import Rewriter
from rl.compiling.watch import Watch


class _Stop(BaseException):
    """Python stops tracing when the tracer raises, so the step must not be able to catch this and go on."""


def run_recorded(
    recorder: Recorder, watch: Watch, step: Callable[..., Any], owner: Any, args: Any, kwargs: Any, plain_sizes: bool
) -> Any:
    search = Search(watch, owner, unrecorded)
    search.plain_sizes = plain_sizes
    search.start(step)
    watch.stand_in(vars(owner), "data", stand_ins.Data(owner.data))
    recorder.can_run_first = search.can_run_first
    this_thread.recording, this_thread.deferred = recorder, recorder.afterwards
    try:
        # On CUDA, the backward pass would call hooks on a thread that is not traced.
        with torch.autograd.set_multithreading_enabled(False), Rewriter(recorder), recorder, _traced(search, recorder):
            result = step(owner, *args, **kwargs)
    except _Stop:
        result = None
    except Exception as error:
        # If the step itself is at fault, it raises again when it runs eagerly.
        kind = NeedsPlainSizes if isinstance(error, TypeError) else NotCompilable
        raise kind(f"{recorder.problem or reason_for(error)}{_place_of(error)}") from None
    finally:
        this_thread.recording = this_thread.deferred = None
    if recorder.problem:
        raise recorder.problem
    return result


@contextlib.contextmanager
def _traced(search: Search, recorder: Recorder) -> Iterator[None]:
    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        try:
            search.before_running(frame.f_code)
        except Exception as error:
            recorder.problem = NotCompilable(reason_for(error))
            raise _Stop from None

    tracer = sys.gettrace()  # a debugger's
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(tracer)


def _place_of(error: Exception) -> str:
    """The innermost line of the user's code."""
    libraries = {"rl", "torch", "numpy", *sys.stdlib_module_names}
    places = [
        f" ({frame.f_code.co_name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in libraries
    ]
    return places[-1] if places else ""
