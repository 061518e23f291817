"""What a config.json says of quantization. lehr reads bitsandbytes' 4-bit form, in `four_bit.py`."""

from pathlib import Path
from typing import Any

from lehr.files import read_json

SETTINGS = "quantization_config"


def dequantized_config(path: Path) -> dict[str, Any]:
    """A config.json, as that of the dequantized model. Any other quantization stays in it, to be refused."""
    config = read_json(path)
    for part in _quantized_parts(config):
        del part[SETTINGS]
        part.pop("_pre_quantization_dtype", None)
    return config


def declared_type(path: Path) -> str | None:
    """`nf4` or `fp4`, if this is the config of a model in 4 bits."""
    parts = _quantized_parts(read_json(path)) if path.is_file() else []
    return next((part[SETTINGS].get("bnb_4bit_quant_type", "fp4") for part in parts), None)


def method_of(settings: Any) -> str:
    """The name of a quantization that lehr does not read."""
    if not isinstance(settings, dict):
        return SETTINGS
    method = "bitsandbytes in 8 bits" if settings.get("load_in_8bit") else settings.get("quant_method")
    return f"{SETTINGS}: {method}" if method else SETTINGS


def _quantized_parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    return [part for part in parts if _is_four_bit(part.get(SETTINGS))]


def _is_four_bit(settings: Any) -> bool:
    if not isinstance(settings, dict) or settings.get("quant_method", "bitsandbytes") != "bitsandbytes":
        return False
    return settings.get("load_in_4bit") is True
