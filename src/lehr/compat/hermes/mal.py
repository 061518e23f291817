"""Parses MAL, hermes's model language, into the form of its config.json.

The grammar has a fixed depth and a name must be defined above its use, so no text can recurse or cycle.
"""

import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from lehr.compat.hermes.tree import Node, Text
from lehr.config.model import MAX_LAYERS
from lehr.errors import Refusal, suggest

KINDS = ("attention", "ssm", "ffn", "block", "model")
ACTIVATIONS = {
    "swiglu": "SwiGLU",
    "silu": "SiLU",
    "relu": "ReLU",
    "gelu_new": "GELUNew",
    "gelu_tanh": "GELUTanh",
    "gelu": "GELU",
}

_NORM_TYPES = {"rmsnorm": "RmsNorm", "layernorm": "LayerNorm", "none": "None"}


class _Property(NamedTuple):
    kind: Any  # a word for a scalar, a mapping of choices, or the name of another construct
    default: Any  # `...` for that construct with its own defaults


# Each construct's properties, in the order of config.json.
_CONSTRUCTS: dict[str, dict[str, _Property]] = {
    "model": {
        "description": _Property("string", None),
        "vocab_size": _Property("integer", 32_000),
        "max_seq_len": _Property("integer", 2048),
        "hidden_size": _Property("integer", 768),
        "num_layers": _Property("integer", 12),
        "block": _Property("block", ...),
        "pattern": _Property("pattern", None),
        "embeddings": _Property("embeddings", ...),
        "output": _Property("output", ...),
    },
    "block": {
        "attention": _Property("attention", ...),
        "ssm": _Property("ssm", None),
        "ffn": _Property("ffn", ...),
        "norm": _Property("norm", {"norm_type": "RmsNorm", "eps": 1e-5}),
        "norm_position": _Property({"pre": "Pre", "post": "Post"}, "Pre"),
        "residual": _Property("boolean", True),
        "dropout": _Property("number", 0.0),
    },
    "attention": {
        "num_heads": _Property("integer", None),
        "num_kv_heads": _Property("integer", None),
        "head_dim": _Property("integer", None),
        "dropout": _Property("number", 0.0),
        "bias": _Property("boolean", False),
        "position_encoding": _Property("positions", {"Rope": {"theta": 10_000.0, "scaling": None}}),
        "window_size": _Property("integer", None),
        "causal": _Property("boolean", True),
        "qk_norm": _Property("boolean", False),
    },
    "ssm": {
        "state_dim": _Property("integer", 16),
        "conv_kernel": _Property("integer", 4),
        "expand": _Property("integer", 2),
        "dt_rank": _Property("integer", None),
    },
    "ffn": {
        "hidden_dim": _Property("integer", None),
        "activation": _Property(ACTIVATIONS, "SwiGLU"),
        "bias": _Property("boolean", False),
        "dropout": _Property("number", 0.0),
        "gate": _Property("boolean", True),
    },
    "embeddings": {
        "tie_weights": _Property("boolean", False),
        "dropout": _Property("number", 0.0),
        "scale": _Property("number", None),
    },
    "output": {"bias": _Property("boolean", False), "norm": _Property("norm", None)},
    "rmsnorm": {"eps": _Property("number", 0.0)},
    "layernorm": {"eps": _Property("number", 0.0)},
    "rope": {"theta": _Property("number", 10_000.0), "scaling": _Property("number", None)},
    "alibi": {"learned_slopes": _Property({"learned": True, "fixed": False}, False)},
    "learned": {"max_positions": _Property("integer", 0)},
}
# How MAL spells a key, where that is not just the key.
_SPELLINGS = {
    "max_seq_len": ("max_seq_len", "context_length", "seq_len"),
    "hidden_size": ("hidden_size", "d_model", "embed_dim"),
    "num_layers": ("num_layers", "n_layers", "depth"),
    "num_heads": ("num_heads", "n_heads", "attention_heads"),
    "num_kv_heads": ("num_kv_heads", "kv_heads"),
    "state_dim": ("state_dim", "d_state"),
    "conv_kernel": ("conv_kernel", "d_conv"),
    "hidden_dim": ("hidden_dim", "intermediate_size"),
    "eps": ("eps", "norm_eps"),
    "theta": ("theta", "rope_theta", "base"),
    "scaling": ("rope_scaling",),
    "learned_slopes": ("slopes",),
}
_KEYS = {
    construct: {word: key for key in keys for word in _SPELLINGS.get(key, (key,))}
    for construct, keys in _CONSTRUCTS.items()
}

