"""Run → Job. Each step takes values and returns a new one. It writes to the cache, never to the run folder.

A run passes through three forms: `asked` as the user wrote it, the `request` with all that decides the result
filled in, and the `run` that is trained, with the folder's past and this machine's settings for speed.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.checkpoint.thin import self_contained
from lehr.config import Plan, Run
from lehr.config.model import Model
from lehr.config.plan import PlannedEvaluation
from lehr.config.schema import locate
from lehr.config.sources import Tokenizer
from lehr.corpus.corpus import check_use, stored_for_plan
from lehr.corpus.given import with_own_sources
from lehr.corpus.listings import list_sources
from lehr.corpus.tasks import with_twins
from lehr.engine.setup import Setup
from lehr.errors import Refusal
from lehr.hardware import Hardware, detect, detect_several, named_gpus
from lehr.history import edits
from lehr.history.base import with_moved_base
from lehr.history.blame import blamed
from lehr.history.carry import carry_choices
from lehr.history.identity import wandb_id
from lehr.history.past import Past, PastChanged, with_begun_rules
from lehr.resolve import execution, plugins, take_over
from lehr.resolve.adapter import with_adapter
from lehr.resolve.advice import advise
from lehr.resolve.architecture import (
    choose_model,
    continuing,
    open_base,
    warn_of_architecture,
    with_architecture,
)
from lehr.resolve.base import BaseUse, at_first_step, check_base, known_base, on_resume
from lehr.resolve.export import with_export_type
from lehr.resolve.frozen import fill_frozen_types
from lehr.resolve.inputs import Inputs
from lehr.resolve.job import Job
from lehr.resolve.kernels import choose_kernels
from lehr.resolve.layout import choose_layout
from lehr.resolve.objective import with_own_keys
from lehr.resolve.recipe import warn_of_idle_settings
from lehr.resolve.request import Request, fill_request
from lehr.resolve.take_over import Handover
from lehr.resolve.tasks import check_rewards, check_tasks
from lehr.resolve.teachers import Teachers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    hardware: Hardware
    lacks: list[Refusal]


@dataclass(frozen=True)
class Start:
    """Where this launch begins."""

    step: int
    finished: bool
    base: BaseUse
    handover: Handover | None = None


def resolve(run: Run, inputs: Inputs) -> Job:
    """A refusal leaves here with the file and line of its key."""
    try:
        if not run.output:
            raise Refusal("name the run's folder.", "output")
        folder = RunFolder(Path(run.output))
        if inputs.purpose == "train":
            folder.check_ours()
        for note in run.document.notes:
            log.warning(note)
        asked = plugins.with_plugin_model(with_twins(with_own_sources(run, inputs.sources)))
        asked = take_over.with_checkpoint(with_architecture(asked))
        plugins.check_names(asked)
        check_rewards(asked, is_only_shown=inputs.purpose == "read" and folder.is_run)
        past = Past.of(folder, asked)
        try:
            return _resume(asked, folder, past, inputs) if past else _decide(asked, folder, None, inputs)
        except PastChanged as refusal:
            if inputs.purpose == "train":
                raise
            reason = locate(refusal, run.document)
            log.warning(f"This is shown as a new run. `lehr train` would refuse it: {reason}")
            return _decide(asked, folder, None, inputs)
    except Refusal as refusal:
        if refusal.key:
            refusal.args = locate(refusal, run.document).args
            refusal.key = None
        raise


def _resume(asked: Run, folder: RunFolder, past: Past, inputs: Inputs) -> Job:
    plugins.check_still_given(asked, past.record.plugins)
    asked, past = with_moved_base(with_begun_rules(asked, past.record), past, folder)
    try:
        return _decide(asked, folder, past, inputs)
    except Refusal as refusal:
        raise blamed(refusal, asked, past) from None


def _decide(asked: Run, folder: RunFolder, past: Past | None, inputs: Inputs) -> Job:
    carried = with_own_keys(take_over.with_budget(carry_choices(asked, past) if past else asked))

    # What is there: the teachers, the devices, the files, and the weights to start from.
    teachers = Teachers(carried, past, folder, may_fetch=inputs.purpose == "train")
    carried = teachers.run
    past = teachers.past
    machine = _survey(carried, folder, inputs)
    hardware = machine.hardware
    warnings = inputs.tolerate(machine.lacks, asked)
    listings = list_sources(carried, inputs.sources, may_estimate=inputs.purpose == "plan")
    if past:
        edits.check_data(carried, listings.training, past)
    model = choose_model(carried, listings, hardware, is_begun=past is not None)
    carried, model = with_adapter(carried, model)

    # What is trained. A layout that cannot work is refused before any text is prepared.
    layout = choose_layout(replace(carried, model=model.model), model.draft, hardware.count, past)
    if layout.misfit and inputs.purpose != "read" and not (past and past.finished):
        raise layout.misfit
    carried = replace(carried, parallel=layout.parallel)
    request = fill_request(carried, asked, model, listings, folder, past, teachers.first)
    request = fill_frozen_types(request, hardware, past, may_fetch=inputs.purpose == "train")
    request = replace(request, run=with_export_type(request.run, request.spec, past))
    run = edits.with_past(request.run, past, folder.tokenizer) if past else request.run
    spec = request.spec
    run = teachers.checked(run, spec, request.corpus.vocabulary)
    plan = Plan(run)
    identities = teachers.identities(run, may_read=inputs.purpose == "train")

    # How it is trained here, and from where.
    run = execution.fill_execution(run, spec, plan, hardware, past.record if past else None)
    start = _find_start(run, asked, request, plan, folder, past, inputs)
    corpus = request.corpus
    advice = None
    if start.finished:
        _warn_of_spent_budgets(asked, request.run)
    else:
        if layout.misfit and inputs.purpose != "read":
            raise layout.misfit
        as_saved = run if start.base.is_relied_on else self_contained(run)
        advice = advise(as_saved, asked, request, hardware, is_begun=past is not None)
        lacks = execution.shortcomings(as_saved, spec, plan, hardware, folder, advice)
        warnings += inputs.tolerate(lacks, asked)
        warn_of_idle_settings(run, plan)
        warn_of_architecture(spec)
        if inputs.purpose == "train":
            run = replace(run, kernels=choose_kernels(run, spec, plan, hardware))
        execution.warn_if_synced(folder.path)
        corpus = stored_for_plan(corpus, plan)
        check_use(corpus, plan)
        check_tasks(run, spec, plan, corpus)
    if past:
        edits.report(request.run, run, past, start.finished)
    corpus.check_table_size(spec.vocab_size)

    setup = Setup.of(run, spec)
    record = replace(_record(run, asked, request, hardware, past), base=start.base.known, teachers=identities)
    if not start.finished:
        plugins.check_user_code(run, setup, plan)
    if past:
        plugins.warn_of_changes(past.record.plugins, record.plugins, past.step)
    else:
        plugins.warn_of_unread_size(asked, spec)

    return Job(
        record=record,
        setup=setup,
        plan=plan,
        evaluation=PlannedEvaluation.of(run.eval),
        hardware=hardware,
        folder=folder,
        step=start.step,
        finished=start.finished,
        base=start.base.model,
        relies_on_base=start.base.is_relied_on,
        handover=start.handover,
        chosen=_left_open(asked, request.run, listings.has_text),
        warnings=warnings + corpus.warnings,
        advice=advice,
        corpus=corpus,
    )


def _survey(run: Run, folder: RunFolder, inputs: Inputs) -> Machine:
    """Devices that are missing are stood in for by those that there are."""
    lacks = []
    if inputs.purpose == "plan" and not folder.is_run:
        try:
            folder.check_ours()
        except Refusal as lack:
            lacks.append(lack)
    devices = inputs.devices
    count = devices.count or (1 if run.parallel and run.parallel.adapt else run.mesh.size)
    if devices.name:
        return Machine(named_gpus(devices.name, count), lacks)
    try:
        if count == 1:
            return Machine(detect(run.device), lacks)
        return Machine(detect_several(run.device, count, devices.per_node or count), lacks)
    except Refusal as lack:
        return Machine(replace(detect(), count=count, per_node=count), [*lacks, lack])


def _find_start(
    run: Run, asked: Run, request: Request, plan: Plan, folder: RunFolder, past: Past | None, inputs: Inputs
) -> Start:
    spec = request.spec
    known = past.record.base if past else None
    if past and past.finished and plan.steps == past.step:
        if past.has_new_base and inputs.purpose == "train":
            check_base(past.record, spec, run)
        return Start(past.step, finished=True, base=BaseUse(known, is_relied_on=bool(known)))
    if past and (step := past.step_to_resume(folder, inputs.team)):
        return Start(step, finished=False, base=on_resume(run, spec, past, folder.checkpoint(step), inputs))
    base = request.base
    if past and known:  # its checkpoints are gone, so it begins again
        base = known_base(past.record, spec, run)
    elif base is None and run.model and run.model.pretrained:
        base = open_base(run.model.pretrained, run)
        continuing(run.model, base, run)
    handover = take_over.handover(run, run.take_over, asked, spec, plan) if run.take_over else None
    return Start(0, finished=False, base=at_first_step(base, run, spec, known), handover=handover)


def _warn_of_spent_budgets(asked: Run, request: Run) -> None:
    for index, phase in enumerate(asked.phases):
        if phase.steps == request.phases[index].steps and (phase.epochs or phase.tokens):
            log.warning(
                f"The smallest budget counts. To go on, clear the steps with `phases.{index}.steps=`."
            )


def _record(run: Run, asked: Run, request: Request, hardware: Hardware, past: Past | None) -> Record:
    vocabulary = request.corpus.vocabulary
    record = Record(
        run=run,
        asked=asked,
        request=request.run,
        data=request.corpus.listings.fingerprints,
        tokenizer=vocabulary.tokenizer_fingerprint,
        hardware=hardware.name,
        base_context_length=request.base.context_length if request.base else 0,
        template=vocabulary.template_fingerprint,
        plugins=plugins.digests(run),
        heritage=request.base.heritage() if request.base else {},
        files={name: listing.files for name, listing in request.corpus.listings.training.items()},
        wandb_id=wandb_id(run, past.record if past else None),
    )
    if past is None:
        return record
    old = past.record
    record = replace(
        record, base_context_length=old.base_context_length, heritage=old.heritage, references=old.references
    )
    if all(getattr(asked, key) == getattr(old.run, key) for key in ("phases", "lr", "sources")):
        return replace(record, asked=old.asked, request=old.request)  # the folder's run.yaml says nothing new
    return record


def _left_open(asked: Run, request: Run, has_text: bool) -> list[str]:
    model = asked.model or Model()
    tokenizer = asked.tokenizer or Tokenizer()
    open_batches = {
        "samples_per_step" if became.samples_per_step else "tokens_per_step"
        for phase, became in zip(asked.phases, request.phases, strict=True)
        if not (phase.tokens_per_step or asked.samples_in(phase))
    }
    given = {
        "model": model.has_size,
        "tokenizer": tokenizer.path or tokenizer.train or model.pretrained or not has_text,
        "budget": asked.phases[0].has_budget,
        "seq_len": all(phase.seq_len for phase in asked.phases),
        "tokens_per_step": asked.tokens_per_step or "tokens_per_step" not in open_batches,
        "samples_per_step": "samples_per_step" not in open_batches,
        "lr": asked.lr or all(phase.lr for phase in asked.phases),
    }
    return [name for name, value in given.items() if not value]
