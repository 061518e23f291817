"""One function per command. Each prints for people, and returns what `--json` prints."""

import logging
import secrets
from argparse import Namespace
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.cli import scoring
from lehr.cli.launch import launch_time, start_processes, usual_processes
from lehr.compat.run_files import converted, load_run
from lehr.config import Run
from lehr.config.model import Model
from lehr.config.paths import check_paths
from lehr.config.presets import ALL_PRESETS
from lehr.config.schema import to_plain
from lehr.distributed.team import join_team, launched_processes
from lehr.errors import Refusal
from lehr.text import printable

if TYPE_CHECKING:
    from lehr.data.cache import Entry
    from lehr.resolve.inputs import Purpose
    from lehr.resolve.job import Job
    from lehr.saved import SavedModel
    from lehr.training import Outcome

log = logging.getLogger(__name__)

Result = dict[str, Any]


def train(arguments: Namespace) -> Result:
    run = _run(arguments)
    start_processes(run, arguments.nproc, arguments.words)
    return _train(run, arguments.stop_after, arguments.show_rows, arguments.profile)


def sweep(arguments: Namespace) -> Result:
    from lehr.sweep.grid import read_grid

    grid = read_grid(arguments.overrides, arguments.alternatives)
    from lehr.cli.sweep import sweep

    return sweep(grid, arguments)


def convert(arguments: Namespace) -> Result:
    if not arguments.file:
        raise Refusal("Name a config file of nanotron or hyper_parallel.")
    names = {key: getattr(arguments, key) for key in ("model", "tokenizer", "output")}
    conversion = converted(arguments.file, arguments.overrides, arguments.data, names)
    for note in conversion.notes:
        log.warning(note)
    print(conversion.text, end="")
    return {"run": conversion.settings, "notes": conversion.notes}


def demo(arguments: Namespace) -> Result:
    _check_one_process(arguments)
    from lehr.demo import demo_run, samples

    run = demo_run(arguments.output, *arguments.overrides)
    result = _train(replace(run, plugins=arguments.plugins))
    if result["state"] == "finished":
        result["samples"] = [
            prompt + text for prompt, text in samples(Path(result["output"]), arguments.plugins)
        ]
        for number, sample in enumerate(result["samples"], 1):
            print(f"\n--- sample {number} ---\n{printable(sample)}")
        print("\nNext, train on your own text: lehr train --data FOLDER")
    return result


def anneal(arguments: Namespace) -> Result:
    from lehr.history.anneal import branch

    output = Path(arguments.output) if arguments.output else None
    run = join_team().run_on_first(
        lambda: branch(
            Path(arguments.checkpoint),
            arguments.tokens,
            output,
            *arguments.overrides,
            plugins=arguments.plugins,
        )
    )
    start_processes(run, arguments.nproc, arguments.words)
    return _train(replace(run, plugins=arguments.plugins))


def hermes(arguments: Namespace) -> Result:
    from lehr.compat.hermes.recipe import Flags

    flags = Flags(**{f.name: getattr(arguments, f.name) for f in fields(Flags) if f.name in arguments})
    _check_one_process(arguments)
    from lehr import hermes_train

    outcome = hermes_train.train(
        flags, *arguments.overrides, stop_after=arguments.stop_after, plugins=arguments.plugins
    )
    return _described(outcome)


def plan(arguments: Namespace) -> Result:
    names_model = arguments.model and not any(word.startswith("sources") for word in arguments.overrides)
    if (arguments.devices or arguments.device_type or names_model) and not (arguments.file or arguments.data):
        return _plan_layout(arguments)
    job = _job(arguments, "plan", arguments.devices, arguments.device_type)
    from lehr.formats.gguf.export import obstacle
    from lehr.planning.describe import compare_layouts
    from lehr.report.tables import print_layouts, print_plan, print_table
    from lehr.training.summary import describe_parameters, summarise

    result = summarise(job) | compare_layouts(job.run, job.spec, job.plan, job.hardware)
    context_length = job.record.context_length(job.plan.steps)
    result["not_in_gguf"] = obstacle(job.spec, context_length, job.corpus.tokenizer)
    print_plan(result)
    print_layouts(result)
    if arguments.parameters:
        result["parameter_settings"] = rows = describe_parameters(job)
        header = ("parameter", "shape", "role", "optimizer", "rate multiple", "decay", "joined with")
        columns = len(header) - (not any(row["joined"] for row in rows))
        cells = ([*list(row.values())[:6], row["joined"] or ""][:columns] for row in rows)
        print_table(header[:columns], cells, left=(0, 1, 2, 3, 6))
    if arguments.rates:
        result["lr"] = [job.plan.rate(step) for step in range(1, job.plan.steps + 1)]
        if not arguments.json:
            for step, rate in enumerate(result["lr"], 1):
                print(f"step {step}  lr {rate:.6g}")
    for warning in job.warnings:
        log.warning(warning)
    return result


