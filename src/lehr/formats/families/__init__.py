"""The architectures of transformers that lehr's model can be, one module each."""

from lehr.formats.families import (
    gemma2,
    gemma3,
    glm4_moe,
    gpt2,
    granite,
    granitemoeshared,
    hy_v3,
    jamba,
    llama,
    mamba,
    mimo_v2_flash,
    ministral,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    olmoe,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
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
        glm4_moe.FAMILY,
        mixtral.FAMILY,
        olmoe.FAMILY,
        qwen3_moe.FAMILY,
        qwen3_5_moe.FAMILY,
        qwen2_moe.FAMILY,
        granitemoeshared.FAMILY,
        hy_v3.FAMILY,
        mimo_v2_flash.FAMILY,
    )
}
