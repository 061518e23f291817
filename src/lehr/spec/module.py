"""A whole model that is written as a plain `nn.Module`. To lehr's estimates it is a model of one layer."""

from dataclasses import dataclass
from typing import Any

from lehr.spec.block import BlockSpec
from lehr.spec.custom import CustomMixerSpec
from lehr.spec.model import ModelSpec
from lehr.spec.norm import NO_NORM
from lehr.spec.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class ModuleSpec(ModelSpec):
    """Its parameters have the module's own names."""

    module: CustomMixerSpec

    @classmethod
    def around(cls, module: CustomMixerSpec, vocab_size: int, width: int, **labels: Any) -> "ModuleSpec":
        return cls(
            vocab_size=vocab_size,
            hidden_size=width,
            layers=1,
            heads=0,
            kv_heads=0,
            head_dim=0,
            ffn_size=0,
            tie_embeddings=False,
            pattern=(BlockSpec(module, None, NO_NORM),),
            module=module,
            **labels,
        )

    def without_dropout(self) -> "ModuleSpec":
        return self

    def parameters(self) -> Parameters:
        return self.module.described

    def flops_per_token(self, seq_len: int) -> int:
        """In a module of tables alone, one of them gives the logits."""
        return super().flops_per_token(seq_len) or 6 * self.vocab_size * self.hidden_size

    def layer_of(self, name: str) -> int:
        return 0
