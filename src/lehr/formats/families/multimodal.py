"""The text model within one that is built like LLaVA: beside a vision tower and its projector."""

from dataclasses import replace

from lehr.formats.families.family import TEXT_MODEL_PREFIX, Config, FamilyNaming, Prefix

# The other keys outside of `text_config` are for images: transformers gives none of them to the text model.
_OUTER_KEYS = ("quantization_config", "is_causal")
_PREFIXES = (
    TEXT_MODEL_PREFIX,  # as transformers 5 names its modules
    Prefix("model.", "language_model.model.", signs=("language_model.model.",)),  # as they were published
    Prefix("lm_head.", "language_model.lm_head.", signs=("language_model.lm_head.",)),
)


def text_config(config: Config, model_type: str, usual_type: str) -> Config | None:
    """None if the text model is not of `model_type`. The head is the whole's, which says if it is tied."""
    inner = config.get("text_config")
    if not isinstance(inner, dict) or inner.get("model_type", usual_type) != model_type:
        return None
    outer = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    return inner | outer | {"tie_word_embeddings": bool(config.get("tie_word_embeddings", True))}


def with_images(naming: FamilyNaming) -> FamilyNaming:
    return replace(
        naming, other_prefixes=_PREFIXES, left_out=r"^(model\.)?(vision_tower|multi_modal_projector)\."
    )
