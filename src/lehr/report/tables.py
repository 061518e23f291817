"""The plan before a run and the results after it, as tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.table import Table

from lehr.report import terminal
from lehr.report.metrics import Metrics
from lehr.report.terminal import count, duration, loss, size
from lehr.report.views import PLAIN, View, shown
from lehr.spec.general import names_transformers
from lehr.text import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: Sequence[int] = (0,)) -> None:
    """Columns hold numbers, except those in `left`."""
    table = Table(box=None, pad_edge=False, show_header=any(header), header_style="dim")
    for index, title in enumerate(header):
        table.add_column(printable(title), justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = terminal.console()
    if console.is_terminal:
        console.print(table, "")
    else:
        with console.capture() as captured:
            console.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), end="\n\n", flush=True)


def print_plan(plan: dict[str, Any]) -> None:
    """`plan` is a job's summary."""
    chosen = plan["chosen"]
    why_own_format = plan["not_in_transformers"]
    guess = plan["estimates"]
    memory = size(guess["memory_bytes"]) + (" of memory a device" if plan["devices"] > 1 else " of memory")
    facts = {
        "Model": model_line(plan["model"], plan["parameters"], plan["layers"]),
        "Experts": experts_line(plan),
        "Weights": plan["base"],
        "Trained": _trained_line(plan),
        "Held": held_line(plan),
        "Chat": ", ".join(f"{key} {value}" for key, value in (plan["chat"] or {}).items()),
        "Tokenizer": _tokenizer_line(plan),
        "Training": f"{plan['steps']:,} steps, {count(plan['tokens'])} tokens, {plan['optimizer']['name']}",
        "Device": device_line(plan),
        "Layout": layout_line(plan),
        "Kernels": ", ".join(f"{name} {choice}" for name, choice in plan["kernels"].items()),
        "Estimates": f"{memory}, {size(guess['disk_bytes'])} of disk, {duration(guess['seconds'])}",
        "Chosen": f"by lehr, as they were left open: {', '.join(chosen)}" if chosen else "",
        "Output": plan["output"],
        "Export": f"in lehr's own format: {why_own_format}" if why_own_format else "",
        "GGUF": gguf_line(plan),
    }
    print_table(("", ""), ((name, text) for name, text in facts.items() if text), left=(0, 1))
    print_table(
        ("phase", "steps", "tokens", "batch", "learning rate", "mix"),
        map(_phase_row, plan["phases"]),
        left=(0, 4, 5),
    )
    print_sources(plan)


def gguf_line(plan: dict[str, Any]) -> str:
    """Only `lehr plan` looks into it."""
    if "not_in_gguf" not in plan:
        return ""
    return f"no: {plan['not_in_gguf']}" if plan["not_in_gguf"] else "yes, with `lehr export --format gguf`"


def _tokenizer_line(plan: dict[str, Any]) -> str:
    tokenizer = plan["tokenizer"]
    if not tokenizer["size"]:
        return f"none; the model has {plan['model']['vocab_size']:,} ids"
    return f"{tokenizer['size']:,} tokens, {tokenizer.get('path', 'trained on the sources')}"


def device_line(plan: dict[str, Any]) -> str:
    micro_batch = plan["micro_batch"]
    if isinstance(micro_batch, int):
        micro_batch = "1 row" if micro_batch == 1 else f"{micro_batch} rows"
    facts = [
        f"{plan['devices']:,} x {plan['device']}" if plan["devices"] > 1 else plan["device"],
        plan["precision"],
        "compiled" if plan["compile"] else "not compiled",
        f"{micro_batch} a micro-batch",
    ]
    if plan["recompute"] != "none":
        facts.append(f"{plan['recompute']} recomputation")
    return ", ".join(facts)


def layout_line(plan: dict[str, Any]) -> str:
    stages = plan.get("stage_layers", [])
    if len(stages) > 1:
        return f"{plan['layout']}, stages of {' + '.join(map(str, stages))} layers"
    return plan.get("layout", "")


def print_layouts(plan: dict[str, Any]) -> None:
    """What several devices would hold and send, in this layout and in the best."""
    guess = plan.get("layout_estimates")
    if not guess:
        return
    memory = guess["memory_bytes"]
    sent = guess["sent_bytes_per_step"]
    held = [(part, size(value)) for part, value in memory.items() if value]
    held.append((f"in all, of {size(guess['device_memory_bytes'])}", size(sum(memory.values()))))
    print_table(("estimated memory of a device", ""), held)
    moved = [(cause, size(value)) for cause, value in sent.items() if value]
    print_table(("estimated traffic of a device", "a step"), [*moved, ("in all", size(sum(sent.values())))])
    rows = (
        [
            s["layout"],
            s["recompute"],
            s["micro_batch"],
            size(s["memory_bytes"]),
            size(s["sent_bytes_per_step"]),
            f"{s['seconds_per_step']:.3g} s",
        ]
        for s in plan["suggestions"]
    )
    if plan["suggestions"]:
        print_table(
            ("suggested parallel, best first", "recompute", "micro_batch", "memory", "traffic", "step"),
            rows,
            left=(0, 1),
        )
        print("Of layouts that are about as fast, the simpler comes first.")
    else:
        print("No layout of these devices has enough memory. To plan for others, add `--device-type h100`.")
    print("All of these are estimates from sizes and data sheets, not measurements.")


