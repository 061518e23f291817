"""Inputs and ways to run lehr that the tests share."""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lehr
from lehr.cli import main
from lehr.config.document import Document
from lehr.config.model import Model
from lehr.config.schema import build
from lehr.model import Transformer

REPOSITORY = Path(__file__).parent.parent
EOS = 256  # of the `bytes` tokenizer
TINY = {"hidden_size": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_size": 64}
HYBRID = TINY | {"pattern": ["mamba", "attention"], "state_size": 4}
MAMBA = TINY | {"mixer": "mamba", "heads": None, "kv_heads": None, "ffn_size": 0}
QWEN3_5 = TINY | {"pattern": ["deltanet", "attention"], "norm": "rms_offset", "qk_norm": True}
QWEN3_5 |= {"attention_gate": True, "rope_share": 0.5, "key_heads": 2, "value_heads": 4, "key_dim": 6}
WORDS = ("the", "glass", "cools", "slowly", "in", "a", "long", "kiln", "and", "keeps", "its", "shape")


def sentences(count, seed=0, words=(3, 30)):
    rng = random.Random(seed)
    return [f"{n} " + " ".join(rng.choices(WORDS, k=rng.randint(*words))) + "." for n in range(count)]


def write_jsonl(path, texts):
    records = (text if isinstance(text, dict) else {"text": text} for text in texts)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return Path(path)


def random_model(**sizes):
    """With no zero or unit weights, behind which a fault could hide."""
    model = Transformer(build(Model, TINY | {"vocab_size": 300} | sizes, (), Document()).spec())
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 1.0 if weight.ndim == 1 else 0.0, 0.2)
    return model


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_same_tensors(left, right):
    assert left.keys() == right.keys()
    assert [name for name in left if not torch.equal(left[name], right[name])] == []


def assert_twins(fast, plain, inputs, tolerance=2e-5):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = fast(*inputs).float(), plain(*inputs)
    weights = torch.randn_like(outputs[1])
    results = [(output, *torch.autograd.grad(output, inputs, weights)) for output in outputs]
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def assert_close_gradients(model, expected):
    """Rounding goes with the largest entry of a tensor: in fp32 it reaches about 1e-4 of that."""
    found = {name: weight.grad for name, weight in model.named_parameters()}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).abs().max() <= 3e-4 * gradient.abs().max(), name


class largest_tensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.005)


@dataclass
class Result:
    status: int
    out: str
    err: str


class Workspace:
    """A folder with data.jsonl and run.yaml, in which commands run as a user would type them."""

    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys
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

    def start(self, *arguments, prelude="", env=None):
        """In a process of its own, after the Python code `prelude`."""
        code = f"import sys\n{prelude}\nfrom lehr.cli import main\nsys.exit(main(sys.argv[1:]))"
        return subprocess.Popen(
            [sys.executable, "-c", code, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | (env or {}),
        )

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
