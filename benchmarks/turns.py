"""Times several contenders in turns. Each has a process of its own, so that no library's settings reach another."""

import importlib
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field


@dataclass
class Entry:
    """`maker`, as "module:name", is called with `arguments`. It gives a contender, as those of contenders.py."""

    maker: str
    arguments: list
    warm_up: int  # steps before the clock starts, in which graphs are compiled and checked
    chunk: int  # steps between looks at the clock
    python: str = sys.executable
    variables: dict = field(default_factory=dict)


def take_turns(entries, rounds, seconds, cores=None, deadline=None):
    """For each name, its "rates" and other facts, or an "error". All warm up at once, and then one runs at a time."""
    processes = {name: _start(entry, cores) for name, entry in entries.items()}
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            answers = {name: pool.submit(_answer, process) for name, process in processes.items()}
            wait(answers.values(), deadline)
            late = {"error": f"not ready within {deadline} s"}
            results = {name: answer.result() if answer.done() else late for name, answer in answers.items()}
            for name in (name for name in results if results[name] is late):
                processes[name].kill()
            time_rounds(processes, results, rounds, seconds)
        finally:
            for process in processes.values():
                process.kill()
    return results


def time_rounds(processes, results, rounds, seconds):
    for _ in range(rounds):
        for name, result in results.items():
            if "error" not in result:
                print(seconds, file=processes[name].stdin, flush=True)
                result.update(_answer(processes[name]))


def unequal_work(results):
    """What differs among those that can tell: the count of weights, or the gradient steps for each step."""
    for key in "weights", "gradient steps a step":
        found = {name: result[key] for name, result in results.items() if result.get(key)}
        if found and max(found.values()) > 1.02 ** (key != "weights") * min(found.values()):
            yield f"the {key} differ: {found}"


def with_range(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _start(entry, cores):
    job = json.dumps([entry.maker, entry.arguments, entry.warm_up, entry.chunk, cores])
    variables = os.environ | entry.variables
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [entry.variables.get("PYTHONPATH"), os.getcwd()]))
    command = [entry.python, "-P", "-m", "benchmarks.turns", job]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)


def _answer(process):
    return json.loads(process.stdout.readline() or '{"error": "it has ended, with the error above"}')


def _serve(maker, arguments, warm_up, chunk, cores):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some peers print as they learn
    warnings.filterwarnings("error", ".* is not compiled")
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, allowed[:cores])  # XLA sizes its thread pool by this
    module, name = maker.split(":")
    contender = getattr(importlib.import_module(module), name)(*arguments)
    contender.train_until(warm_up)
    facts = {"start": sum(os.times()[:4]), "weights": sum(map(math.prod, contender.weight_shapes())), "rates": []}
    first_step, first_update = contender.steps, contender.gradient_steps
    print(json.dumps(facts), file=answers, flush=True)
    for line in sys.stdin:
        before, started = contender.steps, time.perf_counter()
        while time.perf_counter() - started < float(line):
            contender.train_until(contender.steps + chunk)
        facts["rates"].append(round((contender.steps - before) / (time.perf_counter() - started), 1))
        facts["gradient steps a step"] = (contender.gradient_steps - first_update) / (contender.steps - first_step)
        facts["mb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        print(json.dumps(facts), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
