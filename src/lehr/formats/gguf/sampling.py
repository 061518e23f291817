"""A base's sampling settings, from generation_config.json, under llama.cpp's and Ollama's names."""

import math
from typing import Any, NamedTuple

from lehr.errors import Refusal
from lehr.formats.gguf.architectures import Keys


class _Setting(NamedTuple):
    in_gguf: str
    in_ollama: str
    kind: type


_SETTINGS = {
    "temperature": _Setting("temp", "temperature", float),
    "top_k": _Setting("top_k", "top_k", int),
    "top_p": _Setting("top_p", "top_p", float),
    "min_p": _Setting("min_p", "min_p", float),
    "repetition_penalty": _Setting("penalty_repeat", "repeat_penalty", float),
}


def sampling_metadata(generation: dict[str, Any]) -> Keys:
    return {f"general.sampling.{setting.in_gguf}": value for setting, value in _given(generation).items()}


def sampling_parameters(generation: dict[str, Any]) -> Keys:
    """Unlike lehr and llama.cpp, Ollama penalises repetition unless it is told not to."""
    return {"repeat_penalty": 1.0} | {
        setting.in_ollama: value for setting, value in _given(generation).items()
    }


def _given(generation: dict[str, Any]) -> dict[_Setting, float]:
    given = {}
    for key, setting in _SETTINGS.items():
        if (value := generation.get(key)) is None:
            continue
        if type(value) not in (int, float) or not math.isfinite(value) or abs(value) >= 2**31:
            raise Refusal(f"the model's `{key}` is {value!r:.80}. Correct its generation_config.json.")
        given[setting] = setting.kind(max(value, 0))  # vLLM's files have a `top_k` of -1 for none
    return given
