"""A model's architecture with nothing left open. It counts its parameters without allocating any."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lehr.spec.attention import AttentionSpec
from lehr.spec.block import BlockSpec
from lehr.spec.custom import CustomLayerSpec
from lehr.spec.experts import ExpertsSpec
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import FeedForwardSpec
from lehr.spec.norm import NormSpec
from lehr.spec.parameters import BY_OUTPUTS, ONES, ZEROS, Parameter, Parameters, Start, within

# Settings that belong to no block, under the same names in the run file. Labels change no result.
LABELS = ("context_length", "name", "description", "family")
MODEL_WIDE = (
    "tie_embeddings",
    "embedding_scale",
    "embedding_dropout",
    "position_table",
    "bigram_table",
    "head_bias",
    "logit_scale",
    "logit_cap",
    *LABELS,
)

EMBEDDING = "embedding.weight"
POSITION_TABLE = "position_table.weight"
BIGRAM_TABLE = "bigram_table.weight"
TABLE_STD = 0.02
# Through blocks that start as the identity, a tied table gives each token a logit of width x deviation for
# itself. Held to this, the first loss is near that of guessing.
MAX_OWN_LOGIT = 8.0


@dataclass(frozen=True)
class ModelSpec:
    """A Llama of these sizes, unless `pattern` gives other blocks. Read the layers from `blocks`."""

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_size: int
    tie_embeddings: bool = True
    qk_norm: bool = False
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5
    pattern: tuple[BlockSpec, ...] = ()  # repeated over the layers
    final_norm: NormSpec | None = None  # if not the first block's
    embedding_scale: float = 1.0
    embedding_dropout: float = 0.0
    position_table: int = 0  # rows of a learned table that is added to the embedding
    head_bias: bool = False
    context_length: int | None = field(default=None, compare=False)
    name: str | None = field(default=None, compare=False)
    description: str | None = field(default=None, compare=False)
    family: str | None = field(default=None, compare=False)  # transformers' model_type, where several fit
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # the scaled logits become cap x tanh(logit / cap), unless it is 0
    bigram_table: int = 0  # rows of a table, by a hash of each token and the one before, that is added too

    def __post_init__(self) -> None:
        for block in self.cycle:
            for layer in block.layers.values():
                layer.check(self.hidden_size)

    @classmethod
    def of(cls, blocks: Sequence[BlockSpec], final_norm: NormSpec | None = None, **rest: Any) -> "ModelSpec":
        """From every layer's block, in the one form under which equal models compare equal."""
        layers = list(blocks)
        first = layers[0]
        period = next(n for n in range(1, len(layers) + 1) if layers[n:] == layers[:-n])
        attentions = (block.mixer for block in layers if isinstance(block.mixer, AttentionSpec))
        attention = next(attentions, AttentionSpec(0, 0, 0))
        spec = cls(
            layers=len(layers),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            qk_norm=attention.qk_norm,
            ffn_size=first.ffn.size if first.ffn else 0,
            rope_base=attention.rope_base or cls.rope_base,
            norm_eps=first.norm.eps,
            pattern=tuple(layers[:period]),
            final_norm=None if final_norm == first.norm else final_norm,
            **rest,
        )
        return replace(spec, pattern=()) if spec.pattern == (spec._llama_block,) else spec

    @property
    def _llama_block(self) -> BlockSpec:
        attention = AttentionSpec(self.heads, self.kv_heads, self.head_dim, self.qk_norm, self.rope_base)
        return BlockSpec(attention, FeedForwardSpec(self.ffn_size), NormSpec("rms", self.norm_eps))

    @property
    def cycle(self) -> tuple[BlockSpec, ...]:
        return self.pattern or (self._llama_block,)

    def block(self, layer: int) -> BlockSpec:
        cycle = self.cycle
        return cycle[layer % len(cycle)]

    @property
    def blocks(self) -> list[BlockSpec]:
        cycle = self.cycle
        return [cycle[layer % len(cycle)] for layer in range(self.layers)]

    @property
    def layer_kinds(self) -> list[str]:
        return [block.mixer.kind for block in self.blocks]

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, AttentionSpec)]

    @property
    def mambas(self) -> list[MambaSpec]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, MambaSpec)]

    @property
    def mixtures(self) -> dict[int, ExpertsSpec]:
        """By layer."""
        layers = enumerate(block.ffn for block in self.blocks)
        return {layer: ffn for layer, ffn in layers if isinstance(ffn, ExpertsSpec)}

    @property
    def custom_layers(self) -> list[CustomLayerSpec]:
        layers = (layer for block in self.cycle for layer in block.layers.values())
        return [layer for layer in layers if isinstance(layer, CustomLayerSpec)]

    @property
    def is_described(self) -> bool:
        """Whether its parameters are known. Those of a plain module are only once it has been built."""
        return all(layer.weights is not None for layer in self.custom_layers)

    @property
    def output_norm(self) -> NormSpec:
        return self.final_norm or self.cycle[0].norm

    @property
    def longest_row(self) -> int | None:
        return min(filter(None, (self.context_length, self.position_table)), default=None)

    @property
    def rope_switches(self) -> set[int]:
        """The lengths past which a document's earlier positions give other results too."""
        return {switch for mixer in self.attentions if (switch := mixer.rope_scaling.switch)}

    def with_blocks(self, blocks: Sequence[BlockSpec], **changes: Any) -> "ModelSpec":
        kept = {key: getattr(self, key) for key in ("vocab_size", "hidden_size", *MODEL_WIDE)}
        return ModelSpec.of(blocks, self.output_norm, **kept | changes)

    def without_dropout(self) -> "ModelSpec":
        def calm(part: Any) -> Any:
            return replace(part, dropout=0.0) if hasattr(part, "dropout") else part

        blocks = [calm(replace(block, mixer=calm(block.mixer), ffn=calm(block.ffn))) for block in self.blocks]
        return self.with_blocks(blocks, embedding_dropout=0.0)

    def parameters(self) -> Parameters:
        width = self.hidden_size
        table = (self.vocab_size, width)
        head = Parameter(table, "head", Start("normal", min(TABLE_STD, MAX_OWN_LOGIT / width)), BY_OUTPUTS)
        embedding = Parameter(table, "embedding", Start("normal", TABLE_STD), BY_OUTPUTS)
        parameters = {EMBEDDING: head if self.tie_embeddings else embedding}
        if self.position_table:
            parameters[POSITION_TABLE] = Parameter((self.position_table, width), "embedding", embedding.start)
        if self.bigram_table:
            parameters[BIGRAM_TABLE] = Parameter(
                (self.bigram_table, width), "embedding", ZEROS, is_hashed=True
            )
        cycle = [block.parameters(width) for block in self.cycle]
        for layer in range(self.layers):
            parameters |= within(f"blocks.{layer}", cycle[layer % len(cycle)])
        parameters |= within("norm", self.output_norm.parameters(width))
        gain = parameters.get("norm.weight")
        if self.tie_embeddings and gain and gain.start == ONES:
            # With equal signs, one table could only make a token predict those that are like it.
            parameters["norm.weight"] = replace(gain, start=Start("signs"))
        if not self.tie_embeddings:
            parameters["head.weight"] = head
        if self.head_bias:
            parameters["head_bias"] = Parameter((self.vocab_size,), "bias", ZEROS, BY_OUTPUTS)
        return parameters

    def layer_of(self, name: str) -> int:
        """A parameter's block: -1 before the first, and `layers` after the last."""
        if name.startswith("blocks."):
            return int(name.split(".")[1])
        return -1 if name in (EMBEDDING, POSITION_TABLE, BIGRAM_TABLE) else self.layers

    @property
    def parameter_count(self) -> int:
        return sum(part.size for part in self.parameters().values() if part.role != "buffer")

    @property
    def active_parameter_count(self) -> int:
        """Without the experts that a token does not go to."""
        return sum(part.active_size for part in self.parameters().values() if part.role != "buffer")

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward: six per multiplied parameter, plus the layers' own work."""
        parameters = self.parameters().values()
        multiplied = sum(part.active_size for part in parameters if part.role not in ("embedding", "buffer"))
        return 6 * multiplied + sum(block.flops_per_token(self.hidden_size, seq_len) for block in self.blocks)
