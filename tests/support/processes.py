"""Commands in processes of their own."""

import subprocess
import sys
import time

TORCHRUN = sys.executable, "-m", "torch.distributed.run"


def start(*command):
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, seconds=300):
    try:
        return process.communicate(timeout=seconds)[0], process.returncode
    finally:
        process.kill()


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.005)
