"""How a token is drawn from logits, and how many may be."""

from dataclasses import dataclass

from lehr.errors import Refusal
from lehr.spec.model import ModelSpec


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


def most_tokens(spec: ModelSpec, prompt_length: int, sampling: Sampling) -> int:
    """An answer ends with the last of a model's learned positions."""
    positions = spec.position_table or prompt_length + sampling.max_tokens
    if prompt_length > positions:
        raise Refusal(
            f"The prompt has {prompt_length:,} tokens, and the model {positions:,} positions. Shorten it."
        )
    return min(sampling.max_tokens, positions - prompt_length + 1)


class NotFinite(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is not finite: its weights are damaged or have diverged. "
            "Take an earlier checkpoint."
        )
