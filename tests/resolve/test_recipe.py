"""A new model's learning rates and its tables' decay follow the length of its run."""

import pytest

NAMES = ("blocks.0.ffn.up", "blocks.0.ffn.down", "embedding", "head", "norm")


def planned(space, column, steps, *overrides):
    arguments = (f"phases.0.steps={steps}", "model.tie_embeddings=false", *overrides, "--parameters")
    rows = space.json("plan", "run.yaml", *arguments)["parameter_settings"]
    table = {row["parameter"].removesuffix(".weight"): row[column] for row in rows}
    return [table[name] for name in NAMES]


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ((1, 300), [50, 3, 10, 13, 4]),
        ((548,), [33, 1.9, 12, 10, 4]),  # the geometric mean
        ((1000, 50_000), [22, 1.2, 14, 8, 4]),
    ],
)
def test_multiples_go_from_a_short_runs_to_a_long_ones(space, lengths, expected):
    space.write()
    for steps in lengths:
        assert planned(space, "multiple", steps) == expected


@pytest.mark.parametrize(
    ("steps", "overrides", "expected"),
    [
        (300, [], [0.1, 0.1, 0.1, 0.1, 0]),
        (1000, [], [0.1, 0.1, 0.01, 0.01, 0]),
        (1000, ["optimizer.weight_decay=0.2"], [0.2, 0.2, 0.2, 0.2, 0]),
        (1000, ["optimizer=adamw"], [0.1, 0.1, 0.1, 0.1, 0]),
        (1000, ["optimizer.no_decay=[head.*]"], [0.1, 0.1, 0.01, 0, 0.1]),
        (5, ["optimizer={table_decay: 0, rules: [{match: head.*, weight_decay: 1}]}"], [0.1, 0.1, 0, 1, 0]),
    ],
)
def test_tables_decay_less_in_a_long_run_unless_a_decay_is_given(space, steps, overrides, expected):
    space.write(lr=1e-3)
    assert planned(space, "weight_decay", steps, *overrides) == expected


def test_a_run_that_is_lengthened_keeps_its_recipe(space):
    space.write(lr=1e-3)
    space.json("train", "run.yaml", "phases.0.steps=2", "model.tie_embeddings=false")
    assert planned(space, "multiple", 2000) == [50, 3, 10, 13, 4]
    assert planned(space, "weight_decay", 2000) == [0.1, 0.1, 0.1, 0.1, 0]


def test_a_long_run_resumes_with_its_tables_decay(space):
    space.write(lr=1e-3)
    space.train("phases.0.steps=1000", "model.tie_embeddings=false", "--stop-after", 1)
    assert planned(space, "weight_decay", 5000) == [0.1, 0.1, 0.01, 0.01, 0]
