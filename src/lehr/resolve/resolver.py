"""Run → Job, one decision after another. It writes to the cache only, and never to the run folder."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config import PRESETS, ModelSpec, Plan, Run
from lehr.config.model import Model
from lehr.config.parameter_groups import parameter_groups
from lehr.config.run import Tokenizer as TokenizerSetting
from lehr.config.schema import locate
from lehr.config.trainable import trainable
from lehr.errors import Refusal
from lehr.formats.trainer_checkpoint import STATE
from lehr.hardware import Hardware, detect, detect_several, named_gpus
from lehr.planning import layouts
from lehr.resolve import edits, execution, fine_tuning, layout, sizing, take_over
from lehr.resolve.architecture import continuing, in_model, warn_of_architecture, with_architecture
from lehr.resolve.carry import carry_choices
from lehr.resolve.corpus import Corpus
from lehr.resolve.job import ONE_DEVICE, Devices, Job, Past
from lehr.resolve.kernels import choose_kernels
from lehr.resolve.recipe import fill_recipe, warn_of_idle_settings
from lehr.resolve.sources import about
from lehr.resolve.tokenizer import check_belongs, check_vocabulary, choose_tokenizer
from lehr.saved import SavedModel

log = logging.getLogger(__name__)

# To train, everything must be there. To read, the data must. To plan, estimates do.
Purpose = Literal["train", "read", "plan"]


def resolve(
    run: Run, purpose: Purpose, devices: Devices = ONE_DEVICE, given: Mapping[str, Any] | None = None
) -> Job:
    """`given` has the sources that a program passes."""
    assert run.output
    folder = RunFolder(Path(run.output))
    try:
        if purpose == "train":
            folder.check_ours()
        for note in run.document.notes:
            log.warning(note)
        run = take_over.with_checkpoint(with_architecture(run))
        try:
            return _Resolver(run, folder, Past.of(folder), purpose, devices, given).job()
        except edits.PastChanged as refusal:
            if purpose == "train":
                raise
            reason = locate(refusal, run.document)
            log.warning(f"This is shown as a new run. `lehr train` would refuse it: {reason}")
            return _Resolver(run, folder, None, purpose, devices, given).job()
    except Refusal as refusal:
        if refusal.key:
            refusal.args, refusal.key = locate(refusal, run.document).args, None
        raise


class _Resolver:
    def __init__(
        self,
        asked: Run,
        folder: RunFolder,
        past: Past | None,
        purpose: Purpose,
        devices: Devices = ONE_DEVICE,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self.asked, self.folder, self.past, self.purpose = asked, folder, past, purpose
        self.run = self.earlier = asked
        if past:
            written, self.earlier = edits.baseline(asked, past.record)
            self.run = carry_choices(asked, written, self.earlier, past.step)
        self.run = take_over.with_budget(self.run)
        self.warnings: list[str] = []
        self.base: SavedModel | None = None
        self.most_tokens: int | None = None  # bounds the budget, if lehr has sized the model
        if purpose == "plan" and not folder.is_run:
            try:
                folder.check_ours()
            except Refusal as lack:
                self._lacks(lack)
        self.hardware = self._hardware(devices)
        self.corpus = Corpus(self.run, purpose == "plan", given)

    def job(self) -> Job:
        past, corpus = self.past, self.corpus
        if past:
            edits.check_data(self.run, corpus.fingerprints, past.record, past.step)
        model = self._model()
        misfit = self._check_layout(model)
        self._open_text(model)
        model = self._fit_for_tuning(self._with_vocabulary(model))
        spec = model.spec(corpus.vocab_size)
        corpus.admit(self.run, spec.vocab_size)
        if (self.run.padding_id or 0) >= spec.vocab_size:
            raise Refusal(f"the model's table has only {spec.vocab_size} rows. Correct it.", "padding_id")
        request = self._request(Model.of(spec, model.pretrained), spec)

        run = self._with_past(request)
        plan = Plan(run)
        run = execution.fill_execution(run, spec, plan, self.hardware, past.record if past else None)
        finished = bool(past and past.finished and plan.steps == past.step)
        step = 0 if not past else past.step if finished else past.step_to_resume(self.folder)
        if model.pretrained and not step and not self.base:
            self._open_base(model)
        handover = take_over.handover(run, self.asked, spec, plan) if run.take_over and not step else None
        if not finished:
            if misfit and self.purpose != "read":
                raise misfit
            for lack in execution.shortcomings(run, spec, plan, self.hardware, self.folder):
                self._lacks(lack)
            warn_of_idle_settings(run, plan)
            warn_of_architecture(spec)
            if self.purpose == "train":
                run = replace(run, kernels=choose_kernels(run, spec, plan, self.hardware))
            execution.warn_if_synced(self.folder.path)
            corpus.store_for(run, plan)
        for index, phase in enumerate(self.asked.phases if finished else ()):
            if phase.steps == request.phases[index].steps and (phase.epochs or phase.tokens):
                log.warning(
                    f"The smallest budget counts. To go on, clear the steps with `phases.{index}.steps=`."
                )
        if past:
            edits.report(self.earlier, request, past.record.run, run, past.step, finished)
        if corpus.tokenizer:
            check_vocabulary(corpus.tokenizer, spec.vocab_size, corpus.all)

        record, warnings = self._record(run, request), self.warnings + corpus.warnings
        chosen = _left_open(self.asked, corpus.has_text)
        return Job(
            record,
            spec,
            plan,
            corpus,
            self.hardware,
            self.folder,
            self.base,
            step,
            finished,
            chosen,
            warnings,
            handover,
        )

    def _lacks(self, lack: Refusal) -> None:
        if self.purpose == "train":
            raise lack
        self.warnings.append(str(locate(lack, self.asked.document)))

    def _hardware(self, devices: Devices) -> Hardware:
        count = devices.count or (1 if self.run.parallel and self.run.parallel.adapt else self.run.mesh.size)
        if devices.name:
            return named_gpus(devices.name, count)
        try:
            device, per_node = self.run.device, devices.per_node or count
            return detect(device) if count == 1 else detect_several(device, count, per_node)
        except Refusal as lack:
            self._lacks(lack)
            return replace(detect(), count=count, per_node=count)

    def _check_layout(self, model: Model) -> Refusal | None:
        """Before any text is prepared. Where there may be nothing to train, the refusal is put off."""
        past, count = self.past, self.hardware.count
        self.run = replace(self.run, parallel=layout.wanted(self.run, count, past.record if past else None))
        try:
            layouts.check(self.run.parallel, model.spec(), count)
        except Refusal as misfit:
            if self.purpose != "read" and not (past and past.finished):
                raise
            self.run = replace(self.run, parallel=None)
            return misfit
        return None

    def _model(self) -> Model:
        """With its sizes: the user's, those of pretrained weights, or what suits the data and the device."""
        model = self.run.model or Model()
        if not model.has_size:
            flops = sizing.SECONDS[self.hardware.kind] * self.hardware.flops() * self.hardware.alone
            tokens = sum(data.estimated_tokens for data in self.corpus.training.values())
            preset = sizing.choose_preset(tokens, flops)
            is_deeper = len(model.pattern or ()) > PRESETS[preset]["layers"]
            with in_model():
                model = replace(model, base=preset, layers=len(model.pattern or ()) if is_deeper else None)
            self.most_tokens = sizing.affordable_tokens(model.spec(), flops)
        if not model.pretrained or (self.past and model.hidden_size):
            return model  # a run that has a checkpoint no longer needs the weights it started from
        return self._open_base(model)

    def _open_base(self, model: Model) -> Model:
        assert model.pretrained
        with about("model"):
            self.base = base = SavedModel.open(model.pretrained)
        if (base.folder / STATE).exists() and not self.run.take_over:
            log.warning(f"Only the weights of {base.reference} are used. `take_over` would carry its run on.")
        return continuing(model, base, self.run.init.surplus_layers == "drop")

    def _with_vocabulary(self, model: Model) -> Model:
        """Without a tokenizer it is the user's, the files', or that of a preset that the user named."""
        if model.vocab_size or self.corpus.vocab_size:
            return model
        if recorded := max((data.vocab_size or 0 for data in self.corpus.ready), default=0):
            return replace(model, vocab_size=recorded)
        if not (self.run.model and self.run.model.base):
            way_out = "Add it, like model.vocab_size=50257, or name the tokenizer with --tokenizer."
            raise Refusal(f"is not known, as token ids do not tell it. {way_out}", "model.vocab_size")
        return model

    def _open_text(self, model: Model) -> None:
        past, corpus = self.past, self.corpus
        written = next((data.key for data in corpus.ready if not data.source.random), None)
        if self.run.take_over and self.base and self.run.tokenizer and self.run.tokenizer.train:
            raise Refusal("a newly trained one would not fit the checkpoint. Name its own.", "tokenizer")
        setting = choose_tokenizer(self.run.tokenizer, model, self.base, corpus.has_text, written)
        self.run = corpus.pinned(replace(self.run, tokenizer=setting))
        is_kept = past and setting in (past.record.run.tokenizer, past.record.request.tokenizer)
        corpus.open(self.run, self.folder.tokenizer if is_kept and self.folder.tokenizer.exists() else None)
        if past and corpus.tokenizer and past.record.tokenizer not in ("", corpus.tokenizer.fingerprint):
            if corpus.chat and corpus.chat.template == "chatml" and not past.record.run.chat:
                raise edits.PastChanged("chat", "ChatML adds tokens (`chat: human` does not)", past.step)
            raise edits.PastChanged("tokenizer", "this is another tokenizer", past.step)
        if past and past.record.template not in ("", corpus.template_fingerprint):
            raise edits.PastChanged("chat", "this is another template", past.step)
        if self.base and corpus.tokenizer:
            check_belongs(corpus.tokenizer, self.base)
        self.run = replace(self.run, chat=corpus.chat)

    def _fit_for_tuning(self, model: Model) -> Model:
        """Gives trained weights rows for new tokens, and fine-tuning its optimizer."""
        self.run, corpus = fine_tuning.with_optimizer(self.run), self.corpus
        size, rows = corpus.vocab_size or 0, model.vocab_size or 0
        # A larger tokenizer that cannot be compared with the model's own may be another one altogether.
        extends = self.base and (self.base.tokenizer_folder or size - corpus.added_tokens <= rows)
        if extends and size > rows and not (self.asked.model and self.asked.model.vocab_size):
            log.info(f"The model's tables grow from {rows:,} to {size:,} rows, for the new tokens.")
            model = replace(model, vocab_size=size)
        brings_template = corpus.chat and corpus.chat.template in ("roles", "chatml")
        has_new = bool(corpus.added_tokens or size > rows or brings_template)
        spec = model.spec(corpus.vocab_size)
        self.run = fine_tuning.with_lora(fine_tuning.with_frozen(self.run, spec), spec, has_new)
        if has_new and not any(part.role == "head" for part in trainable(self.run, spec).values()):
            log.warning(
                "The head is frozen, so the model cannot learn to write new tokens, or to stop with one."
            )
        return model

    def _request(self, model: Model, spec: ModelSpec) -> Run:
        """What the user asked for, with all that decides the result filled in."""
        run = sizing.fill_phases(
            replace(_without_unused(self.run, self.asked), model=model),
            spec,
            self.corpus.training,
            self.most_tokens,
        )
        fine_tuning.check_rows(run, self.corpus.training)
        run = fill_recipe(sizing.in_steps(run, self.corpus.pass_tokens(run), self.corpus.training), spec)
        parameter_groups(run, spec)  # refuses a rule that cannot apply
        return run

    def _with_past(self, request: Run) -> Run:
        if not self.past:
            return request
        step, trained = self.past.step, self.past.record.run
        edits.check_settings(request, trained, step)
        run = edits.with_history(request, self.earlier, trained, step)
        is_same = run.sources.keys() == trained.sources.keys() and run.tokenizer == trained.tokenizer
        if run.tokenizer and run.tokenizer.train and not is_same:
            # Trained again on other sources, it would not be the tokenizer that the run has.
            return replace(run, tokenizer=TokenizerSetting(str(self.folder.tokenizer)))
        return run

    def _record(self, run: Run, request: Run) -> Record:
        asked, context_length = self.asked, self.base.context_length if self.base else 0
        if self.past:
            old = self.past.record
            context_length = old.base_context_length
            if all(getattr(asked, key) == getattr(old.run, key) for key in ("phases", "lr", "sources")):
                asked, request = old.asked, old.request  # the folder's run.yaml says nothing new
        fingerprints = self.corpus.fingerprints, self.corpus.tokenizer_fingerprint
        template = self.corpus.template_fingerprint
        return Record(run, asked, request, *fingerprints, self.hardware.name, context_length, template)


