"""The command line's grammar."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from lehr import __version__
from lehr.cli.harness import add_task_options
from lehr.cli.hermes_arguments import add_hermes
from lehr.cli.types import add_plugin, typed
from lehr.values import MAX_DEVICES, number, whole_number

MODEL_HELP = "a run folder, a checkpoint, a Hugging Face, PEFT or hermes folder, or a hub id"
RUN_HELP = "a run file or folder, or a config of nanotron or hyper_parallel; then overrides"
OUTPUT_HELP = "the run folder (default: runs/NAME)"
NPROC_HELP = "processes to start on this machine (default: one for each GPU, or else one)"
MAX_LOCAL_PROCESSES = 256
EXPORT_FORMATS = ["hf", "hermes", "lehr", "peft", "gguf"]
EXPORT_DTYPES = ["fp32", "bf16", "fp16", "q8_0", "q4_0"]
EXAMPLES = """examples:
  lehr demo
  lehr train --data my-texts/
  lehr train run.yaml phases.0.steps=20
  lehr sweep run.yaml lr=1e-3,2e-3,4e-3 seed=0,1
  lehr generate runs/my-texts --prompt "Once upon a time"

exit status: 0 done, 1 failed, 2 refused, 75 saved and stopped (run it again)"""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # Overrides may stand before and after options, which argparse alone does not allow.
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command is None:
        parser.print_help()
        parser.exit(2 if rest else 0)
    if arguments.command == "hermes":
        arguments.overrides = list(filter(_is_override, rest))
        rest = [word for word in rest if word not in arguments.overrides]
    if unknown := [word for word in rest if word.startswith("-") or "settings" not in arguments]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. See `lehr {arguments.command} --help`.")
    if "settings" in arguments:
        # `--data *.txt seed=1`: the option takes every word that follows it.
        after_data = [word for word in getattr(arguments, "data", []) if _is_override(word)]
        words = arguments.settings + rest + after_data
        if after_data:
            arguments.data = [word for word in arguments.data if word not in after_data]
        names_file = "tokenizer" in arguments and words and not _is_override(words[0])
        run_files = [
            word for word in getattr(arguments, "data", []) if word.lower().endswith((".yaml", ".yml"))
        ]
        if "tokenizer" in arguments and len(run_files) == 1 < len(arguments.data) and not names_file:
            arguments.data.remove(run_files[0])
            words = run_files + words
            names_file = True
        arguments.file, arguments.overrides = (words[0], words[1:]) if names_file else (None, words)
        arguments.overrides = _as_typed(arguments.overrides, sys.argv[1:] if argv is None else argv)
        if named := getattr(arguments, "config_file", None):
            if arguments.file:
                parser.error(f"both {arguments.file} and --config-file name a run file. Leave out one.")
            arguments.file = named
    return arguments


def _as_typed(overrides: list[str], argv: Sequence[str]) -> list[str]:
    """In the order of the command line, as a later one wins. argparse hands them over in groups."""
    places = {word: place for place, word in enumerate(argv)}
    return sorted(overrides, key=lambda word: places.get(word, len(argv)))


def _is_override(word: str) -> bool:
    return bool(re.match(r"[\w.-]+=", word)) and not os.path.exists(word)  # noqa: PTH110, never raises


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lehr",
        description="Trains language models, from raw text to a folder that transformers loads.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lehr {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    count = typed(whole_number(1))
    processes = typed(whole_number(1, MAX_LOCAL_PROCESSES))

    def command(name: str, purpose: str) -> Callable[..., Any]:
        subparser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        subparser.add_argument(
            "--json", action="store_true", help="print one JSON object; all else on stderr"
        )
        add_plugin(subparser)
        return subparser.add_argument

    def run_command(name: str, purpose: str, output: str = OUTPUT_HELP) -> Callable[..., Any]:
        add = command(name, purpose)
        add("settings", nargs="*", metavar="RUN key=value", help=RUN_HELP)
        add("--config-file", "--config_file", metavar="FILE", help="the same as RUN")
        add(
            "--data",
            action="extend",
            nargs="+",
            default=[],
            metavar="PATH",
            help="a file, folder, glob or blend",
        )
        add(
            "--model",
            help=f"a preset (1m to 70b, hermes/NAME), a .mal file, or weights to start from: {MODEL_HELP}",
        )
        add("--tokenizer", help="a tokenizer.json, a Hugging Face folder or hub id, or `bytes`")
        add("--output", metavar="FOLDER", help=output)
        return add

    def model_command(name: str, purpose: str) -> Callable[..., Any]:
        add = command(name, purpose)
        add("model", metavar="MODEL", help=MODEL_HELP)
        add(
            "--tokenizer",
            dest="model_tokenizer",
            metavar="FILE",
            help="for a model that has none",
        )
        add(
            "--base",
            metavar="MODEL",
            help="for a checkpoint or an adapter whose base has moved: where that is now",
        )
        return add

    add = command("demo", "Train a small model on Python's own source in about two minutes.")
    add("settings", nargs="*", metavar="key=value", help="overrides")
    add("--output", metavar="FOLDER", default="runs/demo")

    add = run_command("train", "Train, or resume when the output holds a checkpoint.")
    add("--stop-after", type=count, metavar="STEP", help="save and stop after this step")
    add("--nproc", type=processes, metavar="N", help=NPROC_HELP)
    add("--profile", action="store_true", help="trace a few steps, and print where their time goes")
    add(
        "--sanity-check-dataloader-interval",
        dest="show_rows",
        type=typed(whole_number(0)),
        metavar="N",
        help="print the decoded rows of every Nth step",
    )

    add = run_command(
        "sweep",
        "Train every combination of overrides like lr=1e-3,2e-3 seed=0,1, resumably, and rank the runs.",
        output="the sweep's folder, with one for each run in it (default: the run's, with -sweep)",
    )
    add(
        "--try",
        dest="alternatives",
        action="append",
        default=[],
        metavar="OVERRIDES",
        help="an alternative that sets several keys, like 'optimizer=adamw lr=1e-3,3e-3'; '' sets none",
    )
    add("--jobs", type=processes, default=1, metavar="N", help="runs at once, which share the cores or GPUs")
    add(
        "--nproc",
        type=processes,
        metavar="N",
        help="processes of each run (default: one for each of its GPUs)",
    )
    add("--stop-after", type=count, metavar="STEP", help="save and stop each run after this step")
    add("--check", action="store_true", help="check and list the runs, and train none")
    add("--inner", dest="is_inner", action="store_true", help=argparse.SUPPRESS)  # checks for another sweep

    run_command("convert", "Print the run file for a config of nanotron or hyper_parallel.")

    add = run_command("plan", "Check a run and show what it would do. Trains nothing.")
    devices = typed(whole_number(1, MAX_DEVICES))
    add("--devices", "--nproc", type=devices, metavar="N", help="estimate for this many, and suggest layouts")
    add("--device-type", metavar="NAME", help="estimate for GPUs that are not here: h100, a100, ...")
    add("--rates", action="store_true", help="list the rate of every step")
    add("--parameters", action="store_true", help="list each parameter's optimizer, rate and decay")

    run_command("prepare", "Build the token stores.")

    add = run_command("batch", "Show the rows of a step as text, with their origins.")
    add("--step", type=count, default=1, metavar="N", help="counted from 1")

    add = command("model", "Describe a model without allocating it, or list the presets.")
    add("spec", nargs="?", metavar="SPEC", help=f"a preset, a .mal or .json file, {MODEL_HELP}")

    add = model_command("eval", "Measure the loss on a text, or score a model on questions or tasks.")
    add(
        "--data",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATH",
        help="text, samples for their answers, or preferences",
    )
    add("--reference", metavar="MODEL", help="for preferences: the model that rewards are measured from")
    add("--choices", metavar="FILE", help="questions: HellaSwag, ARC, MMLU, or context, choices and answer")
    add("--answers", metavar="FILE", help="tasks with a `prompt`, which the model answers greedily")
    add("--reward", metavar="NAME", help="exact (default), number, pattern, json or a plugin's")
    add("--max-tokens", type=count, metavar="N", help="in an answer (default: as in its GRPO, or else 256)")
    add("--show", type=count, metavar="N", help="print the first N answers")
    add("--save", metavar="FILE", help="write every answer with its reward to a new file of JSON lines")
    add_task_options(add)
    add(
        "--template",
        metavar="NAME",
        help="a chat's: roles, chatml, bare or human (default: the model's)",
    )
    add("settings", nargs="*", metavar="key=value", help="keys of a source, like field=body")
    add(
        "--seq-len",
        type=typed(whole_number(1, 2**20)),
        metavar="N",
        help="default: the model's context; for --data, up to 2048",
    )
    add("--tokens", type=count, metavar="N", help="score this many, in evenly spaced rows (default: all)")
    add("--device", help="cpu, mps, cuda or cuda:N")

    add = model_command("generate", "Continue a prompt, answer a file of prompts, or chat.")
    add("--prompt", default="", metavar="TEXT", help="default: the start of a document")
    add("--prompts", metavar="FILE", help="a text with a prompt in each line, or records with a `prompt`")
    add("settings", nargs="*", metavar="key=value", help="how the file is read, such as fields.prompt=text")
    add("--group", type=count, metavar="N", help="answers to each of the file's prompts (default: 1)")
    add("--precision", choices=("fp32", "bf16"), help="for a file of prompts (default: fp32)")
    add("--chat", action="store_true", help="answer the prompt or, without one, each line that is typed")
    add("--system", metavar="TEXT", help="the system message of a chat")
    add("--max-tokens", type=count, default=200, metavar="N")
    temperature = typed(number("a number of 0 or more", lambda value: value >= 0))
    add("--temperature", type=temperature, default=0.8, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=count, metavar="K", help="sample from the K likeliest tokens")
    share = typed(number("a number above 0, up to 1", lambda value: 0 < value <= 1))
    add("--top-p", type=share, default=1.0, metavar="P", help="sample from the likeliest that add up to P")
    add("--seed", type=typed(whole_number(0)), metavar="N", help="default: a new one each time")
    add("--device", help="cpu, mps, cuda or cuda:N")

    add = model_command("export", "Write a model for transformers, peft, llama.cpp or hermes.")
    add("folder", metavar="DIR", help="a new or empty folder")
    add(
        "--format",
        choices=EXPORT_FORMATS,
        default="hf",
        help="peft is the adapter alone; lehr's own takes any model",
    )
    add("--dtype", choices=EXPORT_DTYPES, help="default: as the weights are stored; for gguf, fp16")
    add("--shard-bytes", type=count, metavar="N", help="the most in one file (default: 5B)")

    add = model_command("push", "Upload a model to the Hugging Face hub, privately unless asked.")
    add("repository", metavar="REPO", help="like my-name/my-model; it is created if need be")
    add("--public", action="store_true", help="let everyone see the repository")
    add("--format", choices=EXPORT_FORMATS, help="export it first (default: upload an export as it is)")
    add("--dtype", choices=EXPORT_DTYPES, help="export it first, in this type")

    add = command("anneal", "Branch a cool-down from a checkpoint into a new run.")
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run folder for its newest")
    add("settings", nargs="*", metavar="key=value", help="overrides")
    add("--tokens", type=count, required=True, metavar="N", help="the length of the cool-down")
    add("--output", metavar="FOLDER", help="default: RUN-anneal-STEP, beside the run")
    add("--nproc", type=processes, metavar="N", help=NPROC_HELP)

    add = command("report", "Write one HTML page with the curves of a run, or of several side by side.")
    add("folders", nargs="+", metavar="RUN_FOLDER")
    add("--output", metavar="FILE", help="default: report.html in the first folder")

    add_hermes(commands)

    add = command("schema", "Print the run file's JSON Schema, for editors.")
    add("--markdown", action="store_true", help="print a table of every key instead")

    add = command("cache", "List the token stores, or remove some.")
    add("--remove", nargs="+", default=[], metavar="ID", help="ids from the list, or their beginnings")
    add("--verify", action="store_true", help="read every store against its checksums")
    add("--cache", metavar="FOLDER", help="default: LEHR_CACHE, else the platform's cache folder")
    return parser
