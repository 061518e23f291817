"""`lehr hermes train`: hermes-train's flags become a run for the one loop, which leaves hermes's files."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lehr.config import ModelSpec, Run, run_from_mapping
from lehr.config.model import DROPOUTS, Model, differences
from lehr.config.schema import to_plain
from lehr.data.cache import Cache
from lehr.data.discover import format_of
from lehr.data.prepare import Preparer
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import explaining_write
from lehr.hermes_train.mirror import Mirror
from lehr.interop.hermes.definition import is_mal, read_definition, report_surprises, to_model, used_blocks
from lehr.interop.hermes.output import Output
from lehr.interop.hermes.recipe import EARLIER, Flags, flag_of, position, to_settings
from lehr.interop.hermes.saved import END_TOKENS, WEIGHTS, end_token, trained_definition
from lehr.interop.hermes.tree import Node
from lehr.interop.hermes.weights import check_weights
from lehr.resolve.edits import PastChanged
from lehr.resolve.job import Job
from lehr.resolve.resolver import resolve
from lehr.resolve.sources import SourceData
from lehr.training import Outcome, Trainer

log = logging.getLogger(__name__)


def train(flags: Flags, *overrides: str, stop_after: int | None = None) -> Outcome:
    """All input is checked before anything in the output folder is moved."""
    output, tokenizer = Output(Path(flags.folder)), Tokenizer.load(Path(flags.tokenizer))
    output.run.check_idle()
    adopts = flags.resume and output.is_to_be_adopted()
    weights = _weights(flags, output)
    definition = _definition(flags, tokenizer, weights)
    spec = to_model(definition).spec()
    if weights:
        _check_start(weights, spec, must_match=adopts)
    _warn_of_differences(flags, tokenizer)
    samples = _count_samples(flags, tokenizer, overrides)
    done = output.state()["step"] if adopts else output.start_step if flags.resume else 0
    run = _run(flags, output, spec, samples, done, overrides)

    with explaining_write(output.path):
        if adopts:
            _check_position(flags, _rehearse(run, output), output.state())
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


def _check_start(weights: Path, spec: ModelSpec, must_match: bool) -> None:
    trained = trained_definition(weights)
    found = differences(to_model(trained).spec(), spec) if trained else {}
    changes = ", ".join(f"{key} {old} → {new}" for key, (old, new) in found.items() if key not in DROPOUTS)
    problem = f"--config describes another model than {weights} was trained as: {changes}."
    if changes and must_match:
        raise Refusal(f"{problem} Name the config that it was trained with.")
    check_weights(weights, spec)
    if changes:
        log.warning(problem)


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
    job = resolve(replace(run, output=str(output.path.absolute() / ".rehearsal"), lora=None), "read")
    if job.warnings:
        raise Refusal(job.warnings[0])
    return job


def _check_position(flags: Flags, job: Job, state: dict[str, Any]) -> None:
    ours = position(flags, job.run, job.plan, state["step"]) if state["step"] else {}
    if any(state.get(key, value) != value for key, value in ours.items()):
        places = ", ".join(
            f"{key} {state.get(key)} → {value}" for key, value in ours.items() if state.get(key) != value
        )
        log.warning(
            f"With these flags, step {state['step']:,} lies elsewhere in the data than it did: {places}."
        )


def _definition(flags: Flags, tokenizer: Tokenizer, weights: Path | None) -> Node:
    definition = read_definition(Path(flags.config))
    definition["vocab_size"] = tokenizer.size
    if flags.seq_len > (longest := to_model(definition).context_length or 0):
        raise definition.refusal(
            f"--seq-len {flags.seq_len} is above max_seq_len {longest}. Lower it.", "max_seq_len"
        )
    post_norm = [block for block in used_blocks(definition) if block["norm_position"] == "Post"]
    if weights and post_norm and is_mal(flags.config):
        trained = trained_definition(weights)
        if not trained or all(block.get("norm_position") != "Post" for block in used_blocks(trained)):
            log.warning(
                f"{post_norm[0].place('norm_position')}: hermes-train ignores `norm_position: post` in MAL, "
                f"so {weights} was trained pre-norm. It stays pre-norm."
            )
            for block in post_norm:
                block["norm_position"] = "Pre"
    report_surprises(definition)
    return definition


def _warn_of_differences(flags: Flags, tokenizer: Tokenizer) -> None:
    if flags.release == EARLIER:
        log.warning(
            f"Unlike hermes-train {EARLIER}, lehr joins documents and drops no tails of them, "
            "and clips the global gradient norm, not each tensor's."
        )
    if not end_token(tokenizer):
        log.warning(
            f"hermes's inference program needs one of the end tokens {', '.join(END_TOKENS)}. "
            "`lehr export --format hermes` writes this tokenizer with one."
        )
    for path in map(Path, flags.data):
        if format_of(path) not in (None, "text", "jsonl"):
            log.warning(f"{path} is read as one plain text, as hermes-train does. For records, use .jsonl.")


def _count_samples(flags: Flags, tokenizer: Tokenizer, overrides: tuple[str, ...]) -> dict[str, int]:
    """This tokenizes the data into the cache, where the run then finds it."""
    sources = {name: {"path": paths, "format": "hermes"} for name, paths in flags.stages.items()}
    reading = (override for override in overrides if override.startswith(("cache=", "sources.")))
    run = run_from_mapping({"sources": sources}, *reading)
    cache, samples = Cache(run.cache), {}
    found = {
        name: SourceData.find("--data", source, 0, 0, cache, True) for name, source in run.sources.items()
    }
    for name, data in found.items():
        data.store(Preparer(cache, tokenizer, []))
        samples[name] = (data.splits[0].training.tokens - 1) // flags.seq_len
    return samples


def _from_start(run: Run, output: Output) -> Run:
    """A run keeps the name of its starting weights, also when its folder has been moved since."""
    assert run.model
    base = str(output.start.absolute()) if output.start.exists() else None
    if output.run.is_run and output.run.checkpoint_steps():
        base = (output.run.record().run.model or run.model).base
    return replace(run, model=replace(run.model, base=base))