_SPACE = re.compile(r"(?:[ \t\r\n]+|#[^\n]*)*+")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
MAX_NAME_CHARS = 200
_WORD = re.compile(r"[\w.+-]*")
_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_INTEGER = r"[0-9]{1,19}"
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_HINTS = {
    ",": "Only white space separates properties.",
    ";": "Only white space separates properties.",
    "=": "Write `key: value`.",
    "/": "A comment starts with #.",
}


def parse_mal(text: Text) -> Node:
    return _Parser(text).file()


class _Parser:
    def __init__(self, text: Text) -> None:
        self.text = text
        self.at = 0
        self.defined: dict[str, dict[str, Node]] = {kind: {} for kind in KINDS}

    def file(self) -> Node:
        while self._next():
            start = self.at
            kind = next((kind for kind in KINDS if self.text.content.startswith(kind, start)), None)
            if kind is None:
                raise self._expected(f"a definition: {', '.join(KINDS)}")
            self.at += len(kind)
            name = self._name(f"a name for the {kind}")
            models = self.defined["model"]
            if kind == "model" and models and name not in models:
                problem = f"a second model, after `{next(iter(models))}`; hermes would pick one at random."
                raise self.text.refusal(start, f"{problem} Keep one model in a file.")
            self.defined[kind][name] = self._body(kind, self._default(kind, start, name))
        if not self.defined["model"]:
            raise self._expected("a definition like `model NAME { }`")
        return next(iter(self.defined["model"].values()))

    def _default(self, construct: str, offset: int, name: str = "default") -> Node:
        def node(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            return Node({key: node(item) for key, item in value.items()}, self.text, {"": offset})

        values: dict[str, Any] = {"name": name} if construct in KINDS else {}
        for key, (kind, default) in _CONSTRUCTS[construct].items():
            values[key] = self._default(kind, offset) if default is ... else node(default)
        return Node(values, self.text, {"": offset})

    def _body(self, construct: str, node: Node) -> Node:
        keys = _KEYS[construct]
        self._sign("{")
        while self._next() != "}":
            start = self.at
            word = self._word()
            if word not in keys:
                raise self._expected(f"a property of `{construct}` or `}}`", _property_hint(word, keys))
            self.at += len(word)
            key = keys[word]
            if key in ("embeddings", "output"):  # they take no colon, and merge when repeated
                self._body(key, node[key])
            else:
                self._sign(":")
                node[key] = self._value(_CONSTRUCTS[construct][key].kind, keys)
            node.offsets[key] = start
        self.at += 1
        return node

    def _value(self, kind: Any, keys: Collection[str]) -> Any:
        self._next()
        start = self.at
        if isinstance(kind, dict):
            return kind[self._choice(kind, keys)]
        match kind:
            case "boolean":
                return self._choice(("true", "false"), keys) == "true"
            case "integer":
                return int(self._scalar(_INTEGER, "a whole number of up to 19 digits", keys))
            case "number":
                return self._number(start, keys)
            case "string":
                return self._string()
            case "norm":
                return self._norm(start, keys)
            case "positions":
                return self._positions(start, keys)
            case "pattern":
                return self._pattern()
        return self._inline(kind, start) if self._next() == "{" else self._reference(kind, " or `{`")

    def _number(self, start: int, keys: Collection[str]) -> float:
        number = float(self._scalar(_NUMBER, "a number like 0.1 or 1e-5", keys))
        if math.isinf(number):
            raise self.text.refusal(start, "expected a finite number. Lower this one.")
        return number

    def _string(self) -> str:
        match = _STRING.match(self.text.content, self.at)
        if not match:
            raise self._expected("text between two double quotes")
        self.at = match.end()
        return match[1]

    def _norm(self, start: int, keys: Collection[str]) -> Node:
        word = self._choice(_NORM_TYPES, keys)
        body = Node({"eps": 0.0}, self.text, {"": start}) if word == "none" else self._inline(word, start)
        return Node({"norm_type": _NORM_TYPES[word]} | body, self.text, body.offsets)

    def _positions(self, start: int, keys: Collection[str]) -> Node | str:
        word = self._choice(("rope", "alibi", "learned", "none"), keys)
        if word == "none":
            return "None"
        return Node({word.title(): self._inline(word, start)}, self.text, {"": start})

    def _inline(self, construct: str, start: int) -> Node:
        return self._body(construct, self._default(construct, start))

    def _pattern(self) -> list[Node]:
        self._sign("[")
        blocks = [self._reference("block")]
        while self._next() != "]":
            self._sign(",", " or `]`")
            if self._next() != "]":
                if len(blocks) == MAX_LAYERS:
                    raise self._expected(f"`]`, as a pattern has at most {MAX_LAYERS:,} blocks")
                blocks.append(self._reference("block"))
        self.at += 1
        return blocks

    def _reference(self, kind: str, alternative: str = "") -> Node:
        name = self._name(f"the name of a `{kind}`{alternative}")
        known = self.defined[kind]
        if name not in known:
            problem = f"no {kind} named `{name:.80}` is defined above this line. Define it before its use."
            hint = suggest(name[:80], list(known)[:50]) if known else ""
            raise self.text.refusal(self.at - len(name), f"{problem} {hint}".strip())
        return known[name]

    def _name(self, expected: str) -> str:
        self._next()
        match = _NAME.match(self.text.content, self.at)
        if not match:
            raise self._expected(expected)
        if len(match[0]) > MAX_NAME_CHARS:
            raise self._expected(f"a name of up to {MAX_NAME_CHARS} characters")
        self.at = match.end()
        return match[0]

    def _choice(self, words: Collection[str], keys: Collection[str]) -> str:
        return self._scalar("|".join(words), " or ".join(f"`{word}`" for word in words), keys)

    def _scalar(self, pattern: str, expected: str, keys: Collection[str]) -> str:
        """The next of `keys` may follow it with no space between."""
        word = self._word()
        match = re.match(pattern, word)
        if not match or word[match.end() :] not in ("", *keys):
            raise self._expected(expected)
        self.at += match.end()
        return match[0]

    def _sign(self, sign: str, alternative: str = "") -> None:
        if self._next() != sign:
            raise self._expected(f"`{sign}`{alternative}")
        self.at += 1

    def _next(self) -> str:
        """Moves past white space and comments, and shows the next character."""
        self.at += len(self._matched(_SPACE))
        return self.text.content[self.at : self.at + 1]

    def _word(self) -> str:
        return self._matched(_WORD)

    def _matched(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text.content, self.at)
        return match[0] if match else ""

    def _expected(self, expected: str, hint: str = "") -> Refusal:
        character = self._next()
        word = self._word() or character
        hint = hint or _HINTS.get(word, "")
        if not hint and word != word.lower():
            hint = "MAL's words are in lower case."
        return self.text.refusal(self.at, f"expected {expected}, found {_shown(word)}. {hint}".strip())


def _shown(word: str) -> str:
    if not word:
        return "the end of the file"
    return f"`{word:.40}`" if word.isprintable() else ascii(word)


def _property_hint(word: str, keys: Collection[str]) -> str:
    if homes := [f"`{construct}`" for construct, known in _KEYS.items() if word in known]:
        return f"It belongs in {' or '.join(homes)}."
    return suggest(word[:40], keys) if word else ""
