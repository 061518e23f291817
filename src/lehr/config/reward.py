"""The run file's section on how an answer to a task is scored."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from lehr.errors import Refusal
from lehr.values import CodeName, Factor

REWARDS = ("exact", "number", "pattern", "json")
USUAL_MAX_TOKENS = 256  # in an answer


@dataclass(frozen=True)
class Reward:
    shorthand: ClassVar[str] = "name"

    # The reward: `exact`, `number`, `pattern`, `json` or a plugin's function; by default `exact`.
    name: Annotated[str, CodeName(REWARDS)] | None = None
    # Several rewards, each with its factor in their sum, in place of `name`.
    weights: dict[str, Factor] | None = None
    # The regular expression that the reward `pattern` looks for; by default each record's own.
    pattern: str | None = None

    def __post_init__(self) -> None:
        if self.name and self.weights is not None:
            raise Refusal("give either `name` or `weights`, not both.", "weights")
        if self.weights is not None and not any(self.weights.values()):
            raise Refusal("at least one weight must be other than 0.", "weights")
        if self.weights and len(self.parts) < len(self.weights):
            raise Refusal("two names differ only in their case. Remove one.", "weights")
        if self.pattern and "pattern" not in self.parts:
            raise Refusal("has no effect without the reward `pattern`. Name that, or remove it.", "pattern")

    @property
    def parts(self) -> dict[str, float]:
        """Each reward's weight."""
        weights = self.weights or {self.name or "exact": 1.0}
        return {name.lower(): weight for name, weight in weights.items()}

    def key_of(self, name: str) -> str:
        """Within this section."""
        return f"weights.{name}" if self.weights else "name"
