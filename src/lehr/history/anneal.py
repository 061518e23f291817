"""Branches a cool-down from a checkpoint: a new run folder with the parent's past and one more phase."""

import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lehr.checkpoint.checkpoint import Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.seals import CHECKSUMS, read_sealed, write_sealed
from lehr.config import Plan, Run, run_from_mapping, run_to_mapping
from lehr.config.run import Kernels
from lehr.config.schedule import Schedule
from lehr.config.sources import Tokenizer as TokenizerSetting
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import explaining_write, read_json, writing_folder
from lehr.formats.base_place import present_place, recorded_place
from lehr.formats.run_folder import whole
from lehr.history.base import based_on
from lehr.history.edits import phases_between
from lehr.history.identity import wandb_id
from lehr.history.past import changes
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.report.metrics import keep_until
from lehr.saved import SavedModel, runs_inside
from lehr.values import Span, decided

log = logging.getLogger(__name__)


def branch(
    origin: Path, tokens: int, output: Path | None, *overrides: str, plugins: Plugins = NO_PLUGINS
) -> Run:
    """`origin` is a checkpoint, or a run folder for its newest."""
    origin = next((inner.path for inner in runs_inside(origin) if inner.is_run), origin).resolve()
    if (parent := RunFolder(origin)).is_run:
        origin = parent.checkpoint(parent.newest_whole_step()).path
    parent = RunFolder(origin.parent.parent if origin.parent.name == "checkpoints" else origin)
    usual = parent.path.with_name(f"{parent.path.name}-anneal-{origin.name.removeprefix('step-')}")
    folder = RunFolder((output or usual).resolve())
    if folder.path.is_relative_to(parent.path):
        raise Refusal(f"A cool-down leaves {parent.path} untouched. Choose an --output outside it.")
    if any(override.partition("=")[0].strip() == "output" for override in overrides):
        raise Refusal("Name a cool-down's folder with --output.")

    identity = {"origin": str(origin), "tokens": tokens}
    if (origin / CHECKSUMS).exists():  # the parent may have pruned it since
        identity["checksums"] = read_json(whole(Checkpoint(origin)).path / CHECKSUMS)
    folder.check_ours()
    if not folder.is_run:
        base = _checked_base(whole(Checkpoint(origin)), parent, overrides, plugins)
        _create(folder, parent, Checkpoint(origin), tokens, identity, base)
    known, damage = read_sealed(folder.branch_file)
    if damage or not known.keys() >= {"origin", "tokens", "run"}:
        known = _restored(folder, Checkpoint(origin), tokens, identity)
    if any(known.get(key) != value for key, value in identity.items()):
        raise Refusal(
            f"{folder.path} is another run, so it is left alone. Choose another --output, "
            f"or carry that one on with `lehr train {folder.path}`."
        )
    return run_from_mapping(known["run"], *overrides)


def is_cool_down(phase_name: str) -> bool:
    return bool(re.fullmatch(r"anneal(-\d+)?", phase_name))


def _checked_base(
    checkpoint: Checkpoint, parent: RunFolder, overrides: Sequence[str], plugins: Plugins
) -> str | None:
    """Where it lies, if the checkpoint needs one. The trainer would check it only in the new folder."""
    if not checkpoint.is_thin:
        return None
    _, record = checkpoint.describe()
    of_model = (override for override in overrides if re.match(r"\s*model(\.base)?\s*=", override))
    named = decided(run_from_mapping(run_to_mapping(record.run), *of_model).model).base
    place = named if named != recorded_place(record) else present_place(record, parent)
    SavedModel.open(str(checkpoint.path), plugins, place).reader.check_base()
    return place


def _restored(folder: RunFolder, checkpoint: Checkpoint, tokens: int, identity: dict) -> dict:
    """The folder's branch.json, if its run is the one that this command would make. Else it is empty."""
    if checkpoint.damage():
        return {}
    asked = folder.record().asked
    branched = _branched(
        folder, checkpoint, tokens, decided(asked.model).base if checkpoint.is_thin else None
    )
    known = identity | {"run": run_to_mapping(_left_open(branched))}
    if changes(asked, run_from_mapping(known["run"])):
        return {}
    with folder.locked(), explaining_write(folder.path):
        folder.set_aside(folder.branch_file)
        write_sealed(folder.branch_file, known)
    log.warning(f"{folder.branch_file} is missing or damaged, and is written again.")
    return known


def _branched(folder: RunFolder, checkpoint: Checkpoint, tokens: int, base: str | None) -> Run:
    step, record = checkpoint.describe()
    run = _cooled_down(based_on(base, record.run) if base else record.run, step, tokens)
    tokenizer = TokenizerSetting(str(folder.tokenizer)) if checkpoint.has_tokenizer else run.tokenizer
    return replace(run, output=str(folder.path), tokenizer=tokenizer)


def _left_open(run: Run) -> Run:
    """In its speed settings, since the branch may run on another machine."""
    return replace(
        run,
        device=None,
        parallel=None,
        recompute=None,
        precision=None,
        compile=None,
        micro_batch=None,
        time_limit=None,
        kernels=Kernels(),
    )


def _create(
    folder: RunFolder,
    parent: RunFolder,
    checkpoint: Checkpoint,
    tokens: int,
    identity: dict,
    base: str | None,
) -> None:
    step, record = checkpoint.describe()
    run = _branched(folder, checkpoint, tokens, base)
    asked = _left_open(run)
    shutil.rmtree(folder.path, ignore_errors=True)  # it is empty
    with explaining_write(folder.path), writing_folder(folder.path) as path:
        new = RunFolder(path)
        new.write_record(replace(record, run=run, request=asked, asked=asked, wandb_id=wandb_id(run, None)))
        new.write_status("stopped", step)
        write_sealed(new.branch_file, identity | {"run": run_to_mapping(asked)})
        shutil.copytree(checkpoint.path, new.checkpoint(step).path)
        if checkpoint.has_tokenizer:
            new.tokenizer.mkdir()
            with new.sealed_tokenizer().sealing():
                Tokenizer.load(checkpoint.path).save(new.tokenizer)
        for origin in map(int, record.references):
            for kept in (parent.reference_values(origin), parent.reference_weights(origin)):
                if kept.is_file():
                    (path / kept.parent.name).mkdir(exist_ok=True)
                    shutil.copyfile(kept, path / kept.relative_to(parent.path))
        if parent.metrics.is_file():
            shutil.copyfile(parent.metrics, new.metrics)
            keep_until(new.metrics, step)


def _cooled_down(run: Run, step: int, tokens: int) -> Run:
    plan = Plan(run)
    past = list(phases_between(plan, 0, step))
    batch = plan.phase(step).tokens_per_step
    if tokens < batch:
        raise Refusal(f"--tokens {tokens} is less than one step of {batch:,} tokens. Raise it.")
    cool_down = replace(
        past[-1],
        name=f"anneal-{step}" if "anneal" in run.phase_names else "anneal",
        steps=tokens // batch,
        lr=Schedule(plan.rate(step) or plan.rate(step + 1), Span(0), "1-sqrt", Span(share=1.0), final=0.0),
        reset_optimizer=False,
    )
    return replace(run, phases=(*past, cool_down), lr=None, tokens_per_step=None)
