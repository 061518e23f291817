"""Processes that are forked from a server that has imported torch and lehr, which saves each some seconds.

A fork differs from a new interpreter in three ways: its modules are imported already, they have read the
server's environment, and it ends without Python's shutdown.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import torch

from tests.support.files import REPOSITORY

# The beginnings of the variables that no module reads as it is imported.
READ_LATE = ("LEHR_", "PYTEST_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "GLOO_")

session_environment = {}  # as it was before any test changed it


@cache
def _server():
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    paths = [str(REPOSITORY), *filter(None, [session_environment.get("PYTHONPATH")])]
    environment = session_environment | {"PYTHONPATH": os.pathsep.join(paths)}
    with mock.patch.dict(os.environ, environment, clear=True):
        forkserver.ensure_running()
    return context


def can_stand_in(environment):
    """Whether a fork behaves as a new interpreter with these variables would."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return False
    differences = environment.items() ^ session_environment.items()
    return all(name.startswith(READ_LATE) for name, _ in differences)


def fork(function, *arguments, environment):
    """Returns the `multiprocessing.Process` that calls the function."""
    process = _server().Process(target=_call, args=(function, arguments, environment))
    process.start()
    return process


def _call(function, arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def print_to(stdout, stderr):
    """Takes two file descriptors. The server's streams would remember what kind of file they once had."""
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    sys.stdout = os.fdopen(1, "w", encoding="utf-8", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", encoding="utf-8", buffering=1, closefd=False)


def _run_code(code, arguments, stdout, stderr):
    with stdout, stderr:
        print_to(stdout.fileno(), stderr.fileno())
    sys.argv = ["-c", *arguments]
    sys.path.insert(0, "")
    exec(code, {"__name__": "__main__"})


def _pipe():
    """A text file to read, and the end that can be sent to a fork."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader:
        return os.fdopen(os.dup(reader.fileno()), encoding="utf-8"), writer


class ForkedPython:
    """Stands in for the `subprocess.Popen` of `python -c code arguments`, with both outputs piped as text."""

    def __init__(self, code, arguments, environment):
        self.args = arguments
        self.stdout, out = _pipe()
        self.stderr, err = _pipe()
        with out, err:
            self._process = fork(_run_code, code, arguments, out, err, environment=environment)
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stdout.close()
        self.stderr.close()
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        readers = ThreadPoolExecutor(2)
        out = readers.submit(self.stdout.read)
        err = readers.submit(self.stderr.read)
        readers.shutdown(wait=False)
        self.wait(timeout)
        return out.result(timeout), err.result(timeout)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
