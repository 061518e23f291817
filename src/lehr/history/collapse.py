"""Tells from a run's metrics that a mixture has collapsed: it sends its tokens to a few experts for good.

Healthy runs do so too in their first steps, while all hidden states are alike. So the warm-up does not count,
and a layer that is balanced is given longer.
"""

from pathlib import Path

from lehr.config import ModelSpec, Plan, Run
from lehr.config.balance import balanced_layers
from lehr.report import metrics
from lehr.report.load import idle_experts, loads_in
from lehr.report.metrics import Metrics

# The idle share of the experts that a token passes over → the steps in a row with more, that make a collapse.
PATIENCE = {0.5: 50, 0.9: 10}
LONGER_IF_BALANCED = 10
LEAST_MEAN_LOAD = 4  # with fewer tokens, chance alone leaves experts idle
USUAL_REMEDY = 0.01  # for a rate or a weight of 0


class CollapseWatch:
    def __init__(self, run: Run, spec: ModelSpec) -> None:
        self.notice: str | None = None  # while a layer is collapsed
        self._mixtures = spec.mixtures
        self._balanced = balanced_layers(run, spec)
        self._warmup = Plan(run).phases[0].curve.warmup_steps
        self._since: dict[tuple[int, float], int] = {}  # the step from which a layer is above a share

    @classmethod
    def after(cls, path: Path, run: Run, spec: ModelSpec) -> "CollapseWatch":
        """Having seen this file of metrics."""
        watch = cls(run, spec)
        if spec.mixtures:
            for line in metrics.read_steps(path):
                watch.see(line)
        return watch

    def see(self, line: Metrics) -> None:
        step: int = line["step"]
        loads = loads_in(line)
        if loads.keys() != self._mixtures.keys() or "skipped" in line or step <= self._warmup:
            return
        idle = {
            layer: idle_experts(counts)
            for layer, counts in loads.items()
            if sum(counts) >= LEAST_MEAN_LOAD * len(counts)
        }
        self._since = {
            (layer, share): self._since.get((layer, share), step)
            for layer, count in idle.items()
            for share in PATIENCE
            if count > share * (self._mixtures[layer].experts - self._mixtures[layer].active)
        }
        collapsed = {
            layer: since
            for (layer, share), since in self._since.items()
            if step - since + 1 >= PATIENCE[share] * (LONGER_IF_BALANCED if layer in self._balanced else 1)
        }
        self.notice = self._describe(collapsed, idle, step) if collapsed else None

    def _describe(self, collapsed: dict[int, int], idle: dict[int, int], step: int) -> str:
        worst = max(collapsed, key=idle.__getitem__)
        others = f" and {len(collapsed) - 1} more" if len(collapsed) > 1 else ""
        return (
            f"The experts' load has collapsed in layer {worst}{others} since step {collapsed[worst]:,}: at "
            f"step {step:,}, {idle[worst]} of its {self._mixtures[worst].experts} experts get next to no "
            f"tokens. Unless the text is all of one kind, {self._remedy(worst)}. That needs another "
            "`output`, which may start from this run's weights."
        )

    def _remedy(self, layer: int) -> str:
        mixture = self._mixtures[layer]
        key = "balance_rate" if mixture.balance == "bias" else "balance_weight"
        strength = getattr(mixture, key)
        if not strength:
            return f"raise `model.{key}` from 0 to {USUAL_REMEDY}"
        if layer not in self._balanced:
            return "train its router and bias, as nothing balances what `freeze` or `lora` has frozen"
        return f"raise `model.{key}` from {strength:g}, or lower `optimizer.multiples.router`"
