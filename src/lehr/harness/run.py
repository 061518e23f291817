"""One evaluation by the harness, with the seeds and defaults of its own command."""

import logging
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate

from lehr.corpus.vocabulary import for_scoring
from lehr.evaluation import exact_scorer, scoring_length
from lehr.harness import Request, own_files
from lehr.harness.model import HarnessModel
from lehr.harness.tasks import load_tasks, refusal_for
from lehr.saved import SavedModel

log = logging.getLogger(__name__)


def run_tasks(saved: SavedModel, request: Request) -> dict[str, dict[str, Any]]:
    tokenizer = saved.tokenizer()
    if request.chat:
        tokenizer, _ = for_scoring(tokenizer, request.chat)
    folder = Path(request.folder) if request.folder else None
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    with _forwarding_notices(), own_files.guarded() if folder else nullcontext():
        loaded = load_tasks(request.names, folder, saved.plugins, request.plugin_files)
        for name, task in loaded["tasks"].items():
            _set_examples(name, task, request.few_shot)
        scorer = exact_scorer(saved, request.device)
        model = HarnessModel(scorer, tokenizer, scoring_length(saved, request.seq_len))
        try:
            results = evaluate(
                lm=model,
                task_dict=loaded,
                limit=request.limit,
                log_samples=False,
                apply_chat_template=bool(request.chat),
                fewshot_as_multiturn=True,
            )
        except Exception as error:  # a task's templates and functions can raise anything
            raise refusal_for(error, request.names) from error
    return {name: _figures(name, results) for name in results["results"]}


def _set_examples(name: str, task: Any, asked: int | None) -> None:
    own = task.get_config("num_fewshot")
    if own == 0 and asked:
        log.warning(f"The task `{name}` allows no examples, so --few-shot has no effect on it.")
    task.set_config(key="num_fewshot", value=(own or 0) if asked is None or own == 0 else asked)
    task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)


def _figures(name: str, results: dict[str, Any]) -> dict[str, Any]:
    """Under the harness's names, like `acc` or `exact_match,strict-match`, less the filter `none`."""
    own = results["results"][name]
    figures = {key.removesuffix(",none"): _plain(value) for key, value in own.items() if "," in key}
    return figures | {"documents": own.get("sample_len"), "few_shot": results["n-shot"].get(name)}


def _plain(value: Any) -> float | None:
    """JSON has no NaN, and the harness writes N/A for an error that it cannot estimate."""
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.warning(f"lm-eval: {record.getMessage()}")


@contextmanager
def _forwarding_notices() -> Iterator[None]:
    """Its warnings quote task files, whose text must stay text."""
    theirs = logging.getLogger("lm_eval")
    forwarder = _Forwarder(logging.WARNING)
    theirs.addHandler(forwarder)
    try:
        yield
    finally:
        theirs.removeHandler(forwarder)