def _without_unused(run: Run, asked: Run) -> Run:
    """A top-level key is only the default of the phases, which may all have their own."""
    unused = [key for key in ("lr", "tokens_per_step") if all(getattr(phase, key) for phase in run.phases)]
    if all(phase.tokens_per_step or phase.samples_per_step for phase in run.phases):
        unused += ["tokens_per_step", "samples_per_step"]
    for key in (key for key in unused if getattr(asked, key)):
        log.warning(f"The top-level `{key}` has no effect, since every phase has its own.")
    return replace(run, **dict.fromkeys(unused))  # type: ignore[arg-type]


def _left_open(asked: Run, has_text: bool = True) -> list[str]:
    model, tokenizer = asked.model or Model(), asked.tokenizer or TokenizerSetting()
    given = {
        "model": model.has_size,
        "tokenizer": tokenizer.path or tokenizer.train or model.pretrained or not has_text,
        "budget": asked.phases[0].has_budget,
        "seq_len": all(phase.seq_len for phase in asked.phases),
        "tokens_per_step": asked.tokens_per_step
        or all(phase.tokens_per_step or asked.samples_in(phase) for phase in asked.phases),
        "lr": asked.lr or all(phase.lr for phase in asked.phases),
    }
    return [name for name, value in given.items() if not value]
