"""hermes's model definition, from MAL or JSON → a `Model`.

Like hermes, this checks only the blocks that some layer uses.
"""

import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lehr.compat.hermes.mal import parse_mal
from lehr.compat.hermes.tree import Node, Text, parse_json
from lehr.config.block_keys import MAX_SIZE, MAX_SMALL_SIZE
from lehr.config.document import Document, Origin
from lehr.config.model import MAX_LAYERS, Model
from lehr.config.schema import build
from lehr.files import read_text

log = logging.getLogger(__name__)

MAX_MAL_MB = 2
MAX_JSON_MB = 16

NORMS = {"RmsNorm": "rms", "LayerNorm": "layer", "None": "none"}
# Of two names for one function, the later is written.
ACTIVATIONS = {
    "SiLU": "silu",
    "SwiGLU": "silu",
    "GELU": "gelu",
    "ReLU": "relu",
    "GELUNew": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
}
_KINDS = {Node: "an object", list: "a list", bool: "true or false", str: "text", int: "a whole number"}


def is_mal(path: Path | str) -> bool:
    return Path(path).suffix.lower() == ".mal"


def is_hermes_config(config: dict[str, Any]) -> bool:
    return "model_type" not in config and not config.keys().isdisjoint(("block", "pattern", "num_layers"))


def read_definition(path: Path) -> Node:
    if is_mal(path):
        return parse_mal(Text(str(path), read_text(path, MAX_MAL_MB)))
    return parse_json(Text(str(path), read_text(path, MAX_JSON_MB)))


def used_blocks(definition: Node) -> list[Node]:
    pattern = _get(definition, "pattern", list, optional=True) or [_get(definition, "block", Node)]
    if not all(isinstance(block, Node) for block in pattern):
        raise definition.refusal("expected a list of blocks.", "pattern")
    return pattern[: _size(definition, "num_layers", MAX_LAYERS)]


def to_model(definition: Node, hidden_size: int | None = None) -> Model:
    """With another `hidden_size`, the sizes that the file leaves open follow it."""
    width = hidden_size or _size(definition, "hidden_size")
    blocks = used_blocks(definition)
    pattern = [_block(block, width) for block in blocks]
    _check_one_rotation(blocks, pattern, width)
    embeddings = _get(definition, "embeddings", Node)
    output = _get(definition, "output", Node)
    keys = {
        "name": _get(definition, "name", str) or None,
        "description": _get(definition, "description", str, optional=True) or None,
        "vocab_size": _size(definition, "vocab_size"),
        "context_length": _size(definition, "max_seq_len"),
        "hidden_size": width,
        "layers": definition["num_layers"],
        "tie_embeddings": _get(embeddings, "tie_weights", bool),
        "embedding_dropout": _dropout(embeddings),
        "embedding_scale": _get(embeddings, "scale", float, optional=True),
        "head_bias": _get(output, "bias", bool),
        "pattern": pattern,
    }
    if norm := _get(output, "norm", Node, optional=True):
        keys |= {f"final_{key}": value for key, value in _norm(norm).items()}
    return build(Model, keys, (), Document(origins={(): Origin(definition.place(), Path())}))


def report_surprises(definition: Node) -> None:
    """What the file says, and hermes or any trainer would pass over."""
    blocks = used_blocks(definition)
    notices = []
    if is_mal(definition.text.label):
        if definition["pattern"] and "block" in definition.offsets:
            notices.append(f"{definition.place('block')}: `block` has no effect beside `pattern`.")
        for block in blocks:
            if block["ssm"] and "attention" in block.offsets:
                notices.append(f"{block.place('attention')}: `attention` has no effect beside `ssm`.")
            if block["norm_position"] == "Post":
                notices.append(
                    f"{block.place('norm_position')}: lehr follows `norm_position: post`. "
                    "hermes-train ignores it in MAL, and builds a pre-norm model."
                )
    if len(definition.get("pattern") or ()) > len(blocks):
        notices.append(f"{definition.place('pattern')}: only the first {len(blocks)} blocks have a layer.")
    for notice in dict.fromkeys(notices):
        log.warning(notice)


def _block(block: Node, width: int) -> dict[str, Any]:
    ssm = _get(block, "ssm", Node, optional=True)
    ffn = _get(block, "ffn", Node)
    keys = _attention(_get(block, "attention", Node), width) if ssm is None else _mamba(ssm)
    keys |= _norm(_get(block, "norm", Node))
    return keys | {
        "ffn_size": _size(ffn, "hidden_dim", optional=True) or 4 * width,
        "activation": ACTIVATIONS[_choice(ffn, "activation", ACTIVATIONS)],
        "gated": _get(ffn, "gate", bool),
        "ffn_bias": _get(ffn, "bias", bool),
        "ffn_dropout": _dropout(ffn),
        "norm_position": _choice(block, "norm_position", ("Pre", "Post")).lower(),
        "residual": _get(block, "residual", bool),
        "dropout": _dropout(block),
    }


