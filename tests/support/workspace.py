"""A folder in which a test runs lehr and reads what it wrote."""

import json
import os

import yaml
from safetensors.torch import load_file

import lehr
from lehr.cli import main
from tests.support.files import snapshot
from tests.support.inputs import sentences, write_jsonl
from tests.support.models import TINY
from tests.support.processes import Result, start_python
from tests.support.tensors import assert_same_tensors


class Workspace:
    """A folder with data.jsonl and run.yaml, in which commands run as a user would type them."""

    def __init__(self, path, capsys):
        self.path = path
        self._capsys = capsys
        write_jsonl(path / "data.jsonl", sentences(400))
        self.write()

    def write(self, **settings):
        usual = {
            "output": "out",
            "device": "cpu",
            "precision": "fp32",  # `auto` would make tolerances depend on the CPU
            "tokenizer": "bytes",
            "model": TINY,
            "sources": {"data": "data.jsonl"},
            "tokens_per_step": 128,
            "phases": [{"name": "main", "steps": 8, "seq_len": 32}],
            "eval": {"tokens": 256, "holdout": "5%"},
            "report": {"sample_tokens": 4},  # the usual 32 cost as much as the eight steps
        }
        settings = {key: value for key, value in (usual | settings).items() if value is not None}
        (self.path / "run.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")

    def lehr(self, *arguments, expect=0):
        self._capsys.readouterr()
        result = Result(main([str(argument) for argument in arguments]), *self._capsys.readouterr())
        assert expect in (None, result.status), result.err
        return result

    def json(self, *arguments):
        return json.loads(self.lehr(*arguments, "--json").out)

    def train(self, *arguments, expect=0):
        return self.lehr("train", "run.yaml", *arguments, expect=expect)

    def refusal(self, *arguments):
        """The message of a refused `lehr train`, which must leave the output as it was."""
        before = snapshot(self.path / "out")
        message = self.train(*arguments, expect=2).err
        assert snapshot(self.path / "out") == before
        return message[message.index("lehr: ") :]

    def trainer(self, *overrides, callbacks=()):
        return lehr.Trainer(lehr.load_run(self.path / "run.yaml", *overrides), callbacks)

    def start(self, *arguments, prelude="", env=None, cold=False):
        """In a process of its own, after the Python code `prelude`. `cold` asks for a new interpreter."""
        code = f"import sys\n{prelude}\nfrom lehr.cli import main\nsys.exit(main(sys.argv[1:]))"
        return start_python(code, [str(word) for word in arguments], os.environ | (env or {}), cold)

    def process(self, *arguments, expect=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=900)
        assert process.returncode == expect, err
        return Result(process.returncode, out, err)

    def metrics(self, output="out"):
        """Without the clock."""
        lines = map(json.loads, (self.path / output / "metrics.jsonl").read_text().splitlines())
        return [{key: line[key] for key in line if key != "tokens_per_second"} for line in lines]

    def column(self, key, output="out"):
        return [line.get(key) for line in self.metrics(output)]

    def steps_logged(self, output="out"):
        path = self.path / output / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def weights(self, output="out", model="final"):
        return load_file(self.path / output / model / "model.safetensors")

    def status(self, output="out"):
        return json.loads((self.path / output / "status.json").read_text())

    def checkpoints(self, output="out"):
        return sorted(path.name for path in (self.path / output / "checkpoints").iterdir())

    def assert_same_run(self, left, right):
        assert self.metrics(left) == self.metrics(right)
        assert_same_tensors(self.weights(left), self.weights(right))
