"""What a model hands down besides its weights and its tokenizer: how to sample from it, and its licence.

It is plain JSON, as a run's record keeps it for the day when the base is gone.
"""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from lehr.checkpoint.seals import CARD
from lehr.data.tokenizer import Tokenizer
from lehr.data.tokenizer_folder import GENERATION_FILE, generation_settings, stop_ids_in
from lehr.errors import Refusal
from lehr.files import read_json, write_json, write_text
from lehr.formats.families.harmless import LICENCE_KEYS

# Each key is optional. `generation` is generation_config.json, `licence` has a model card's keys on it,
# `config` has those of them that stood in config.json, and `files` has the licence's texts by their names.
# `processors` has the settings by which a multimodal model reads images and sound, by their files' names.
Heritage = dict[str, Any]

MAX_CARD_MB = 16
MAX_LICENCE_BYTES = 1 << 20
LICENCE_FILES = tuple(
    f"{spelling}*"
    for word in ("license", "licence", "model_license", "copying", "notice", "use_policy")
    for spelling in (word.upper(), word.capitalize(), word)
)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def read_heritage(folder: Path) -> Heritage:
    files = [file for file in sorted(folder.iterdir()) if _is_licence(file.name) and file.is_file()]
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    in_config = {key: config[key] for key in LICENCE_KEYS if isinstance(config.get(key), str)}
    parts = {
        "generation": generation_settings(folder),
        "licence": _licence_in(folder / CARD) or in_config,
        "config": in_config,
        "files": {file.name: _licence_text(file) for file in files},
    }
    return {key: part for key, part in parts.items() if part}


def write_licence(folder: Path, heritage: Heritage) -> None:
    """With a card that has nothing else, for an export that gets no other."""
    if licence := heritage.get("licence"):
        write_text(folder / CARD, f"---\n{yaml.safe_dump(licence, allow_unicode=True)}---\n")
    for name, text in heritage.get("files", {}).items():
        if _is_licence(name):
            (folder / name).write_bytes(text.encode(errors="surrogateescape"))


def read_processors(folder: Path) -> Heritage:
    found = {name: read_json(folder / name) for name in PROCESSOR_FILES if (folder / name).is_file()}
    return {"processors": found} if found else {}


def write_processors(folder: Path, heritage: Heritage) -> None:
    for name, settings in heritage.get("processors", {}).items():
        if name in PROCESSOR_FILES:
            write_json(folder / name, settings)


def write_generation(folder: Path, heritage: Heritage, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The base's settings with the tokenizer's ids, and the stop tokens of both. Returns what it wrote."""
    settings = dict(heritage.get("generation", {}))
    if tokenizer:
        inherited = [stop for stop in stop_ids_in(settings) if stop < tokenizer.size]
        stops = list(dict.fromkeys([*tokenizer.stop_ids, *inherited]))
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        for role in ("bos", "pad"):
            own = tokenizer.id_of(role)
            settings[f"{role}_token_id"] = settings.get(f"{role}_token_id") if own is None else own
    if settings:
        write_json(folder / GENERATION_FILE, settings)
    return settings


def _is_licence(name: str) -> bool:
    return Path(name).name == name and any(fnmatchcase(name, pattern) for pattern in LICENCE_FILES)


def _licence_text(file: Path) -> str:
    """Whatever its encoding, the same bytes can be written from it."""
    if file.stat().st_size > MAX_LICENCE_BYTES:
        raise Refusal(f"{file} is too large for a licence, at over 1 MB. Move it out of the model's folder.")
    return file.read_bytes().decode(errors="surrogateescape")


def _licence_in(card: Path) -> dict[str, Any]:
    """Only the lines on the licence are parsed, so that a fault elsewhere in a card does no harm."""
    if not card.is_file():
        return {}
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        front = _FRONT_MATTER.match(file.read(MAX_CARD_MB << 20))
    entries = re.findall(rf"^(?:{'|'.join(LICENCE_KEYS)}):.*(?:\n[ -].*)*", front[1] if front else "", re.M)
    try:
        found = yaml.load("\n".join(entries), yaml.BaseLoader) or {}  # which makes only texts and lists
        return {key: value for key, value in found.items() if value and all(type(x) is str for x in value)}
    except (yaml.YAMLError, AttributeError, RecursionError):
        raise Refusal(f"{card}: the licence in its front matter is not valid YAML. Correct it.") from None
