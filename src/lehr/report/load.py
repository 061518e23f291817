"""The load on the experts, as the lines of metrics.jsonl have it."""

from collections.abc import Mapping, Sequence

from lehr.report.metrics import Metrics

Loads = Mapping[int, Sequence[int]]  # by layer: the tokens that each expert got in a step

IDLE_BELOW = 0.1  # of the mean load
COUNTS_A_STEP = 64  # that the file gains on average, however many experts there are


def figures(loads: Loads, step: int, ends_phase: bool) -> Metrics:
    experts = sum(map(len, loads.values()))
    line: Metrics = {
        "expert_load_max": max(max(over_mean(counts)) for counts in loads.values()),
        "expert_idle_share": sum(map(idle_experts, loads.values())) / experts,
    }
    if ends_phase or step % -(-experts // COUNTS_A_STEP) == 0:
        line["expert_loads"] = {str(layer): list(counts) for layer, counts in loads.items()}
    return line


def loads_in(line: Metrics) -> Loads:
    """Nothing where the line has none, or has something else under their name."""
    found = line.get("expert_loads")
    if not isinstance(found, dict):
        return {}
    return {
        int(layer): counts for layer, counts in found.items() if layer.isdecimal() and _are_counts(counts)
    }


def over_mean(counts: Sequence[int]) -> list[float]:
    total = sum(counts)
    return [count * len(counts) / total for count in counts]


def idle_experts(counts: Sequence[int]) -> int:
    return sum(load < IDLE_BELOW for load in over_mean(counts))


def _are_counts(counts: object) -> bool:
    return isinstance(counts, list) and all(type(n) is int and n >= 0 for n in counts) and any(counts)
