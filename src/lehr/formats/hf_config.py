"""A Hugging Face config.json ↔ `ModelSpec`.

Each family in turn writes the model and reads it back. If none gives the same model, transformers has no
architecture for it, and the folder is one that only lehr loads: its `model_type` is "lehr".
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lehr.config import ModelSpec
from lehr.config.model import TRAINING_KEYS, Model, differences
from lehr.config.schema import to_plain
from lehr.errors import Refusal
from lehr.files import check_format
from lehr.formats.families import FAMILIES
from lehr.formats.families.family import Config, Family, FamilyNaming, build_in, build_spec
from lehr.formats.quantization import dequantized_config
from lehr.spec.general import is_general
from lehr.values import Count

OWN_TYPE = "lehr"
NOTES = "lehr"  # the key under which an export says how it was trained
OWN_FORMAT = 1
WITH_MODULES_FORMAT = 2  # the model names plain modules, which a reader of format 1 does not know
# A family that lacks one of these has no name for its tensors, and so is far off whatever else it has.
_DECISIVE_KEYS = ("attention_gate", "position_table", "experts")


@dataclass(frozen=True)
class _Trial:
    """A model that a family has written and read back."""

    family: Family
    changes: dict[str, tuple[str, str]]  # by the run file's key: its value before and after

    @property
    def distance(self) -> tuple[int, ...]:
        decisive = [key in self.changes for key in _DECISIVE_KEYS]
        lacking = [key for key in self.changes if key not in self.family.keys]
        return (*decisive, len(lacking), len(self.changes))


def _trials(spec: ModelSpec) -> Iterator[_Trial]:
    if spec.custom_layers:
        return
    asked_for_first = sorted(FAMILIES.values(), key=lambda family: family.model_type != spec.family)
    for family in asked_for_first:
        if not family.can_describe(spec):
            continue
        try:
            read_back = family.read(family.write(spec, context_length=1), Path("config.json"))
        except Refusal:  # the sizes do not suit what the family adds, as an odd head does not suit RoPE
            continue
        changes = differences(spec, read_back)
        yield _Trial(family, {key: values for key, values in changes.items() if key not in TRAINING_KEYS})


def _nearest_trial(spec: ModelSpec) -> _Trial | None:
    trials = []
    for trial in _trials(spec):
        if not trial.changes:
            return trial
        trials.append(trial)
    return min(trials, key=lambda trial: trial.distance, default=None)


def family_of(spec: ModelSpec) -> Family | None:
    """The one that the model is exported as. Dropout and the strength of the balance may be lost."""
    return next((trial.family for trial in _trials(spec) if not trial.changes), None)


def nearest_family(spec: ModelSpec) -> Family:
    if trial := _nearest_trial(spec):
        return trial.family
    mixers = set(spec.layer_kinds)
    return max(FAMILIES.values(), key=lambda family: len(mixers & family.naming.mixer_renames.keys()))


def mismatch(spec: ModelSpec) -> str | None:
    """Why transformers has no architecture for this model, if it has none."""
    if is_general(spec):
        return None
    if spec.custom_layers:
        return f"transformers has no architecture with `{spec.custom_layers[0].name}`."
    trial = _nearest_trial(spec)
    if trial is None:
        mixers = sorted(set(spec.layer_kinds) - {"attention"}, reverse=True)
        if len(mixers) == 2:
            return (
                f"transformers has no architecture with both `mixer: {mixers[0]}` and `mixer: {mixers[1]}`."
            )
        return "transformers has no architecture for this model."
    if not trial.changes:
        return None
    listed = ", ".join(f"`{key}: {theirs}` (here {ours})" for key, (ours, theirs) in trial.changes.items())
    nearest = trial.family.architecture
    return f"transformers has no architecture for this model. The nearest, {nearest}, has {listed}."


def to_config(spec: ModelSpec, context_length: int) -> Config:
    """Of the nearest architecture."""
    return nearest_family(spec).write(spec, context_length)


def own_config(spec: ModelSpec, context_length: int) -> Config:
    return {
        "model_type": OWN_TYPE,
        "format": WITH_MODULES_FORMAT if spec.custom_layers else OWN_FORMAT,
        "model": to_plain(Model.of(spec)),
        "max_position_embeddings": context_length,
    }


def read_config(path: Path) -> tuple[ModelSpec, Config]:
    """The spec, and the whole file."""
    config = _text_config(dequantized_config(path))
    if family := _family_in(config, path):
        return family.read(config, path), config
    check_format(path, {"format": 0} | config, WITH_MODULES_FORMAT)
    return build_spec(config.get("model"), path), config


def notes_in(config: Config, path: Path) -> Config:
    notes = config.get(NOTES) or {}
    if not isinstance(notes, dict):
        raise Refusal(f"{path}: `{NOTES}` is not as lehr wrote it. Remove it.")
    return dict(notes)


def length_in(config: Config, name: str, path: Path) -> int | None:
    """A number of positions, if one is stated. Some files have -1 for none."""
    value = config.get(name)
    return None if value in (None, 0, -1) else build_in(path, Count, value, (name,))


def read_naming(folder: Path) -> FamilyNaming:
    """How the tensors in this folder are named."""
    path = folder / "config.json"
    family = _family_in(_text_config(dequantized_config(path)), path)
    return family.naming if family else FamilyNaming()


def _text_config(config: Config) -> Config:
    """With its family's defaults. Of a multimodal model, that of its language model."""
    return next(filter(None, (family.config_in(config) for family in FAMILIES.values())), config)


def _family_in(config: Config, path: Path) -> Family | None:
    """None for lehr's own format."""
    model_type = str(config.get("model_type"))
    if model_type == OWN_TYPE:
        return None
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    raise Refusal(f"{path}: lehr has no `{model_type}` architecture. It reads {', '.join(FAMILIES)}.")
