"""`lehr eval`: what its arguments ask for, and each kind of score in turn."""

import re
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from lehr.cli.harness import check_task_options, evaluate_tasks
from lehr.config import Run, run_from_mapping
from lehr.errors import Refusal

if TYPE_CHECKING:
    from lehr.saved import SavedModel


def requested_run(arguments: Namespace) -> Run:
    """With a source for each of --data, --answers and --choices. It needs no model, so it refuses at once."""
    if not (arguments.data or arguments.choices or arguments.answers or arguments.tasks):
        raise Refusal(
            "Name a text with --data, multiple-choice questions with --choices, tasks with --answers, "
            "or those of lm-evaluation-harness with --tasks."
        )
    check_task_options(arguments)
    if arguments.reference and not arguments.data:
        raise Refusal("--reference is for pairs or labelled answers. Name some with --data.")
    named = {"data": arguments.data, "answers": arguments.answers, "choices": arguments.choices}
    sources = {name: {"path": path} for name, path in named.items() if path}
    if arguments.overrides and not sources:
        raise Refusal(f"`{arguments.overrides[0]}` has no effect on --tasks. Leave it out.")
    places = {"reward": "eval.", "guard": ""}  # by a key's first word
    overrides = (
        places.get(re.split("[.=]", override)[0], f"sources.{next(iter(sources))}.") + override
        for override in arguments.overrides
    )
    settings = {"device": arguments.device, "chat": arguments.template, "eval": {"reward": arguments.reward}}
    run = run_from_mapping({"sources": sources or {"unread": {"path": "."}}, **settings}, *overrides)
    if not arguments.answers and (
        run.eval.reward or arguments.max_tokens or arguments.show or arguments.save
    ):
        raise Refusal("--reward, --max-tokens, --show and --save are for tasks. Name some with --answers.")
    return run


def score(saved: "SavedModel", run: Run, arguments: Namespace) -> dict[str, Any]:
    from lehr.evaluation import evaluate_choices, evaluate_model
    from lehr.report.tables import choices_line

    result: dict[str, Any] = {}
    if arguments.choices:
        result |= evaluate_choices(saved, run.sources["choices"], arguments.seq_len, run.device)
        print(choices_line(result))
    if arguments.answers:
        from lehr.cli.answers import evaluate_answers

        result |= evaluate_answers(saved, run, arguments)
    if arguments.tasks:
        result |= evaluate_tasks(saved, run, arguments)
    if arguments.data:
        reference = type(saved).open(arguments.reference, arguments.plugins) if arguments.reference else None
        result |= evaluate_model(
            saved, run.sources["data"], arguments.seq_len, arguments.tokens, run.device, run.chat, reference
        )
        _print_loss(result)
    return result


def _print_loss(result: dict[str, Any]) -> None:
    bits = "" if result["bits_per_byte"] is None else "bits per byte {bits_per_byte:.4f}  "
    line = (
        "loss {loss:.4f}  perplexity {perplexity:,.2f}  "
        + bits
        + "({tokens:,} tokens in rows of {seq_len:,})"
    )
    print(line.format(**result))
    names = ("preference_accuracy", "preference_margin", "reward_accuracy", "reward_margin")
    if shown := [f"{name} {result[name]:.4f}" for name in names if result.get(name) is not None]:
        print("  ".join([*shown, f"({result['samples']:,} samples)"]))
