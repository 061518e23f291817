"""Whether the flags, the model and the weights fit each other, and notices of what lehr does otherwise."""

import logging
from pathlib import Path
from typing import Any

from lehr.compat.hermes.definition import is_mal, read_definition, report_surprises, to_model, used_blocks
from lehr.compat.hermes.recipe import EARLIER, Flags, position
from lehr.compat.hermes.saved import END_TOKENS, end_token, trained_definition
from lehr.compat.hermes.tree import Node
from lehr.compat.hermes.weights import check_weights
from lehr.config import ModelSpec
from lehr.config.model import DROPOUTS, differences
from lehr.data.discover import format_of
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.resolve.job import Job

log = logging.getLogger(__name__)


def checked_definition(flags: Flags, tokenizer: Tokenizer, weights: Path | None) -> Node:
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


def check_start(weights: Path, spec: ModelSpec, must_match: bool) -> None:
    trained = trained_definition(weights)
    found = differences(to_model(trained).spec(), spec) if trained else {}
    changes = ", ".join(f"{key} {old} → {new}" for key, (old, new) in found.items() if key not in DROPOUTS)
    problem = f"--config describes another model than {weights} was trained as: {changes}."
    if changes and must_match:
        raise Refusal(f"{problem} Name the config that it was trained with.")
    check_weights(weights, spec)
    if changes:
        log.warning(problem)


def check_position(flags: Flags, job: Job, state: dict[str, Any]) -> None:
    ours = position(flags, job.run, job.plan, state["step"]) if state["step"] else {}
    if any(state.get(key, value) != value for key, value in ours.items()):
        places = ", ".join(
            f"{key} {state.get(key)} → {value}" for key, value in ours.items() if state.get(key) != value
        )
        log.warning(
            f"With these flags, step {state['step']:,} lies elsewhere in the data than it did: {places}."
        )


def warn_of_differences(flags: Flags, tokenizer: Tokenizer) -> None:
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
