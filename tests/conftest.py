import gc
import os

import torch
from hypothesis import HealthCheck, settings

# Small networks are fastest on one thread, and tests run side by side. Child processes inherit it.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# At Python's own threshold, a tenth of the tests' time goes to collections that walk all of torch's objects.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--broad", action="store_true", help="run every case of tests/compiling through the real compiler")
