"""A block as the run file has it: flat keys, any of which may be left open."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal

from lehr.spec.attention import AttentionSpec, RopeScaling
from lehr.spec.block import BlockSpec, MixerSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import Activation, FeedForwardSpec
from lehr.spec.norm import NormKind, NormSpec
from lehr.values import BelowOne, Positive, Share, whole_number

MAX_SIZE, MAX_SMALL_SIZE = 2**24, 1024

Size = Annotated[int, whole_number(1, MAX_SIZE)]
SizeOrZero = Annotated[int, whole_number(0, MAX_SIZE)]
SmallSize = Annotated[int, whole_number(1, MAX_SMALL_SIZE)]

# The run file's key → the field of the part that it sets.
_ATTENTION = {key: key for key in ("heads", "kv_heads", "head_dim", "qk_norm", "window", "causal")} | {
    "attention_bias": "bias",
    "attention_out_bias": "out_bias",
    "attention_dropout": "dropout",
    "attention_gate": "gate",
}
_ROPE = {key: key for key in ("rope_base", "rope_scaling", "rope_share")}
_MAMBA = {key: key for key in ("state_size", "conv_size", "expand", "dt_rank")} | {"mamba_norms": "norms"}
_DELTANET = {key: key for key in ("key_heads", "value_heads", "key_dim", "value_dim", "conv_size")}
_FFN = {"activation": "activation", "gated": "gated", "ffn_bias": "bias", "ffn_dropout": "dropout"}
_NORM = {"norm": "kind", "norm_eps": "eps"}
_BLOCK = {key: key for key in ("residual", "dropout")}
# Written out only where they differ from these values, as stored runs may not have them at all.
_UNSTATED = {"attention_gate": False, "rope_share": 1.0}


@dataclass(frozen=True)
class Block:
    shorthand: ClassVar[str] = "mixer"

    heads: Size | None = None  # of attention
    kv_heads: Size | None = None  # of keys and values; by default as many
    head_dim: Size | None = None  # by default the width / heads
    ffn_size: SizeOrZero | None = None  # the inner width; 0 for no feed-forward part
    qk_norm: bool | None = None  # a norm on each query and key
    rope_base: Positive | None = None  # the base of RoPE's frequencies
    norm_eps: Positive | None = None  # the norms' epsilon
    mixer: Literal["attention", "mamba", "deltanet"] | None = None  # what looks across positions
    positions: Literal["rope", "none"] | None = None  # attention's
    rope_scaling: RopeScaling | None = None  # for rows longer than the model was made for
    window: SizeOrZero | None = None  # the tokens that a query sees; 0 for all
    causal: bool | None = None  # without it, the model sees its targets
    attention_bias: bool | None = None  # on queries, keys and values
    attention_out_bias: bool | None = None  # by default as attention_bias
    attention_dropout: BelowOne | None = None  # on the attention weights
    state_size: SmallSize | None = None  # Mamba's, for each channel
    conv_size: SmallSize | None = None  # taps of a recurrent mixer's convolution
    expand: SmallSize | None = None  # Mamba's channels / the width
    dt_rank: Size | None = None  # of Mamba's time step
    mamba_norms: bool | None = None  # norms on the scan's inputs, as in Jamba
    activation: Activation | None = None  # of the feed-forward part
    gated: bool | None = None  # whether that part has a gate
    ffn_bias: bool | None = None  # biases in that part
    ffn_dropout: BelowOne | None = None  # within that part
    norm: NormKind | None = None  # the gain of `rms_offset` is 1 + weight
    norm_position: Literal["pre", "post"] | None = None  # before or after each part
    residual: bool | None = None  # each part adds to its input
    dropout: BelowOne | None = None  # on each part's output
    # By keyword only, so that the other keys keep their places as arguments.
    _: KW_ONLY
    attention_gate: bool | None = None  # a sigmoid of the input scales the heads' output
    rope_share: Share | None = None  # of a head's channels that RoPE turns
    key_heads: Size | None = None  # DeltaNet's
    value_heads: Size | None = None  # DeltaNet's; a key head serves several
    key_dim: SmallSize | None = None  # of one of DeltaNet's heads
    value_dim: SmallSize | None = None  # likewise

    @property
    def block_keys(self) -> dict[str, Any]:
        """Those that are set."""
        return {key: value for key in BLOCK_KEYS if (value := getattr(self, key)) is not None}


BLOCK_KEYS = tuple(field.name for field in fields(Block))


def block_spec(keys: dict[str, Any], width: int) -> BlockSpec:
    """Fills in what is left open."""

    def given(names: dict[str, str]) -> dict[str, Any]:
        return {name: keys[key] for key, name in names.items() if key in keys}

    mixer: MixerSpec
    if keys.get("mixer") == "mamba":
        mixer = replace(MambaSpec(dt_rank=-(-width // 16)), **given(_MAMBA))
    elif keys.get("mixer") == "deltanet":
        size = keys.get("key_dim") or min(width, 128 if width >= 1024 else 64)
        heads = keys.get("key_heads") or keys.get("value_heads") or max(1, width // size)
        mixer = replace(DeltaNetSpec(heads, heads, size, size), **given(_DELTANET))
    else:
        fitting = (n for n in range(width // keys.get("head_dim", 64), 1, -1) if width % (2 * n) == 0)
        heads = keys.get("heads") or next(fitting, 1)
        mixer = AttentionSpec(heads, heads, width // heads, out_bias=keys.get("attention_bias", False))
        mixer = replace(mixer, **given(_ATTENTION))
        rope: dict[str, Any] = {"rope_base": None} if keys.get("positions") == "none" else given(_ROPE)
        mixer = replace(mixer, window=mixer.window or None, **rope)
    ffn_size = keys.get("ffn_size", -(-8 * width // 192) * 64)  # 8/3 of the width, in multiples of 64
    ffn = FeedForwardSpec(ffn_size, **given(_FFN)) if ffn_size else None
    post_norm = keys.get("norm_position") == "post"
    return BlockSpec(mixer, ffn, NormSpec(**given(_NORM)), post_norm, **given(_BLOCK))


def keys_of(block: BlockSpec) -> dict[str, Any]:
    """Every key that has an effect on this block, with its value."""

    def read(part: Any, names: dict[str, str]) -> dict[str, Any]:
        return {key: getattr(part, name) for key, name in names.items()}

    mixer, ffn = block.mixer, block.ffn
    keys: dict[str, Any] = {"mixer": mixer.kind}
    if isinstance(mixer, MambaSpec):
        keys |= read(mixer, _MAMBA)
    elif isinstance(mixer, DeltaNetSpec):
        keys |= read(mixer, _DELTANET)
    else:
        keys |= read(mixer, _ATTENTION) | {"window": mixer.window or 0}
        keys |= {"positions": "rope"} | read(mixer, _ROPE) if mixer.rope_base else {"positions": "none"}
    keys |= {"ffn_size": ffn.size} | read(ffn, _FFN) if ffn else {"ffn_size": 0}
    keys |= read(block.norm, _NORM) | {"norm_position": "post" if block.post_norm else "pre"}
    return keys | read(block, _BLOCK)


def stated_keys(block: BlockSpec) -> dict[str, Any]:
    return {key: value for key, value in keys_of(block).items() if _UNSTATED.get(key, ...) != value}
