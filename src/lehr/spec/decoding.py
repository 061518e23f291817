"""How much generation takes on at once. It follows from the model alone, so that answers repeat."""

from dataclasses import dataclass

from lehr.spec.attention import AttentionSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.general import GeneralSpec
from lehr.spec.mamba import MambaSpec
from lehr.spec.model import ModelSpec
from lehr.spec.module import ModuleSpec

MOST_ROWS = 128
SMALLEST_BUDGET = 2**30  # bytes of cache; a larger model gets one for each parameter
MOST_COPIED = 2**31  # bytes of weights that are copied only to be read faster
READ_TOKENS = 1024  # of prompts in one pass, unless one is longer


def has_pool(spec: ModelSpec) -> bool:
    """Whether lehr knows what each mixer keeps, so that rows of any length can come and go."""
    known = (AttentionSpec, MambaSpec, DeltaNetSpec)
    return not isinstance(spec, ModuleSpec) and all(isinstance(block.mixer, known) for block in spec.cycle)


def copies_all_weights(spec: ModelSpec, itemsize: int) -> bool:
    """Else only those that are held wider than the products' type are copied, to that type."""
    return spec.parameter_count * itemsize <= MOST_COPIED


@dataclass(frozen=True)
class DecodingRoom:
    token_bytes: int  # of the cache
    row_bytes: int  # of the recurrent mixers' states, before and after a token
    budget: int  # for each of the two

    @classmethod
    def of(cls, spec: ModelSpec, itemsize: int) -> "DecodingRoom":
        width = spec.hidden_size
        mixers = [block.mixer for block in spec.blocks]
        if has_pool(spec):
            channels = sum(2 * mixer.kv_heads * mixer.head_dim for mixer in spec.attentions)
            token_bytes = itemsize * channels
        else:  # as much as attention would keep
            token_bytes = itemsize * 2 * width * spec.layers
        if isinstance(spec, ModuleSpec) and not (isinstance(spec, GeneralSpec) and spec.fuses_head):
            token_bytes += 4 * spec.vocab_size  # it may give logits for every token
        states = sum(_state_size(mixer, width) for mixer in mixers)
        return cls(token_bytes, 2 * 4 * states, max(SMALLEST_BUDGET, spec.parameter_count))

    @property
    def rows(self) -> int:
        return max(1, min(MOST_ROWS, self.budget // max(1, self.row_bytes)))

    @property
    def tokens(self) -> int:
        """A single row may have more."""
        return self.budget // max(1, self.token_bytes)


def _state_size(mixer: object, width: int) -> int:
    if isinstance(mixer, MambaSpec):
        return mixer.expand * width * (mixer.state_size + mixer.conv_size)
    if isinstance(mixer, DeltaNetSpec):
        convolved = 2 * mixer.key_heads * mixer.key_dim + mixer.value_heads * mixer.value_dim
        return mixer.value_heads * mixer.key_dim * mixer.value_dim + convolved * mixer.conv_size
    return 0
