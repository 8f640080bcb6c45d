"""Runs Windows' own Python under Wine, on a display and in a Wine prefix of its own.

    python .ci/windows_check.py [PART ...]

A part is the name of a test in windows_tests.py without its `test_`, or `suite`, or a path in tests/.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".windows"
COMMANDS = re.findall(r"^def test_(\w+)", (ROOT / ".ci/windows_tests.py").read_text("utf-8"), re.MULTILINE)
# What touches files, processes and sockets. tests/run and tests/cli need fork, and the rest is mostly arithmetic.
SUITE = [
    *("tests/files", "tests/common", "tests/eval/test_record.py", "tests/eval/test_plots.py", "tests/envs/screen"),
    *("tests/envs/test_monitor.py", "tests/envs/torcs/test_client.py"),
]
# Under Wine 8, torch crashes while it reports a device name that it doesn't know.
LEFT_OUT = ["--deselect", "tests/common/test_machine.py::test_a_device_that_is_not_there_is_an_error[gpu]"]
# Wine 8 can crash when a variable is removed from the environment, as pytest does after each test.
PYTEST = "import pytest, _pytest.runner as r; r._update_current_test_var = lambda *_: None; exit(pytest.main())"
# A test that hangs ends the run with its stack.
OPTIONS = ["-p", "no:cacheprovider", "-o", "faulthandler_timeout=600", "-o", "faulthandler_exit_on_timeout=true"]
SECONDS = int(os.environ.get("WINDOWS_CHECK_SECONDS", 1800))  # for each of the two runs of pytest


def pytest(arguments: list[str], variables: dict[str, str]) -> bool:
    started = time.monotonic()
    command = ["wine", str(HOME / "python/python.exe"), "-u", "-c", PYTEST, "-ra", *OPTIONS, *LEFT_OUT]
    # Through a pipe, since Python under Wine can't take over a file or a terminal as its output.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as relay:
        streams = {"stdin": subprocess.DEVNULL, "stdout": relay.stdin, "stderr": relay.stdin}
        try:
            status = subprocess.run([*command, *arguments], cwd=ROOT, env=variables, timeout=SECONDS, **streams)
        except subprocess.TimeoutExpired:
            print(f"\nno end after {SECONDS} s: run fewer parts, or raise WINDOWS_CHECK_SECONDS")
            return False
        finally:
            subprocess.run(["wineserver", "--kill"], env=variables)  # of this prefix alone
    print(f"took {time.monotonic() - started:.0f} s", flush=True)
    return status.returncode == 0


def main(parts: list[str]) -> bool:
    for part in parts:
        if part not in [*COMMANDS, "suite"] and not part.startswith("tests"):
            sys.exit(f"there is no part {part!r}: choose from {', '.join(COMMANDS)}, suite, or a path in tests/")
    commands = [f".ci/windows_tests.py::test_{part}" for part in parts if part in COMMANDS]
    suite = [path for part in parts if part not in COMMANDS for path in (SUITE if part == "suite" else [part])]
    display = ["Xvfb", "-displayfd", "1", "-screen", "0", "640x480x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(display, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        variables = {name: os.environ[name] for name in ("HOME", "PATH", "PYTEST_ADDOPTS") if name in os.environ}
        variables |= {
            "DISPLAY": f":{server.stdout.readline().strip()}",
            "LC_ALL": "C.UTF-8",  # for file names
            "KMP_AFFINITY": "disabled",
            "PYTHONPATH": f"Z:{ROOT};Z:{HOME}/site",
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b",
            "WINEPATH": f"Z:{HOME}/python;Z:{HOME}/python/Library/bin",
            "WINEPREFIX": str(HOME / "prefix"),
        }
        try:
            passed = [pytest(arguments, variables) for arguments in (commands, suite) if arguments]
        finally:
            server.terminate()
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or [*COMMANDS, "suite"]))
