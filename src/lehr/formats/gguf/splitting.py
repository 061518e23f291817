"""How a tokenizer cuts text before it merges, as one of the ways that llama.cpp knows by name.

The name follows from the steps in tokenizer.json and not from the vocabulary, so a new one is known too.
"""

import copy
import json
from dataclasses import dataclass
from typing import Any

from tokenizers import models

from lehr.errors import Refusal

Step = dict[str, Any]

SPACE = "▁"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_OPENING = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_SIGNS_AND_SLASHES = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_OPENING}{_UPPER}*{_LOWER}+", f"{_OPENING}{_UPPER}+{_LOWER}*")
_LLAMA3 = _ENDINGS + "|" + _OPENING + r"\p{L}+|\p{N}{1,3}" + _SIGNS
_QWEN2 = _ENDINGS + "|" + _OPENING + r"\p{L}+|\p{N}" + _SIGNS
_QWEN35 = _ENDINGS + "|" + _OPENING + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BLANKS
_TEKKEN = "|".join(_CASED) + r"|\p{N}" + _SIGNS_AND_SLASHES
_GPT4O = "|".join(f"{word}{_ENDINGS}?" for word in _CASED) + r"|\p{N}{1,3}" + _SIGNS_AND_SLASHES
_DIGIT = r"\p{N}"

# By the patterns that are applied in turn, then by `ignore_merges`: whether a word that is a token stays one.
_RULES = {
    (_GPT2,): {False: "gpt-2"},
    (_DIGIT, _GPT2): {False: "smollm"},
    (_LLAMA3,): {False: "dbrx", True: "llama-bpe"},
    (_QWEN2,): {False: "qwen2"},
    (_QWEN35,): {False: "qwen35"},
    (_TEKKEN,): {True: "tekken"},
    (_GPT4O,): {False: "gpt-4o"},
}
_MARK_START = {"type": "Prepend", "prepend": SPACE}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


@dataclass(frozen=True)
class Splitting:
    model: str  # `gpt2` merges bytes by a list, and `llama` merges characters by their tokens' scores
    pre: str = "default"
    adds_space: bool = False  # before a text, and after each added token
    is_exact: bool = True  # about those spaces
    notices: tuple[str, ...] = ()


def splitting_of(parts: dict[str, Any], model: models.Model) -> Splitting:
    """`parts` is tokenizer.json as the library writes it, and `model` what the library made of it."""
    settings = parts["model"]
    if not isinstance(model, models.BPE):
        raise Refusal(f"lehr writes only BPE tokenizers to GGUF, and this one is {settings['type']}.")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if settings[key]:
            raise _unknown(f"`{key}`")
    normalizers = _steps(parts["normalizer"], "normalizers")
    cutters = _steps(parts["pre_tokenizer"], "pretokenizers")
    added = {token["content"] for token in parts["added_tokens"]}
    words = [word for word in settings["vocab"] if word not in added]
    if any(step["type"] == "ByteLevel" for step in cutters):
        return _by_bytes(normalizers, cutters, words, model)
    if not settings["byte_fallback"]:
        raise Refusal("llama.cpp needs a tokenizer with a `ByteLevel` pre-tokenizer or with `byte_fallback`.")
    _check_scores_suffice(words, settings, model)
    return _by_characters(normalizers, cutters, words)


def _by_bytes(normalizers: list[Step], cutters: list[Step], words: list[str], model: models.BPE) -> Splitting:
    notices = []
    for step in normalizers:
        if step["type"] != "NFC":
            raise _unknown(f"normalizer {_quoted(step)}")
        notices.append("llama.cpp leaves out the tokenizer's NFC step, so give it text in composed form.")
    patterns = tuple(pattern for step in cutters for pattern in _patterns_of(step))
    if patterns not in _RULES or cutters[-1]["type"] != "ByteLevel":
        raise _unknown(f"splitting rule (`pre_tokenizer`) {_quoted(cutters)}")
    names = _RULES[patterns]
    pre = names.get(model.ignore_merges) or names[not model.ignore_merges]
    if model.ignore_merges not in names and any(len(pieces) > 1 for pieces in _merged(words, model)):
        raise _unknown(f"`ignore_merges: {str(model.ignore_merges).lower()}` beside the rule `{pre}`")
    if patterns in ((_TEKKEN,), (_GPT4O,)):
        notices.append(
            f"llama.cpp's rule `{pre}` knows case only in ASCII, and parts combining marks from their "
            "letters. So words with those may get other ids than in lehr."
        )
    return Splitting("gpt2", pre, notices=tuple(notices))


def _patterns_of(step: Step) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            if (pattern,) in _RULES:  # these match all of a text, so nothing is removed
                return [pattern]
    raise _unknown(f"splitting rule (`pre_tokenizer`) {_quoted(step)}")


def _by_characters(normalizers: list[Step], cutters: list[Step], words: list[str]) -> Splitting:
    if normalizers not in ([], [_MARK_SPACES], [_MARK_START, _MARK_SPACES], [_MARK_SPACES, _MARK_START]):
        raise _unknown(f"normalizer {_quoted(normalizers)}")
    match cutters:
        # Gemma's cuts at spaces, of which none is left.
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if normalizers:
            return Splitting("llama", adds_space=_MARK_START in normalizers)
        case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": cuts}] if (
            not normalizers and not (cuts and any(SPACE in word[1:] for word in words))
        ):
            return Splitting("llama", adds_space=scheme != "never", is_exact=scheme == "never")
    raise _unknown(f"splitting rule (`pre_tokenizer`) {_quoted(cutters)}")


def _check_scores_suffice(words: list[str], settings: dict[str, Any], model: models.BPE) -> None:
    """llama.cpp joins any two neighbours that make a token, whether or not a merge says so."""
    vocabulary = settings["vocab"]
    for byte in range(256):
        if f"<0x{byte:02X}>" not in vocabulary and not (byte < 128 and chr(byte) in vocabulary):
            raise Refusal(f"llama.cpp needs a token for each byte, and the tokenizer lacks <0x{byte:02X}>.")
    if settings["ignore_merges"]:
        raise _unknown("`ignore_merges: true` beside `byte_fallback`")
    for word, pieces in zip(words, _merged(words, model), strict=True):
        if len(pieces) == 2 and "".join(pieces) == word:
            raise Refusal(f"llama.cpp would make the token {word!r}, for which the tokenizer has no merge.")


def _merged(words: list[str], model: models.BPE) -> list[list[str]]:
    """What the merges alone make of each."""
    merging = copy.deepcopy(model) if model.ignore_merges else model
    merging.ignore_merges = False
    return [[piece.value for piece in merging.tokenize(word)] for word in words]


def _steps(step: Step | None, key: str) -> list[Step]:
    if step and step["type"] == "Sequence":
        return [inner for part in step[key] for inner in _steps(part, key)]
    return [step] if step else []


def _quoted(steps: Step | list[Step]) -> str:
    return f"`{json.dumps(steps, ensure_ascii=False):.300}`"


def _unknown(what: str) -> Refusal:
    return Refusal(f"lehr knows no match in llama.cpp for the tokenizer's {what}.")
