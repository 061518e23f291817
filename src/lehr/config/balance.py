"""Which of a model's mixtures a run balances."""

from lehr.config.run import Run
from lehr.config.trainable import all_matching, all_parameters, trainable
from lehr.spec.model import ModelSpec


def balanced_layers(run: Run, spec: ModelSpec) -> frozenset[int]:
    """Those whose router is trained, so that a frozen model routes as it did. `freeze` may name a bias."""
    if not spec.mixtures:
        return frozenset()
    trained = trainable(run, spec)
    frozen = all_matching(all_parameters(run, spec), run.freeze, "freeze")
    return frozenset(
        layer
        for layer, mixture in spec.mixtures.items()
        if (mixture.balance_rate if mixture.balance == "bias" else mixture.balance_weight)
        and f"blocks.{layer}.ffn.router.weight" in trained
        and f"blocks.{layer}.ffn.balance_bias" not in frozen
    )
