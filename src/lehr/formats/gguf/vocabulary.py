"""A tokenizer as llama.cpp reads it: its tokens and their types, what begins a text and what ends one."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import normalizers

from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.formats.gguf.architectures import Keys
from lehr.formats.gguf.splitting import SPACE, Splitting, splitting_of
from lehr.values import decided

# llama.cpp has no list of stop tokens. It stops at those with these roles; the last three serve infilling.
STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_IDLE_MERGE = "<no> <merges>"  # llama.cpp needs a list of them, and the `gguf` package writes no empty one
# llama.cpp changes a vocabulary by these words in a model's name. With Phi-3's, all added tokens take the
# spaces that follow them, but for three.
_TELLING_NAMES = re.compile(r"(phi(?=-?3)|modern(?=-bert))-?", re.IGNORECASE)
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    parts: dict[str, Any]  # of tokenizer.json
    splitting: Splitting
    adds_start: bool  # llama.cpp puts the start token before every prompt

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompts: list[str]) -> "Vocabulary":
        """Where llama.cpp cannot give lehr's ids for all texts, it must for these prompts of chats."""
        parts = json.loads(tokenizer.backend.to_str())
        leading = tokenizer.leading_ids
        if len(leading) > 1:
            raise Refusal(f"llama.cpp puts one token before a text, and this tokenizer {len(leading)}.")
        adds_start = bool(leading) and all(tokenizer.encode(prompt)[:1] == leading for prompt in prompts)
        usual = cls(tokenizer, parts, splitting_of(parts, tokenizer.backend.model), adds_start)
        if usual._is_exact or not prompts or usual._agrees_on(prompts):
            return usual
        other = replace(usual, splitting=replace(usual.splitting, adds_space=False, is_exact=False))
        if usual.splitting.adds_space and other._agrees_on(prompts):
            return other
        cause = f"the token {usual._odd_tokens[0]}" if usual._odd_tokens else "the tokenizer's `Metaspace`"
        raise Refusal(f"llama.cpp would give a chat other ids, as it cannot treat spaces as {cause} does.")

    @property
    def start_id(self) -> int | None:
        return self.tokenizer.leading_ids[0] if self.adds_start else self.tokenizer.id_of("bos")

    @property
    def start(self) -> str:
        return "" if self.start_id is None else decided(self.tokenizer.backend.id_to_token(self.start_id))

    def notices(self) -> Iterator[str]:
        yield from self.splitting.notices
        if self.tokenizer.leading_ids and not self.adds_start:
            yield "The chat template has no start token, so llama.cpp adds none to a plain prompt either."
        if self._odd_tokens:
            yield f"Beside {self._odd_tokens[0]}, llama.cpp treats spaces otherwise and may give other ids."
        if not self.splitting.is_exact:
            yield (
                "llama.cpp puts a space before each text and after each special token; lehr does not always."
                if self.splitting.adds_space
                else "For the sake of chats, llama.cpp puts no space before a text. Add it to a plain prompt."
            )
        if (count := len(self.tokenizer.stop_ids)) > len(STOP_ROLES):
            yield f"llama.cpp can be told of only {len(STOP_ROLES)} of the {count} stop tokens."

    def model_name(self, name: str | None) -> str | None:
        harmless = name and _TELLING_NAMES.sub(r"\1 ", name)
        return f"{harmless or 'model'} (Phi-3 tokenizer)" if self._strips_as_phi3 else harmless

    def metadata(self, size: int) -> Keys:
        """Of the first `size` tokens."""
        by_id = {id: text for text, id in self.tokenizer.backend.get_vocab().items()}
        tokens = [by_id.get(id, f"[PAD{id}]") for id in range(size)]
        settings: Keys = {
            "model": self.splitting.model,
            "pre": self.splitting.pre,
            "tokens": tokens,
            "token_type": [int(self._type_of(id, by_id.get(id))) for id in range(size)],
            "add_bos_token": self.adds_start,
            "add_eos_token": False,
            "add_space_prefix": self.splitting.adds_space,
        }
        merges = self.parts["model"]["merges"]
        if self.splitting.model == "llama":
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
            settings["scores"] = [-float(ranks.get(token, len(merges))) for token in tokens]
        else:
            settings["merges"] = [" ".join(pair) for pair in merges] or [_IDLE_MERGE]
        stops = [stop for stop in self.tokenizer.stop_ids if stop < size]
        ids = dict(zip(STOP_ROLES, stops, strict=False)) | {
            "bos": self.tokenizer.eos_id if self.start_id is None else self.start_id,  # as in `prompt_ids`
            "padding": self.tokenizer.id_of("pad"),
            "unknown": self._unknown_id,
        }
        settings |= {f"{role}_token_id": id for role, id in ids.items() if id in range(size)}
        if len(stops) > 1:
            settings["eos_token_ids"] = stops  # for Ollama's own engine
        return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}

    def _type_of(self, id: int, text: str | None) -> TokenType:
        if text is None:
            return TokenType.UNUSED
        if self.splitting.model == "llama" and _BYTE.fullmatch(text):
            return TokenType.BYTE
        if id not in self._added:
            return TokenType.NORMAL
        if id == self._unknown_id:
            return TokenType.UNKNOWN
        is_control = self._added[id]["special"] or id in self.tokenizer.stop_ids
        return TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    @cached_property
    def _added(self) -> dict[int, dict[str, Any]]:
        return {token["id"]: token for token in self.parts["added_tokens"]}

    @cached_property
    def _unknown_id(self) -> int | None:
        return self.tokenizer.backend.token_to_id(self.parts["model"]["unk_token"] or "")

    @cached_property
    def _strips_as_phi3(self) -> bool:
        stripping = {token["content"] for token in self._added.values() if token["rstrip"]}
        return "</s>" in stripping and self.tokenizer.added_tokens - stripping == _PHI3_UNSTRIPPED

    @cached_property
    def _odd_tokens(self) -> list[str]:
        """The added tokens that lehr finds in a text by more than their spelling, each with its flag."""
        flags = ["lstrip", "single_word"]
        if not self._strips_as_phi3:
            flags.append("rstrip")
        if self.splitting.adds_space and self.parts["normalizer"]:
            flags.append("normalized")
        tokens = self._added.values()
        return [f"`{token['content']}` (`{flag}`)" for token in tokens for flag in flags if token[flag]]

    @property
    def _is_exact(self) -> bool:
        return self.splitting.is_exact and not self._odd_tokens

    def _agrees_on(self, texts: list[str]) -> bool:
        """By a copy of the tokenizer that treats spaces as llama.cpp will."""
        flags = dict.fromkeys(("lstrip", "single_word", "normalized"), False)
        if not self._strips_as_phi3:
            flags["rstrip"] = False
        parts = self.parts | {"added_tokens": [token | flags for token in self._added.values()]}
        twin = tokenizers.Tokenizer.from_str(json.dumps(parts))
        if self.splitting.model == "llama":
            marks = normalizers.Replace(" ", SPACE)
            starts = normalizers.Prepend(SPACE if self.splitting.adds_space else "")
            twin.normalizer = normalizers.Sequence([starts, marks])
            twin.pre_tokenizer = None
        return all(
            twin.encode(text, add_special_tokens=False).ids == self.tokenizer.encode(text) for text in texts
        )
