"""The architectures of transformers that lehr's model can be, one module each."""

from lehr.formats.families import (
    gemma2,
    gemma3,
    gpt2,
    granite,
    jamba,
    llama,
    mamba,
    ministral,
    ministral3,
    mistral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from lehr.formats.families.family import Family

# A model is exported as the first that reads it back unchanged, so a new family goes last.
FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        llama.FAMILY,
        mistral.FAMILY,
        qwen2.FAMILY,
        qwen3.FAMILY,
        gpt2.FAMILY,
        mamba.FAMILY,
        jamba.FAMILY,
        qwen3_5.FAMILY,
        ministral.FAMILY,
        gemma2.FAMILY,
        gemma3.FAMILY,
        phi3.FAMILY,
        olmo2.FAMILY,
        olmo3.FAMILY,
        granite.FAMILY,
        smollm3.FAMILY,
        ministral3.FAMILY,
    )
}
