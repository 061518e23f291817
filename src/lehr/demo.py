"""A first run that needs no download: a small model learns from Python's own library source."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from lehr.config import Run, run_from_mapping
from lehr.config.model import Model
from lehr.generation import Sampling, generate
from lehr.hardware import detect
from lehr.planning.sizing import affordable_tokens
from lehr.plugins import Plugins
from lehr.saved import SavedModel

PRESET = "1m"
SECONDS = 90
MAX_TOKENS = 5_000_000  # about four epochs over the text
PROMPTS = ("def read_file(path):\n", "class Queue:\n", "import os\n")


def demo_run(output: str, *overrides: str) -> Run:
    library = Path(sysconfig.get_path("stdlib"))
    tokens = min(MAX_TOKENS, affordable_tokens(Model(PRESET).spec(), SECONDS * detect().flops()))
    settings = {
        "output": output,
        "model": PRESET,
        "sources": {"python": {"path": str(library / "*.py"), "format": "text", "bad_records": "skip"}},
        "phases": [{"tokens": tokens}],
        "compile": False,
    }
    return run_from_mapping(settings, *overrides)


def samples(output: Path, plugins: Plugins) -> Iterator[tuple[str, str]]:
    """Prompts with their continuations."""
    saved = SavedModel.open(str(output), plugins)
    model = saved.load("cpu")
    tokenizer = saved.tokenizer()
    for seed, prompt in enumerate(PROMPTS):
        yield prompt, "".join(generate(model, tokenizer, prompt, Sampling(64, 0.7, top_k=40, seed=seed)))