def _plan_layout(arguments: Namespace) -> Result:
    """For a model alone, with no text."""
    if not arguments.model and not any(word.startswith("model") for word in arguments.overrides):
        raise Refusal("Name a run file, or a model with --model, like `--model 8b`.")
    if arguments.rates or arguments.parameters:
        raise Refusal("--rates and --parameters need a run file or --data.")
    run = load_run(None, *arguments.overrides, data=".", model=arguments.model, plugins=arguments.plugins)
    from lehr.cli.outline import outline
    from lehr.report.tables import device_line, gguf_line, held_line, layout_line, print_layouts, print_table

    result = outline(run, arguments.devices, arguments.device_type)
    is_sparse = result["active_parameters"] < result["parameters"]
    active = f", {result['active_parameters']:,} of them active" if is_sparse else ""
    facts = {
        "Model": f"{result['parameters']:,} parameters{active}",
        "Held": held_line(result),
        "Step": f"{result['tokens_per_step']:,} tokens in rows of {result['seq_len']:,}",
        "Device": device_line(result),
        "Layout": layout_line(result),
        "Estimates": f"{result['estimates']['memory_bytes'] / 1e9:,.1f} GB of memory a device",
        "GGUF": gguf_line(result),
    }
    print_table(("", ""), (fact for fact in facts.items() if fact[1]), left=(0, 1))
    print_layouts(result)
    for warning in result["warnings"]:
        log.warning(warning)
    return result


def prepare(arguments: Namespace) -> Result:
    job = _job(arguments, "read")
    from lehr.report.tables import print_sources
    from lehr.training.summary import summarise

    summary = summarise(job)
    print_sources(summary)
    folder = job.corpus.listings.cache.folder
    print(printable(f"The token stores are in {folder}"))
    return {"cache": str(folder), "sources": summary["sources"], "eval_sources": summary["eval_sources"]}


def batch(arguments: Namespace) -> Result:
    job = _job(arguments, "read")
    from lehr.report.rows import print_rows
    from lehr.training.summary import describe_step

    result = describe_step(job, arguments.step)
    if not arguments.json:
        print_rows(result, job.corpus.tokenizer)
    return result


def model(arguments: Namespace) -> Result:
    from lehr.model.describe import described
    from lehr.report.tables import print_model, print_table
    from lehr.report.terminal import count
    from lehr.resolve.architecture import read_architecture
    from lehr.saved import spec_of

    if arguments.spec is None:
        specs = {name: Model(name).spec() for name in ALL_PRESETS}
        keys = ("vocab_size", "hidden_size", "layers", "heads", "kv_heads", "ffn_size")
        rows = (
            [
                name,
                f"{s.parameter_count:,}",
                count(s.active_parameter_count),
                *(getattr(s, key) for key in keys),
            ]
            for name, s in specs.items()
        )
        print_table(("preset", "parameters", "active", *keys), rows)
        return {"presets": {name: spec.parameter_count for name, spec in specs.items()}}
    named = (
        Model(module=arguments.spec.lower()) if arguments.spec in arguments.plugins else Model(arguments.spec)
    )
    named = read_architecture(named) or named
    spec = spec_of(arguments.spec, arguments.plugins) if named.pretrained else named.spec()
    spec = described(spec, arguments.plugins)
    result = to_plain(Model.of(spec)) | {"parameters": spec.parameter_count, "layers": spec.layer_kinds}
    if spec.mixtures:
        result["active_parameters"] = spec.active_parameter_count
    print_model(result)
    return result


def eval(arguments: Namespace) -> Result:
    run = scoring.requested_run(arguments)
    return scoring.score(_saved(arguments), run, arguments)


def generate(arguments: Namespace) -> Result:
    if arguments.system and not arguments.chat:
        raise Refusal("--system is the system message of a chat. Add --chat.")
    if arguments.prompts and arguments.prompt:
        raise Refusal("Give either --prompt or --prompts, not both.")
    if not arguments.prompts and (arguments.group or arguments.precision or arguments.overrides):
        raise Refusal("--group, --precision and key=value are for a file. Name one with --prompts.")
    from lehr import generation
    from lehr.chat import Conversation
    from lehr.cli.prompts import answer_prompts, warn_beyond_context
    from lehr.cli.talking import converse, decoded, show
    from lehr.hardware import detect

    saved = _saved(arguments)
    hardware = detect(arguments.device)
    device = hardware.device
    prompt = decoded(arguments.prompt)
    seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
    sampling = generation.Sampling(
        arguments.max_tokens, arguments.temperature, arguments.top_k, arguments.top_p, seed
    )
    if arguments.prompts:
        return answer_prompts(saved, hardware, sampling, arguments)
    if arguments.chat:
        conversation = Conversation(saved, device, sampling, decoded(arguments.system or ""))
        text = show(conversation.answer(prompt)) if prompt else converse(conversation)
        return {"prompt": prompt, "text": text, "seed": seed, "messages": conversation.messages}
    tokenizer = saved.tokenizer()
    warn_beyond_context(saved, len(generation.prompt_ids(tokenizer, prompt)) + sampling.max_tokens)
    pieces = generation.generate(saved.load(device), tokenizer, prompt, sampling)
    print(printable(prompt), end="", flush=True)
    return {"prompt": prompt, "text": show(pieces), "seed": seed}


