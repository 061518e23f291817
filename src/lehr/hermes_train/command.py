"""hermes-train's flags become a run for the one loop, which leaves hermes's files."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from lehr.compat.hermes.definition import to_model
from lehr.compat.hermes.output import Output
from lehr.compat.hermes.recipe import Flags, flag_of, to_settings
from lehr.compat.hermes.saved import WEIGHTS
from lehr.config import ModelSpec, Run, run_from_mapping
from lehr.config.model import Model
from lehr.config.schema import to_plain
from lehr.corpus.recognise import list_records
from lehr.data.cache import Cache
from lehr.data.kinds.text import TextData
from lehr.data.prepare import Preparer
from lehr.data.source import Lookup
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import explaining_write
from lehr.hermes_train import checks
from lehr.hermes_train.mirror import Mirror
from lehr.history.past import PastChanged
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.resolve.inputs import Inputs
from lehr.resolve.job import Job
from lehr.resolve.resolver import resolve
from lehr.training import Outcome, Trainer

log = logging.getLogger(__name__)


def train(
    flags: Flags, *overrides: str, stop_after: int | None = None, plugins: Plugins = NO_PLUGINS
) -> Outcome:
    """All input is checked before anything in the output folder is moved."""
    output = Output(Path(flags.folder))
    tokenizer = Tokenizer.load(Path(flags.tokenizer))
    output.run.check_idle()
    adopts = flags.resume and output.is_to_be_adopted()
    weights = _weights(flags, output)
    definition = checks.checked_definition(flags, tokenizer, weights)
    spec = to_model(definition).spec()
    if weights:
        checks.check_start(weights, spec, must_match=adopts)
    checks.warn_of_differences(flags, tokenizer)
    samples = _count_samples(flags, tokenizer, overrides)
    done = output.state()["step"] if adopts else output.start_step if flags.resume else 0
    run = replace(_run(flags, output, spec, samples, done, overrides), plugins=plugins)

    with explaining_write(output.path):
        if adopts:
            checks.check_position(flags, _rehearse(run, output), output.state())
            output.adopt(definition)
            log.warning(f"Carrying on from the weights of step {done:,}. The optimizer starts fresh.")
        elif not flags.resume:
            _rehearse(run, output)
            weights = output.set_aside(map(Path, (flags.config, flags.tokenizer, *flags.data)), weights)
            output.path.mkdir(parents=True, exist_ok=True)
            if weights:
                output.keep_start(weights, definition)
        try:
            trainer = Trainer(_from_start(run, output), [Mirror(flags, output, definition, samples)])
        except PastChanged as edit:
            raise Refusal(
                f"{flag_of(edit.setting)} is not what the run has trained with ({edit.setting}: "
                f"{edit.change}). Undo that, or start anew with --checkpoint {output.weights}."
            ) from None
    trainer.pass_over(done)
    return replace(trainer.train(stop_after), output=output.path.absolute())


def _weights(flags: Flags, output: Output) -> Path | None:
    """Those that the run starts or carries on from."""
    if flags.resume:
        return next((file for file in (output.weights, output.start / WEIGHTS) if file.exists()), None)
    path = Path(flags.checkpoint) if flags.checkpoint else None
    return path / WEIGHTS if path and path.is_dir() else path


def _run(
    flags: Flags,
    output: Output,
    spec: ModelSpec,
    samples: dict[str, int],
    done: int,
    overrides: tuple[str, ...],
) -> Run:
    settings = to_settings(flags, spec, samples)
    if done >= (total := sum(phase["steps"] for phase in settings["phases"])):
        raise Refusal(f"{output.path} is at step {done:,} of {total:,}. Raise --epochs or --max-steps.")
    own = {
        "output": str(output.run.path),
        "tokenizer": str(Path(flags.tokenizer).absolute()),
        "model": to_plain(Model.of(spec)),
    }
    if any(re.split("[.=]", override)[0] in own for override in overrides):
        raise Refusal("Under `lehr hermes`, the model, tokenizer and output are set by their flags alone.")
    return run_from_mapping(settings | own | {"skip_steps": [f"1-{done}"] if done else []}, *overrides)


def _rehearse(run: Run, output: Output) -> Job:
    """Refuses what the trainer would, for a folder that is never made."""
    job = resolve(replace(run, output=str(output.path.absolute() / ".rehearsal"), lora=None), Inputs("read"))
    if job.warnings:
        raise Refusal(job.warnings[0])
    return job


def _count_samples(flags: Flags, tokenizer: Tokenizer, overrides: tuple[str, ...]) -> dict[str, int]:
    """This tokenizes the data into the cache, where the run then finds it."""
    sources = {
        name: {"path": paths, "format": "hermes", "kind": "text"} for name, paths in flags.stages.items()
    }
    reading = (override for override in overrides if override.startswith(("cache=", "sources.")))
    run = run_from_mapping({"sources": sources}, *reading)
    cache = Cache(run.cache)
    listings = {name: list_records("--data", source, Lookup(cache)) for name, source in run.sources.items()}
    samples = {}
    for name, listing in listings.items():
        text = TextData(listing, listing.segments).stored(Preparer(cache, tokenizer, []))
        samples[name] = (text.training.tokens - 1) // flags.seq_len
    return samples


def _from_start(run: Run, output: Output) -> Run:
    """A run keeps the name of its starting weights, also when its folder has been moved since.

    One that knows them by their hash may need them, and another run's may lie in the old place.
    """
    model = run.model or Model()
    base = str(output.start.absolute()) if output.start.exists() else None
    if output.run.is_run and output.run.checkpoint_steps():
        record = output.run.record()
        if not (base and record.base):
            base = (record.run.model or model).base
    return replace(run, model=replace(model, base=base))