def held_line(plan: dict[str, Any]) -> str:
    """A teacher, and frozen weights and optimizer state if a key says how they are held."""
    guess = plan["estimates"]
    optimizer = plan["optimizer"]
    facts = []
    if lora := plan["lora"]:
        types = f"matrices in {lora.get('base', 'fp32')}, tables in {lora.get('tables', 'fp32')}"
        facts.append(f"{size(guess['frozen_bytes'])} of frozen weights: {types}")
    places = {"in 8 bits": optimizer.get("state") == "8bit", "in main memory": optimizer.get("offload")}
    if how := [words for words, is_so in places.items() if is_so]:
        facts.append(f"{size(guess['optimizer_bytes'])} of optimizer state {', '.join(how)}")
    if teacher := guess.get("teacher_bytes"):
        facts.append(f"{size(teacher)} of the teacher's weights")
    return "; ".join(facts)


def _trained_line(plan: dict[str, Any]) -> str:
    if lora := plan["lora"]:
        whole = "".join(f", and {pattern}" for pattern in lora["train"])
        return f"{plan['trainable_parameters']:,} parameters: LoRA of rank {lora['rank']}{whole}"
    is_whole = plan["trainable_parameters"] == plan["parameters"]
    return "" if is_whole else f"{plan['trainable_parameters']:,} parameters; the others are frozen"


def print_sources(plan: dict[str, Any]) -> None:
    header = ["source", "documents", "tokens", "held out", "planned", "epochs", "unread"]
    rows = [_source_row(name, source) for name, source in plan["sources"].items()]
    if plan["steps_done"]:
        header.append("taken so far")
        rows = [
            [*row, f"{s['taken_tokens']:,}"] for row, s in zip(rows, plan["sources"].values(), strict=True)
        ]
    rows += [_source_row(f"{name} (eval)", source) for name, source in plan["eval_sources"].items()]
    print_table(header, rows)
    packed = [
        _samples_row(name, samples, table)
        for name, source in plan["sources"].items()
        if (samples := source.get("samples"))
        for table in samples["packing"]
    ]
    if packed:
        print_table(("source", "samples", "held out", "answer tokens", "rows", "full", "too long"), packed)
    _print_tasks(plan)
    if not all(source["exact"] for source in plan["sources"].values()):
        print("~ marks an estimate from the files' sizes, and ? what could not be checked.\n")


def model_line(spec: dict[str, Any], parameters: int, kinds: Sequence[str] = ()) -> str:
    if names_transformers(spec.get("module"), spec.get("module_options")):
        return f"{parameters:,} parameters: {''.join(kinds[:1])}, computed by transformers"
    if "module" in spec:
        return f"{parameters:,} parameters: the plugin `{spec['module']}`"
    facts = [f"{spec['layers']} layers of width {spec['hidden_size']}"]
    if set(kinds) - {"attention"}:
        facts[0] += f" ({', '.join(f'{number} {kind}' for kind, number in Counter(kinds).items())})"
    heads = (f"{b['heads']} heads ({b['kv_heads']} KV)" for b in spec.get("pattern", [spec]) if "heads" in b)
    return f"{parameters:,} parameters: {', '.join([*facts, *dict.fromkeys(heads)])}"


def experts_line(plan: dict[str, Any]) -> str:
    """Empty for a dense model."""

    def described(block: dict[str, Any]) -> str:
        routed = f"{block['active_experts']} of {block['experts']} with width {block['expert_size']}"
        shared = block["shared_expert_size"]
        return f"{routed} and a shared one of {shared}" if shared else routed

    blocks = plan["model"].get("pattern", [plan["model"]])
    mixtures = dict.fromkeys(described(block) for block in blocks if block.get("experts"))
    return f"{plan['active_parameters']:,} active parameters: {'; '.join(mixtures)}" if mixtures else ""


def print_model(model: dict[str, Any]) -> None:
    """`model` has the run file's keys, with `layers` as their kinds."""
    kinds = model["layers"]
    pattern = model.get("pattern", [])
    layers = ", ".join(f"{number} {kind}" for kind, number in Counter(kinds).items())
    facts = {"parameters": ""} | model | {"parameters": f"{model['parameters']:,}", "layers": layers}
    if "active_parameters" in model:
        facts = {"parameters": "", "active_parameters": ""} | facts
        facts["active_parameters"] = f"{model['active_parameters']:,}"
    print_table(("", ""), ((key, value) for key, value in facts.items() if key != "pattern"), left=(0, 1))
    blocks: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for place, block in enumerate(pattern):
        blocks.setdefault(str(block), (block, []))[1].append(str(place))
    if blocks:
        keys = dict.fromkeys(key for block in pattern for key in block)
        header = ("place in pattern", *(", ".join(places) for _, places in blocks.values()))
        rows = ([key, *(block.get(key, "") for block, _ in blocks.values())] for key in keys)
        print_table(header, rows, left=range(len(header)))