def export(arguments: Namespace) -> Result:
    folder = Path(arguments.folder).absolute()
    if any(parent.is_file() for parent in folder.parents):
        raise Refusal(f"{folder} lies inside a file. Name a new folder.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise Refusal(f"{folder} is not empty, so it is left alone. Name a new folder.")
    _saved(arguments).export(folder, arguments.format, arguments.dtype, arguments.shard_bytes)
    print(printable(f"Wrote {folder}"))
    return {"output": str(folder)}


def push(arguments: Namespace) -> Result:
    from lehr.formats.hf_config import mismatch
    from lehr.formats.peft.folder import PeftReader
    from lehr.push import check_name, exported, ready_export, upload

    check_name(arguments.repository)
    is_as_it_is = not (arguments.format or arguments.dtype or arguments.model_tokenizer or arguments.base)
    if is_as_it_is and (folder := ready_export(Path(arguments.model))):
        repository = upload(folder, arguments.repository, arguments.public)
    else:
        saved = _saved(arguments)
        whole = "lehr" if mismatch(saved.spec) else "hf"
        format = arguments.format or ("peft" if isinstance(saved.reader, PeftReader) else whole)
        with exported(saved, format, arguments.dtype) as folder:
            repository = upload(folder, arguments.repository, arguments.public)
    visibility = "private" if repository.is_private else "public"
    print(printable(f"Uploaded {len(repository.files)} files to {repository.url}, which is {visibility}."))
    return {"url": repository.url, "private": repository.is_private, "files": repository.files}


def report(arguments: Namespace) -> Result:
    from lehr.cli.report import write_report

    path = write_report(arguments.folders, arguments.output)
    print(printable(f"Wrote {path}"))
    return {"output": str(path)}


def schema(arguments: Namespace) -> Result:
    from lehr.config.reference import json_schema, markdown, schema_text

    if not arguments.json:
        print(markdown() if arguments.markdown else schema_text(), end="")
    return json_schema()


def cache(arguments: Namespace) -> Result:
    from lehr.data.cache import Cache
    from lehr.report.tables import print_table
    from lehr.report.terminal import size

    store = Cache(arguments.cache)
    removed = list({entry.key: entry for entry in map(store.find, arguments.remove)}.values())
    for entry in removed:
        store.remove(entry)
        print(f"Removed {entry.key} ({size(entry.size)})")
    entries = store.entries(arguments.verify)
    rows = (
        [entry.key, size(entry.size), f"{entry.tokens:,}", _state_of(entry), entry.description]
        for entry in entries
    )
    print_table(("id", "size", "tokens", "state", "built from"), rows, left=(0, 3, 4))
    print(printable(f"{size(sum(entry.size for entry in entries))} in {store.folder}"))
    return {
        "cache": str(store.folder),
        "stores": list(map(asdict, entries)),
        "removed": [e.key for e in removed],
    }


def _state_of(entry: "Entry") -> str:
    return "whole (not verified)" if entry.state == "whole" and not entry.verified else entry.state


def _saved(arguments: Namespace) -> "SavedModel":
    from lehr.saved import SavedModel

    saved = SavedModel.open(arguments.model, arguments.plugins, arguments.base)
    return saved.with_tokenizer(arguments.model_tokenizer)


def _run(arguments: Namespace) -> Run:
    names = {key: getattr(arguments, key) for key in ("model", "tokenizer", "output")}
    run = load_run(
        arguments.file, *arguments.overrides, data=arguments.data, plugins=arguments.plugins, **names
    )
    check_paths(run)
    return run


def _job(
    arguments: Namespace, purpose: "Purpose", count: int | None = None, name: str | None = None
) -> "Job":
    run = _run(arguments)
    from lehr.resolve.inputs import Devices, Inputs
    from lehr.resolve.resolver import resolve

    return resolve(run, Inputs(purpose, Devices(count or usual_processes(run), name=name)))


def _check_one_process(arguments: Namespace) -> None:
    if launched_processes() > 1:
        raise Refusal(f"`lehr {arguments.command}` trains on one device. Start it once, without a launcher.")


def _train(
    run: Run, stop_after: int | None = None, show_rows: int | None = None, profiles: bool = False
) -> Result:
    from lehr.training import Callback, Display, Trainer
    from lehr.training.display import RowDisplay
    from lehr.training.profile import Profile

    callbacks: list[Callback] = [Display(), RowDisplay(show_rows)] if show_rows else [Display()]
    profile = Profile(stop_after) if profiles else None
    if profile:
        callbacks.append(profile)
    outcome = Trainer(run, callbacks, started=launch_time(), team=join_team()).train(stop_after)
    result = _described(outcome)
    return result | {"profile": profile.result} if profile else result


def _described(outcome: "Outcome") -> Result:
    result: Result = asdict(outcome) | {"output": str(outcome.output)}
    if outcome.diverged:
        result["diverged"]["message"] = outcome.diverged.message
    return result
