"""Runs compiled code without Python's global lock, so that a background learner's step never stalls the actor.

torch's own loader keeps the lock. This calls the same library through AOTInductor's C interface.
"""

import ctypes
import json
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def load_unlocked(package: Path, num_outputs: int) -> Callable[[list[Tensor]], list[Tensor]] | None:
    """None for a graph that calls back into torch's dispatcher, which only torch's loader serves."""
    with zipfile.ZipFile(package) as archive, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        names = archive.namelist()
        if any(json.loads(archive.read(name)).get("nodes") for name in names if name.endswith("wrapper.json")):
            return None
        library = ctypes.CDLL(archive.extract(next(name for name in names if name.endswith((".so", ".pyd"))), folder))
    model = ctypes.c_void_p()
    if library.AOTInductorModelContainerCreateWithDevice(ctypes.byref(model), ctypes.c_size_t(1), b"cpu", None):
        return None

    def run(inputs: list[Tensor]) -> list[Tensor]:
        handles = [_pointer_of(capsule, None) for capsule in torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(inputs)]
        given, outputs = (ctypes.c_void_p * len(handles))(*handles), (ctypes.c_void_p * num_outputs)()
        counted = given, ctypes.c_size_t(len(given)), outputs, ctypes.c_size_t(num_outputs)
        if library.AOTInductorModelContainerRunSingleThreaded(model, *counted, None, None):
            raise RuntimeError("a compiled step failed: turn off compile to see why")
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(
            [_capsule_of(each, None, None) for each in outputs]
        )

    weakref.finalize(run, library.AOTInductorModelContainerDelete, model).atexit = False
    return run
