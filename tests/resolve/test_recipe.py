"""A new model's learning rates follow the length of its run."""

import pytest


def multiples(space, steps):
    arguments = (f"phases.0.steps={steps}", "model.tie_embeddings=false", "--parameters")
    rows = space.json("plan", "run.yaml", *arguments)["parameter_settings"]
    table = {row["parameter"].removesuffix(".weight"): row["multiple"] for row in rows}
    return [table[name] for name in ("blocks.0.ffn.up", "blocks.0.ffn.down", "embedding", "head", "norm")]


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ((1, 300), [50, 3, 10, 13, 4]),
        ((548,), [37, 2, 13, 11, 4.5]),  # the geometric mean
        ((1000, 50_000), [28, 1.4, 18, 10, 5]),
    ],
)
def test_multiples_go_from_a_short_runs_to_a_long_ones(space, lengths, expected):
    space.write()
    for steps in lengths:
        assert multiples(space, steps) == expected


def test_a_run_that_is_lengthened_keeps_its_multiples(space):
    space.write()
    space.json("train", "run.yaml", "phases.0.steps=2", "model.tie_embeddings=false")
    assert multiples(space, 2000) == [50, 3, 10, 13, 4]
