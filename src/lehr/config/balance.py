"""Which of a model's mixtures a run balances."""

from lehr.config.run import Run
from lehr.config.trainable import all_parameters, matching, trainable
from lehr.spec.model import ModelSpec


def balanced_layers(run: Run, spec: ModelSpec) -> frozenset[int]:
    """Those whose router is trained, so that a frozen model routes as it did. `freeze` may name a bias."""
    if not spec.mixtures:
        return frozenset()
    trained = trainable(run, spec)
    names = all_parameters(run, spec)
    frozen = {name for pattern in run.freeze for name in matching(names, pattern, "freeze")}
    return frozenset(
        layer
        for layer, mixture in spec.mixtures.items()
        if (mixture.balance_rate if mixture.balance == "bias" else mixture.balance_weight)
        and f"blocks.{layer}.ffn.router.weight" in trained
        and f"blocks.{layer}.ffn.balance_bias" not in frozen
    )