def _mamba(ssm: Node) -> dict[str, Any]:
    return {
        "state_size": _size(ssm, "state_dim", MAX_SMALL_SIZE),
        "conv_size": _size(ssm, "conv_kernel", MAX_SMALL_SIZE),
        "expand": _size(ssm, "expand", MAX_SMALL_SIZE),
        "mixer": "mamba",
        "dt_rank": _size(ssm, "dt_rank", optional=True),
    }


def _attention(attention: Node, width: int) -> dict[str, Any]:
    heads = _size(attention, "num_heads", optional=True) or 12
    kv_heads = _size(attention, "num_kv_heads", optional=True)
    head_dim = _size(attention, "head_dim", optional=True)
    if heads * (head_dim or width // heads) != width:
        problem = f"{heads} heads of size {head_dim or width / heads:g} do not make up hidden_size {width}."
        raise attention.refusal(f"{problem} Change `num_heads` or `head_dim`.", "head_dim", "num_heads")
    if heads % (kv_heads or heads):
        problem = f"num_kv_heads {kv_heads} does not divide num_heads {heads}. Choose a count that does."
        raise attention.refusal(problem, "num_kv_heads")
    window = _size(attention, "window_size", MAX_SIZE - 1, optional=True, lowest=0)
    keys = {
        "heads": heads,
        "kv_heads": kv_heads,
        "attention_bias": _get(attention, "bias", bool),
        "attention_dropout": _dropout(attention),
        "causal": _get(attention, "causal", bool),
        "qk_norm": _get(attention, "qk_norm", bool, optional=True) or False,
        "window": None if window is None else window + 1,  # hermes does not count the query itself
    }
    return keys | _positions(attention, width // heads)


def _positions(attention: Node, head_dim: int) -> dict[str, Any]:
    encoding = attention.get("position_encoding")
    if encoding == "None":
        return {"positions": "none"}
    if not isinstance(encoding, Node) or list(encoding) != ["Rope"]:
        problem = "expected `rope` or `none` positions: neither hermes nor lehr builds any other kind."
        raise attention.refusal(problem, "position_encoding")
    if head_dim % 2:
        problem = f"RoPE needs an even head size, not {head_dim}. Change `num_heads`."
        raise attention.refusal(problem, "head_dim", "num_heads")
    rope = _get(encoding, "Rope", Node)
    theta = _get(rope, "theta", float)
    scaling = _get(rope, "scaling", float, optional=True)
    for key in ("theta", "scaling"):
        if rope.get(key) is not None and rope[key] <= 0:
            raise rope.refusal(f"expected a {key} above 0, found {rope[key]}.", key)
    return {"rope_base": theta, "rope_scaling": scaling or 1.0}


def _check_one_rotation(blocks: list[Node], pattern: list[dict[str, Any]], width: int) -> None:
    first = None
    for block, keys in zip(blocks, pattern, strict=True):
        if "rope_base" not in keys:
            continue
        own = f"head size {width // keys['heads']}, theta {keys['rope_base']}, scaling {keys['rope_scaling']}"
        first = first or own
        if own != first:
            problem = f"hermes needs the same RoPE in all layers: {own} differs from {first}."
            raise block["attention"].refusal(problem, "position_encoding", "num_heads")


def _norm(norm: Node) -> dict[str, Any]:
    eps = _get(norm, "eps", float)
    return {"norm": NORMS[_choice(norm, "norm_type", NORMS)], "norm_eps": eps if eps > 0 else 1e-5}


def _get(node: Node, key: str, kind: type, optional: bool = False) -> Any:
    value = node.get(key)
    expected = _KINDS.get(kind, "a number")
    if value is None and optional:
        return None
    if key not in node:
        raise node.refusal(f"expected `{key}` in this object, as {expected}. Add it.")
    if not _is_of_kind(value, kind):
        raise node.refusal(f"expected {expected} for `{key}`, found `{value!s:.40}`.", key)
    return value


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and abs(value) < math.inf
    return type(value) is kind


def _size(node: Node, key: str, highest: int = MAX_SIZE, optional: bool = False, lowest: int = 1) -> Any:
    value = _get(node, key, int, optional)
    if value is not None and not lowest <= value <= highest:
        raise node.refusal(f"expected `{key}` from {lowest} to {highest:,}, found {value!s:.40}.", key)
    return value


def _dropout(node: Node) -> float:
    value = _get(node, "dropout", float)
    if not 0 <= value < 1:
        raise node.refusal(f"expected a dropout from 0 to below 1, found {value}.", "dropout")
    return value


def _choice(node: Node, key: str, choices: Collection[str]) -> str:
    value = _get(node, key, str)
    if value not in choices:
        raise node.refusal(f"expected one of {', '.join(choices)} for `{key}`, found `{value:.40}`.", key)
    return value
