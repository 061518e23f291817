"""A mixture of experts: a router sends each token to a few of many feed-forward layers. None is dropped."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from lehr.errors import Refusal
from lehr.spec.layer import (
    FeedForwardLayerSpec,
    Keys,
    NestedPart,
    Parts,
    Surroundings,
    Traffic,
    Workload,
    fields_from,
    keys_from,
)
from lehr.spec.mlp import Activation, FeedForwardSpec
from lehr.spec.parameters import ZEROS, Parameter, normal

Router = Literal["sigmoid", "softmax"]
Balance = Literal["bias", "loss"]

USUAL_ACTIVE = 2
SIZE_MULTIPLE = 8  # grouped products need rows of whole 16 bytes

_KEYS = {
    "experts": "experts",
    "active_experts": "active",
    "expert_size": "size",
    "activation": "activation",
    "gated": "gated",
    "shared_expert_size": "shared_size",
    "router": "router",
    "router_norm": "normalises",
    "router_scale": "scale",
    "balance": "balance",
}
_SHARED_KEYS = {"shared_expert_gate": "shared_gate"}
_BALANCE_KEYS = {"bias": {"balance_rate": "balance_rate"}, "loss": {"balance_weight": "balance_weight"}}


@dataclass(frozen=True)
class ExpertsSpec(FeedForwardLayerSpec):
    kind = "mlp"  # with `experts`

    size: int  # of one routed expert
    experts: int
    active: int
    activation: Activation = "silu"
    gated: bool = True
    shared_size: int = 0  # of the expert that every token goes through
    shared_gate: bool = False  # a sigmoid of the input scales that expert's output
    router: Router = "sigmoid"
    normalises: bool = True  # the chosen experts' weights, to a sum of 1
    scale: float = 1.0  # on those weights
    balance: Balance = "bias"
    balance_rate: float = 0.001
    balance_weight: float = 0.01

    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        """By default a token meets as many weights as in the dense layer."""
        active = keys.get("active_experts", min(USUAL_ACTIVE, keys["experts"]))
        size = -(-keys["ffn_size"] // (active * SIZE_MULTIPLE)) * SIZE_MULTIPLE
        balance: Balance = "loss" if keys.get("router") == "softmax" else "bias"
        # A single score would be scaled to 1, which leaves the router without a gradient.
        normalises = active > 1 or keys["experts"] == 1
        usual = cls(size, keys["experts"], active, normalises=normalises, balance=balance)
        spec = replace(usual, **fields_from(keys, _KEYS))
        return replace(spec, **fields_from(keys, spec._further_keys))

    @property
    def _further_keys(self) -> dict[str, str]:
        """Those that have an effect only beside others."""
        return _BALANCE_KEYS[self.balance] | (_SHARED_KEYS if self.shared_size else {})

    def stated(self) -> dict[str, Any]:
        return keys_from(self, _KEYS | self._further_keys)

    def check(self, width: int) -> None:
        if self.active > self.experts:
            raise Refusal(
                f"{self.active} are more than the {self.experts} experts. Lower it.", "active_experts"
            )

    @property
    def expert(self) -> FeedForwardSpec:
        return FeedForwardSpec(self.size, self.activation, self.gated)

    @property
    def shared(self) -> FeedForwardSpec | None:
        return replace(self.expert, size=self.shared_size) if self.shared_size else None

    def parts(self, around: Surroundings) -> Parts:
        width = around.width
        matrices = self.expert.parameters(around)
        stacks: Parts = {name: self._stacked(matrix) for name, matrix in matrices.items()}
        parts: Parts = {
            "router": NestedPart({"weight": Parameter((self.experts, width), "router", normal(width))}),
            "experts": NestedPart(stacks),
        }
        if self.balance == "bias":
            parts["balance_bias"] = Parameter(
                (self.experts,), "buffer", ZEROS, is_trainable=False, exact_type="float32"
            )
        if self.shared:
            parts["shared"] = NestedPart(self.shared.parts(around))
        if self.shared_gate:
            parts["shared_gate"] = NestedPart({"weight": Parameter((1, width), "router", normal(width))})
        return parts

    def _stacked(self, matrix: Parameter) -> Parameter:
        shape = (self.experts, *matrix.shape)
        return replace(matrix, shape=shape, split=None, active_experts=self.active, is_joinable=False)

    def activation_bytes(self, width: int, workload: Workload) -> float:
        routed = self.active * (self.expert.activation_bytes(width, workload) + 2 * workload.itemsize * width)
        shared = self.shared.activation_bytes(width, workload) if self.shared else 0
        return routed + shared + 8 * self.experts

    def traffic(self, width: int, tensor: int, context: int) -> Traffic:
        return self.shared.traffic(width, tensor, context) if self.shared else Traffic()
