import math
import random
from collections import Counter

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_wsd_schedule

from lehr.config import Plan, run_from_mapping
from lehr.config.mix import Mix


def rates(space, steps, **lr):
    space.write(phases=[{"steps": steps, "seq_len": 32, "lr": {"peak": 1} | lr}])
    return space.json("plan", "run.yaml", "--rates")["lr"]


@pytest.mark.parametrize(
    ("lr", "expected"),
    [
        ({"warmup": 2, "decay": "none"}, [0.5, 1, 1, 1, 1, 1]),
        ({"warmup": "20%", "decay": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup": 2, "decay": "linear", "decay_span": "50%", "final": 0.2}, [0.5, 1, 1, 1, 1, 0.6]),
        ({"warmup": 2, "decay_span": 1.0}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup": 2, "decay": "cosine"}, [0.5, 1, 1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5]),
        ({"warmup": 2, "decay": "1-sqrt"}, [0.5, 1, 1, 0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
        ({"warmup": 0, "decay_start": 1, "decay_span": 2, "final": 0.5}, [1, 1, 0.75, 0.5, 0.5, 0.5]),
    ],
)
def test_schedules(space, lr, expected):
    assert rates(space, 6, **lr) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("lr", "theirs"),
    [
        ({"decay": "cosine"}, lambda optimizer: get_cosine_schedule_with_warmup(optimizer, 7, 50)),
        (
            {"decay": "1-sqrt", "decay_span": 20},
            lambda optimizer: get_wsd_schedule(optimizer, 7, 20, num_training_steps=50, decay_type="1-sqrt"),
        ),
    ],
)
def test_schedules_of_transformers_convert_exactly(space, lr, theirs):
    schedule = theirs(torch.optim.SGD([torch.zeros(1)], lr=1)).lr_lambdas[0]
    assert rates(space, 50, warmup=7, start_at_zero=True, **lr) == pytest.approx(
        list(map(schedule, range(50)))
    )


def test_no_step_has_rate_zero_by_default(space):
    for steps in (1, 2, 3, 10, 101):
        values = rates(space, steps)
        assert min(values) > 0
        assert max(values) == 1


def test_shares_round_as_decimals(space):
    assert rates(space, 700, warmup="1%", decay="none").index(1) == 6  # 0.01 * 700 is above 7 in floats


def test_an_overall_schedule_spans_the_phases(space):
    lr = {"peak": 1, "warmup": 2, "decay": "linear"}
    space.write(lr=lr, phases=[{"steps": 3, "seq_len": 32}, {"steps": 3, "seq_len": 64}])
    assert space.json("plan", "run.yaml", "--rates")["lr"] == rates(space, 6, **lr)


def test_the_smallest_budget_counts_and_rounds_down(space):
    assert space.json("plan", "run.yaml", "phases.0.tokens=700")["steps"] == 5
    assert space.json("plan", "run.yaml", "phases.0.tokens=1M")["steps"] == 8
    plan = space.json("plan", "run.yaml", "phases.0.steps=", "phases.0.epochs=2", "eval=off")
    tokens = plan["sources"]["data"]["tokens"] + 400
    assert plan["steps"] == 2 * math.ceil(tokens / 32) // 4
    assert "phases.0.tokens: this is less than one step" in space.refusal("phases.0.tokens=100")


def test_a_mix_adds_up_only_grows_and_keeps_its_shares():
    rng = random.Random(0)
    for _ in range(40):
        weights = {f"s{n}": round(rng.random() ** 4, 6) + 1e-6 for n in range(rng.randint(1, 12))}
        mix, start = Mix(weights), rng.choice([0, 10**13])
        before = mix.counts(start)
        for rows in range(start + 1, start + 100):
            counts = mix.counts(rows)
            assert sum(counts.values()) == rows
            assert all(counts[name] >= before[name] for name in counts)
            assert all(abs(counts[name] - rows * share) <= 2.01 for name, share in mix.shares.items())
            before = counts


def test_a_tiny_weight_is_not_rounded_away():
    assert Mix({"big": 1.0, "tiny": 1e-9}).counts(10**10)["tiny"] == 10


def test_sources_carry_on_across_phases_without_gap_or_overlap():
    rng = random.Random(1)
    for _ in range(20):
        phases = [
            {
                "steps": rng.randint(1, 9),
                "seq_len": (seq_len := rng.choice([3, 8, 16])),
                "tokens_per_step": seq_len * rng.randint(1, 5),
                "mix": {name: rng.randint(1, 9) for name in rng.sample("abc", rng.randint(1, 3))},
            }
            for _ in range(4)
        ]
        plan = Plan(run_from_mapping({"sources": dict.fromkeys("abc", "x"), "phases": phases, "lr": 1}))
        position = Counter()
        for step in range(1, plan.steps + 1):
            for row in plan.rows(step):
                assert row.start == position[row.source]
                position[row.source] += plan.phase(step).seq_len
            assert (plan.taken(step), plan.tokens(step)) == (position, position.total())
