"""Sweeps whose runs train in the test's own process, as a new interpreter for each would take seconds."""

import io
import json
import os
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from lehr.cli import jobs, main


class Finished:
    """Stands in for the process of a command that has ended."""

    stdin = None

    def __init__(self, words, slot, output):
        text = io.StringIO()
        with mock.patch.dict(os.environ, slot), redirect_stdout(text), redirect_stderr(text):
            try:
                self.returncode = main(words)
            except Exception:
                traceback.print_exc()
                self.returncode = 1
        output.write(text.getvalue().encode())

    def poll(self):
        return self.returncode

    wait = poll


class Sweeps:
    def __init__(self, space, monkeypatch):
        self.space = space
        self.launched = []  # the folders' names, in the latest sweep
        monkeypatch.setattr(jobs, "start", self._start)
        monkeypatch.setattr(jobs, "gpu_count", lambda: 0)
        monkeypatch.setattr("lehr.cli.sweep.gpu_count", lambda: 0)

    def _start(self, words, slot, output):
        self.launched += [Path(word).name for word in words if word.startswith("output=")]
        return Finished(words, slot, output)

    def __call__(self, *words, expect=0):
        """What `--json` prints, with the rest under `text`."""
        self.launched = []
        result = self.space.lehr("sweep", "run.yaml", *words, "--json", expect=expect)
        return json.loads(result.out) | {"text": result.err}

    def refusal(self, *words):
        self.launched = []
        message = self.space.lehr("sweep", "run.yaml", *words, expect=2).err
        assert self.launched == []
        return message[message.index("lehr: ") :]