def choices_line(result: dict[str, Any]) -> str:
    def share(key: str) -> str:
        error = result[f"{key}_stderr"]
        return f"{result[key]:.1%}" + ("" if error is None else f" ± {error:.1%}")

    shares = f"accuracy {share('accuracy')}, length-normalised {share('accuracy_norm')}"
    return f"{shares} ({result['questions']:,} questions)"


def print_results(lines: Iterable[Metrics], views: Mapping[str, View], peak_memory: dict[str, int]) -> None:
    """Each phase's tokens, last figures and peak memory. Unlike objectives never share a table."""
    last: dict[str, Metrics] = {}
    skipped = Counter[str]()
    for line in lines:
        skipped[line.get("skipped", "")] += 1
        known = {key: value for key, value in line.items() if value is not None}
        last[line["phase"]] = last.get(line["phase"], {}) | known
    ends = []
    before = 0
    for line in last.values():
        ends.append(line | {"tokens": line["tokens"] - before})
        before = line["tokens"]
    is_named = any(view.label != PLAIN.label for view in views.values())
    for label, alike in groupby(ends, lambda line: views.get(line["phase"], PLAIN).label):
        own = list(alike)
        if is_named:
            print(printable(f"Objective: {label}"))
        _print_ends(own, views.get(own[0]["phase"], PLAIN), peak_memory)
    for reason in filter(None, skipped):
        print(f"{skipped[reason]:,} of {skipped.total():,} steps made no update: {reason}.")


def _print_ends(ends: list[Metrics], view: View, peak_memory: dict[str, int]) -> None:
    titles = view.summary_with(figure for line in ends for figure in line)
    first = next(iter(titles))
    titles[first] = f"last {titles[first]}"
    names = list(dict.fromkeys(name for line in ends for name in view.held_out_parts(line)))
    names = names if len(names) > 1 and "eval_loss" in titles else []
    rows = (
        [
            line["phase"],
            count(line["tokens"]),
            *(shown(figure, line.get(figure)) for figure in titles),
            *(loss(line.get("eval_losses", {}).get(name)) for name in names),
            size(peak_memory[line["phase"]]) if line["phase"] in peak_memory else "-",
        ]
        for line in ends
    )
    print_table(("phase", "tokens", *titles.values(), *names, "peak memory"), rows)


def _phase_row(phase: dict[str, Any]) -> list[str]:
    lr = phase["lr"]
    floor = lr["final"] * lr["peak"] if "final" in lr else lr.get("floor")
    decay = "constant" if floor is None else f"{lr['decay']} to {floor:.3g}"
    rows = phase["tokens_per_step"] // phase["seq_len"]
    return [
        phase["name"],
        f"{phase['steps']:,}",
        count(phase["tokens"]),
        f"{rows}{' samples' if phase.get('samples_per_step') else ''} x {phase['seq_len']}",
        f"{lr['peak']:.3g}, {decay}",
        ", ".join(f"{name} {100 * share:.3g}%" for name, share in phase["mix"].items()),
    ]


def _samples_row(name: str, samples: dict[str, Any], table: dict[str, Any]) -> list[str]:
    counts = (f"{samples[key]:,}" for key in ("count", "held_out", "answer_tokens"))
    return [
        name,
        *counts,
        f"{table['rows']:,} x {table['seq_len']}",
        "" if table["fill"] is None else f"{table['fill']:.1%}",
        f"{table['overlong']:,}",
    ]


def _print_tasks(plan: dict[str, Any]) -> None:
    evaluated = [*plan["eval_sources"].items(), *plan["eval_answers"].items()]
    named = [*plan["sources"].items(), *((f"{name} (eval)", source) for name, source in evaluated)]
    rows = [_tasks_row(name, source["tasks"]) for name, source in named if "tasks" in source]
    if rows:
        header = ("source", "tasks", "held out", "longest prompt", "too long", "posed as")
        print_table(header, rows, left=(0, 5))


def _tasks_row(name: str, tasks: dict[str, Any]) -> list[str]:
    counts = (f"{tasks.get(key, 0):,}" for key in ("count", "held_out", "longest_prompt", "overlong"))
    return [name, *counts, "chats" if tasks["chat_template"] else "plain text"]


def _source_row(name: str, source: dict[str, Any]) -> list[str]:
    def shown(key: str, form: Any = count) -> str:
        if source.get(key) is None:
            return "" if source["exact"] else "?"
        return ("" if source["exact"] else "~") + form(source[key])

    row = [name, shown("documents"), shown("tokens", "{:,}".format if source["exact"] else count)]
    if "planned_tokens" not in source:
        return row
    epochs = shown("passes", "{:.2f}".format) + (" (repeats)" if (source["passes"] or 0) > 1 else "")
    return [*row, shown("held_out_tokens"), count(source["planned_tokens"]), epochs, shown("unread_tokens")]
