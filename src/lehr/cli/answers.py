"""`lehr eval --answers`: a saved model answers the tasks in some files."""

import json
import logging
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lehr.config import Run
from lehr.config.chat import Chat
from lehr.config.refusals import about
from lehr.config.reward import USUAL_MAX_TOKENS
from lehr.config.sources import Source
from lehr.corpus.recognise import list_source
from lehr.corpus.tasks import as_tasks
from lehr.corpus.vocabulary import check_table_size, for_scoring
from lehr.data.cache import Cache
from lehr.data.kinds.tasks import TaskData, Tasks
from lehr.data.prepare import Preparer
from lehr.data.source import Encoder, Lookup, Opening
from lehr.data.tasks import Task, expected_answer
from lehr.errors import Refusal
from lehr.exam import TASKS_AT_ONCE, Graded, figures, grade
from lehr.files import explaining_write, write_text
from lehr.formats.families.family import build_in
from lehr.hardware import detect
from lehr.rewards.reward import Rewarder, open_reward
from lehr.saved import SavedModel
from lehr.text import printable
from lehr.values import Count

log = logging.getLogger(__name__)

KEY = "--answers"
PROGRESS_SECONDS = 15


def evaluate_answers(saved: SavedModel, run: Run, arguments: Namespace) -> dict[str, Any]:
    """`run` has the source `answers`, and the reward in its `eval`."""
    target = Path(arguments.save) if arguments.save else None
    if target and (target.exists() or not target.parent.is_dir()):
        problem = "exists, and is left alone" if target.exists() else "lies in no folder that exists"
        raise Refusal(f"{target} {problem}. Name a new file for --save.")
    trained_with = saved.packing.get("max_tokens", USUAL_MAX_TOKENS)
    max_tokens = arguments.max_tokens or build_in(saved.folder, Count, trained_with, ("max_tokens",))
    with closing(open_reward(run.eval.reward, arguments.plugins, run.guard)) as rewarder:
        found = _open_tasks(saved, run.sources["answers"], run.chat or Chat())
        with about(KEY):
            rewarder.check(found)
        found.check_positions(saved.spec.position_table)
        tasks = [found[sample] for sample in found.to_pose(saved.spec.position_table, None)]
        graded = list(_graded(saved, run, found, tasks, rewarder, max_tokens))

    lines = [_line(task, each) for task, each in zip(tasks, graded, strict=True)]
    for line in lines[: arguments.show or 0]:
        print(printable("--- {origin}  reward {reward:g}\n{prompt}\n→ {answer}".format(**line)))
    result = figures(graded) | {"max_tokens": max_tokens, "chat_template": found.prompter.has_template}
    print(_summary(result))
    if target:
        with explaining_write(target):
            write_text(target, "".join(json.dumps(line, default=str) + "\n" for line in lines))
    return result


def _open_tasks(saved: SavedModel, source: Source, chat: Chat) -> Tasks:
    cache = Cache()
    source = as_tasks(source, KEY)
    if source.kind != "tasks":
        raise Refusal("takes records with a `prompt`. Leave out `kind`.", KEY)
    listing = list_source(KEY, source, Lookup(cache, for_evaluation=True, read_whole=True))
    tokenizer = saved.tokenizer() if chat == Chat() else for_scoring(saved.tokenizer(), chat)[0]
    encoder = Encoder(tokenizer, Preparer(cache, tokenizer, []), chat)
    data = listing.open(Opening(saved.spec.vocab_size, encoder, isolate_documents=False))
    assert isinstance(data, TaskData)
    check_table_size(tokenizer, saved.spec.vocab_size, [data])
    return data.training_samples


def _graded(
    saved: SavedModel, run: Run, found: Tasks, tasks: list[Task], rewarder: Rewarder, max_tokens: int
) -> Iterator[Graded]:
    model = saved.load(detect(run.device).device)
    reported_at = time.monotonic()
    for first in range(0, len(tasks), TASKS_AT_ONCE):
        if time.monotonic() - reported_at > PROGRESS_SECONDS:
            log.info(f"  {first:,} of {len(tasks):,} tasks so far")
            reported_at = time.monotonic()
        own = tasks[first : first + TASKS_AT_ONCE]
        yield from grade(model, found.prompter.tokenizer, own, rewarder, max_tokens)


def _line(task: Task, graded: Graded) -> dict[str, Any]:
    return {"prompt": task.prompt, "expected": expected_answer(task.record)} | asdict(graded)


def _summary(result: dict[str, Any]) -> str:
    exact = "" if result["exact_match"] is None else f"  exact match {result['exact_match']:.2%}"
    details = f"{result['task_count']:,} tasks, {result['answer_tokens']:,.1f} tokens an answer"
    if result["cut_off"]:
        details += f", {result['cut_off']:.1%} cut off at --max-tokens {result['max_tokens']:,}"
    return f"reward {result['reward']:.4f}{exact}  ({details})"
