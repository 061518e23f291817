"""A block as the run file has it: flat keys, any of which may be left open."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

from lehr.spec.block import FEED_FORWARDS, MIXERS, BlockSpec, NormPosition
from lehr.spec.experts import Balance, Router
from lehr.spec.mlp import Activation
from lehr.spec.norm import NormKind
from lehr.spec.rope import RopeScaling
from lehr.values import BelowOne, CodeName, NonNegative, Option, Positive, Share, whole_number

MAX_SIZE = 2**24
MAX_SMALL_SIZE = 1024
MAX_EXPERTS = 16_384

Size = Annotated[int, whole_number(1, MAX_SIZE)]
SizeOrZero = Annotated[int, whole_number(0, MAX_SIZE)]
SmallSize = Annotated[int, whole_number(1, MAX_SMALL_SIZE)]
ExpertCount = Annotated[int, whole_number(0, MAX_EXPERTS)]
MixerName = Annotated[str, CodeName(tuple(MIXERS))]
FeedForwardName = Annotated[str, CodeName(tuple(FEED_FORWARDS))]

# Written out only where they differ from these values, as stored runs may not have them at all.
_UNSTATED = {
    "attention_gate": False,
    "rope_share": 1.0,
    "ffn": "mlp",
    "mixer_options": {},
    "ffn_options": {},
    "experts": 0,
    "qk_norm_across_heads": False,
    "attention_scale": None,
    "attention_cap": 0,
    "residual_scale": 1,
}


@dataclass(frozen=True)
class Block:
    shorthand: ClassVar[str] = "mixer"

    heads: Size | None = None  # the number of attention heads
    kv_heads: Size | None = None  # attention's key and value heads (GQA); by default as many as `heads`
    head_dim: Size | None = None  # the size of an attention head; by default hidden_size / heads
    ffn_size: SizeOrZero | None = None  # the feed-forward layer's inner width; 0 for a block without one
    qk_norm: bool | None = None  # whether attention has a norm on each query and key
    rope_base: Positive | None = None  # the base (theta) of RoPE's frequencies
    norm_eps: Positive | None = None  # the epsilon of the block's norms
    mixer: MixerName | None = None  # the layer that looks across positions; by default attention
    positions: Literal["rope", "none"] | None = None  # whether attention has rotary positions (RoPE)
    rope_scaling: RopeScaling | None = None  # stretches RoPE, for rows longer than the model was made for
    window: SizeOrZero | None = None  # sliding-window attention: the tokens that a query sees; 0 for all
    causal: bool | None = None  # whether attention sees only earlier tokens; if not, it sees its targets
    attention_bias: bool | None = None  # biases on attention's queries, keys and values
    attention_out_bias: bool | None = None  # a bias on attention's output; by default as `attention_bias`
    attention_dropout: BelowOne | None = None  # dropout on the attention weights
    state_size: SmallSize | None = None  # the size of Mamba's state, for each channel
    conv_size: SmallSize | None = None  # taps of the convolution in Mamba and DeltaNet
    expand: SmallSize | None = None  # Mamba's channels, as a multiple of hidden_size
    dt_rank: Size | None = None  # the rank of the projection that gives Mamba's time step
    mamba_norms: bool | None = None  # norms on the inputs of Mamba's scan, as in Jamba
    activation: Activation | None = None  # the feed-forward layer's activation function
    gated: bool | None = None  # whether the feed-forward layer has a gate, as in SwiGLU
    ffn_bias: bool | None = None  # biases in the feed-forward layer
    ffn_dropout: BelowOne | None = None  # dropout within the feed-forward layer
    norm: NormKind | None = None  # the kind of the block's norms; the gain of `rms_offset` is 1 + weight
    # Where a layer's norm is: `pre` on its input, `post` on the sum, `output` on its output (OLMo 2), or
    # `sandwich` on both its input and its output (Gemma).
    norm_position: NormPosition | None = None
    residual: bool | None = None  # whether the mixer and the feed-forward layer add to their input
    dropout: BelowOne | None = None  # dropout on the output of the mixer and of the feed-forward layer
    # By keyword only, so that the other keys keep their places as arguments.
    _: KW_ONLY
    attention_gate: bool | None = None  # whether a sigmoid of the input scales the attention heads' output
    rope_share: Share | None = None  # the share of an attention head's channels that RoPE turns
    key_heads: Size | None = None  # the number of DeltaNet's query and key heads
    value_heads: Size | None = None  # the number of DeltaNet's value heads; a key head may serve several
    key_dim: SmallSize | None = None  # the size of one of DeltaNet's query and key heads
    value_dim: SmallSize | None = None  # the size of one of DeltaNet's value heads
    mixer_options: dict[str, Option] | None = None  # further arguments for a plugin's mixer
    ffn: FeedForwardName | None = None  # the kind of feed-forward layer; lehr also has `squared_relu`
    ffn_options: dict[str, Option] | None = None  # further arguments for a plugin's feed-forward layer
    experts: ExpertCount | None = None  # makes the feed-forward layer a mixture of so many experts (MoE)
    active_experts: SmallSize | None = None  # the experts that each token is routed to (top-k); by default 2
    expert_size: Size | None = None  # a routed expert's inner width; by default ffn_size / active_experts
    shared_expert_size: SizeOrZero | None = None  # the inner width of an expert that all tokens go through
    shared_expert_gate: bool | None = None  # whether a sigmoid of the input scales the shared expert's output
    router: Router | None = None  # what makes the experts' scores of the router's logits; by default sigmoid
    router_norm: bool | None = None  # whether the scores of a token's experts are scaled to a sum of 1
    router_scale: Positive | None = None  # a factor on the routed experts' output
    # What evens the experts' load: a `bias` on their scores, or by default with softmax an auxiliary `loss`.
    balance: Balance | None = None
    balance_rate: BelowOne | None = None  # how far a step moves an expert's bias; by default 0.001
    balance_weight: BelowOne | None = None  # the weight of the auxiliary balance loss; by default 0.01
    qk_norm_across_heads: bool | None = None  # a `qk_norm` that takes all heads together, as in OLMo 2
    attention_scale: Positive | None = None  # a factor on attention's scores; by default 1 / sqrt(head_dim)
    attention_cap: NonNegative | None = None  # a soft cap (tanh) on attention's scores; 0 for none
    residual_scale: Positive | None = None  # a factor on the output of the mixer and the feed-forward layer

    @property
    def block_keys(self) -> dict[str, Any]:
        """Those that are set."""
        values = {key: getattr(self, key) for key in BLOCK_KEYS}
        return {key: value for key, value in values.items() if value is not None}


BLOCK_KEYS = tuple(field.name for field in fields(Block))


def stated_keys(block: BlockSpec) -> dict[str, Any]:
    return {key: value for key, value in block.stated().items() if _UNSTATED.get(key, ...) != value}
