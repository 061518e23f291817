"""Whether a config that lehr's own reading has refused goes to transformers.

It does if lehr has no family for it, or if transformers computes what the family lacks. transformers passes
over keys that it does not know and fills in those that are lost, so such a file stays refused.
"""

from dataclasses import replace
from pathlib import Path

from lehr.errors import Refusal
from lehr.formats.families import FAMILIES, rope
from lehr.formats.families.family import REQUIRED, Config, Family
from lehr.formats.general import GeneralReader
from lehr.formats.hf_config import OWN_TYPE
from lehr.formats.quantization import dequantized_config
from lehr.formats.reader import Reader
from lehr.model.general import library

_ROPE_KEYS = (*rope.KEYS, "rope_theta")  # transformers reads them without declaring all


def open_refused(reference: str, path: Path, refusal: Refusal) -> Reader:
    file = dequantized_config(path)
    model_type = file.get("model_type")
    if model_type == OWN_TYPE:
        raise refusal
    for family in FAMILIES.values():
        if config := family.config_in(file):
            return _in_place_of(family, config, reference, path, refusal)
    return GeneralReader.open(reference, path)


def _in_place_of(family: Family, config: Config, reference: str, path: Path, refusal: Refusal) -> Reader:
    if any(key.default is REQUIRED and config.get(key.name) is None for key in family.keys.values()):
        raise refusal
    if not library.is_installed():
        raise Refusal(f"{refusal} transformers may be able to compute it. {library.INSTALL}")
    try:
        reader = None if _is_passed_over(family, config, path) else GeneralReader.open(reference, path)
    except Refusal:
        reader = None  # the family names the fault better
    if reader is None:
        raise refusal
    reason = str(refusal).removeprefix(f"{path}: ").partition(". ")[0].rstrip(".")
    notice = f"transformers computes this model, as lehr's own `{family.model_type}` does not ({reason})."
    return replace(reader, notices=(notice, *reader.notices))


def _is_passed_over(family: Family, config: Config, path: Path) -> bool:
    """Whether the config asks for something that transformers would not compute either."""
    if not library.has_causal_model(family.model_type):
        return True
    declared = {*library.declared_keys(family.model_type), *_ROPE_KEYS}
    if not declared.issuperset(family.unread(config)):
        return True
    try:
        family.read({key: value for key, value in config.items() if key in declared}, path)
    except Refusal:
        return False
    return True
