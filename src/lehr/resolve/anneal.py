"""Branches a cool-down from a checkpoint: a new run folder with the parent's past and one more phase."""

import shutil
from dataclasses import replace
from pathlib import Path

from lehr.checkpoint.checkpoint import Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.config import Plan, Run, run_from_mapping, run_to_mapping
from lehr.config.run import Tokenizer as TokenizerSetting
from lehr.config.schedule import Schedule
from lehr.config.schema import locate
from lehr.config.values import Span
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import writing_folder
from lehr.report.metrics import keep_until
from lehr.resolve.edits import phases_between
from lehr.resolve.saved import whole


def branch(origin: Path, tokens: int, output: Path | None, *overrides: str) -> Run:
    """`origin` is a checkpoint, or a run folder for its newest. A branch that exists is carried on."""
    origin = origin.absolute()
    if (parent := RunFolder(origin)).is_run:
        origin = parent.checkpoint(parent.newest_whole_step()).path
    step, record = whole(Checkpoint(origin)).describe()
    parent = RunFolder(origin.parent.parent if origin.parent.name == "checkpoints" else origin)
    folder = RunFolder((output or parent.path.with_name(f"{parent.path.name}-anneal-{step}")).absolute())
    if parent.path.resolve() in (folder.path.resolve(), *folder.path.resolve().parents):
        raise Refusal(f"A cool-down leaves {parent.path} untouched. Choose an --output outside it.")

    plan = Plan(record.run)
    past = replace(
        record.run,
        output=str(folder.path),
        tokenizer=TokenizerSetting(str(folder.tokenizer)),
        phases=tuple(phases_between(plan, 0, step)),
        lr=None,
    )
    last = past.phases[-1]
    if tokens < (last.tokens_per_step or 0):
        raise Refusal(
            f"--tokens {tokens} is less than one step of {last.tokens_per_step:,} tokens. Raise it."
        )
    cool_down = replace(
        last,
        name="anneal" if "anneal" not in past.phase_names else f"anneal-{step}",
        steps=None,
        tokens=tokens,
        lr=Schedule(plan.rate(step) or plan.rate(step + 1), Span(0), "1-sqrt", Span(share=1.0), final=0.0),
        reset_optimizer=False,
    )
    # Device and speed settings are left open, since the branch may run on another machine.
    open_again = replace(past, device=None, precision=None, compile=None, micro_batch=None)
    run = run_from_mapping(run_to_mapping(replace(open_again, phases=(*past.phases, cool_down))), *overrides)

    try:
        folder.check_ours()
    except Refusal as refusal:
        raise locate(refusal, run.document) from None
    if folder.is_run and not folder.record().run.phases[: len(past.phases)] == past.phases:
        raise Refusal(f"{folder.path} is another run, so it is left alone. Choose another --output.")
    if not folder.is_run:
        shutil.rmtree(folder.path, ignore_errors=True)  # it is empty
        with writing_folder(folder.path) as path:
            new = RunFolder(path)
            new.write_record(replace(record, run=past, request=past))
            new.write_status("stopped", step)
            shutil.copytree(origin, new.checkpoint(step).path)
            new.tokenizer.mkdir()
            Tokenizer.load(origin).save(new.tokenizer)
            if parent.metrics.exists():
                shutil.copyfile(parent.metrics, new.metrics)
                keep_until(new.metrics, step)
    return run
