"""A script that ViZDoom starts in place of its engine: supervisor.py OWNER_PID FOLDER ENGINE ARGUMENT...

Left to itself the engine writes into the working folder, dies of the terminal's Ctrl-C before the trainer
has saved, and outlives a trainer that is killed. Only the standard library is used, so that it starts fast.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

POLL_SECONDS = 0.2


def kill_when_orphaned(engine: "subprocess.Popen[bytes]", owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(POLL_SECONDS)
    engine.kill()


def supervise(owner: int, folder: str, command: list[str]) -> None:
    os.setsid()
    engine = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL)
    threading.Thread(target=kill_when_orphaned, args=(engine, owner), daemon=True).start()
    engine.wait()
    if os.getppid() != owner:
        shutil.rmtree(folder, ignore_errors=True)
        instance = command[command.index("+viz_instance_id") + 1]
        for shared_memory in Path("/dev/shm").glob(f"ViZDoom*{instance}"):
            shared_memory.unlink(missing_ok=True)


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
