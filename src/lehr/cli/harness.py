"""`lehr eval --tasks`: its options, and its table."""

from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lehr.cli.types import typed
from lehr.errors import Refusal
from lehr.values import whole_number

if TYPE_CHECKING:
    from lehr.config import Run
    from lehr.saved import SavedModel

_COUNTS = ("few_shot", "documents")


def add_task_options(add: Callable[..., Any]) -> None:
    add(
        "--tasks",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAMES",
        help="tasks of lm-evaluation-harness, like hellaswag,arc_easy",
    )
    add("--task-folder", metavar="FOLDER", help="with task files of your own, for --tasks")
    add("--few-shot", type=typed(whole_number(0)), metavar="N", help="examples in a task's prompts")
    add("--limit", type=typed(whole_number(1)), metavar="N", help="only the first N documents of each task")
    add("--chat", action="store_true", help="put the prompts of --tasks in the chat template")


def check_task_options(arguments: Namespace) -> None:
    given = {
        "--task-folder": arguments.task_folder is not None,
        "--few-shot": arguments.few_shot is not None,
        "--limit": arguments.limit is not None,
        "--chat": arguments.chat,
    }
    if not arguments.tasks and (unused := [flag for flag, is_given in given.items() if is_given]):
        raise Refusal(f"{unused[0]} is for the tasks of lm-evaluation-harness. Name some with --tasks.")


def evaluate_tasks(saved: "SavedModel", run: "Run", arguments: Namespace) -> dict[str, Any]:
    from lehr import harness
    from lehr.config.chat import Chat
    from lehr.report.tables import print_table

    names = [name for word in arguments.tasks for name in word.replace(",", " ").split()]
    if not names:
        raise Refusal("--tasks needs a name, like hellaswag.")
    request = harness.Request(
        names,
        few_shot=arguments.few_shot,
        limit=arguments.limit,
        chat=run.chat or (Chat() if arguments.chat else None),
        folder=arguments.task_folder,
        plugin_files=arguments.plugin,
        seq_len=arguments.seq_len,
        device=run.device,
    )
    tasks = harness.evaluate_tasks(saved, request)
    rows = (row for name, figures in tasks.items() for row in _rows(name, figures))
    print_table(("task", "examples", "documents", "metric", "value", "±"), rows, left=(0, 3))
    return {"tasks": tasks}


def _rows(name: str, figures: dict[str, Any]) -> list[list[str]]:
    rows: list[list[str]] = []
    first = [name, *(_shown(figures[key], ",") for key in _COUNTS)]
    for key, value in figures.items():
        metric, comma, answer_filter = key.partition(",")
        if key not in _COUNTS and not metric.endswith("_stderr"):
            error = figures.get(f"{metric}_stderr{comma}{answer_filter}")
            rows.append([*([""] * 3 if rows else first), key, _shown(value, ",.4f"), _shown(error, ",.4f")])
    return rows


def _shown(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
