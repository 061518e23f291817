"""The losses of preferences on rows that are made by hand, and how such rows are cut into micro-batches."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lehr.config.mesh import TIMEOUT, Mesh
from lehr.config.run import Kernels
from lehr.data.answer_rows import answer_rows, mismatched
from lehr.engine.micro_batches import parts_of
from lehr.engine.setup import Execution
from lehr.kernels import head_loss
from lehr.kernels.head_loss import cross_entropy
from lehr.model.prefixes import PrefixTree
from lehr.objectives.head import Head, HeadKernels
from lehr.objectives.pairs import Dpo, Orpo
from lehr.values import IGNORED, TokenCount
from tests.support.tensors import assert_twins


def rows_of(prompts, answers, samples, width=16):
    return replace(answer_rows(prompts, answers, width, 0), given={"sample": np.array(samples)})


def scored(objective, batch, **columns):
    given = objective.with_targets(batch).given
    rows = {name: np.array(values, np.float32) for name, values in columns.items()}
    return objective.means({name: x for name, x in given.items() if x.ndim == 1} | rows)


PAIR = rows_of([[1, 2, 3]] * 2, [[4, 5], [6]], [1, 1])


def test_label_smoothing_is_the_loss_of_a_pair_that_may_be_the_wrong_way_round():
    found = scored(Dpo(0.5, "sigmoid", 0.2, 0.0), PAIR, log_probabilities=[-3, -6], reference=[-4, -5])
    assert found["loss"] == pytest.approx(0.8 * math.log1p(math.exp(-1)) + 0.2 * math.log1p(math.e))


def test_orpo_imitates_the_chosen_answers_with_or_without_their_prompts():
    labels = Orpo(0.1, learn_prompts=True).with_targets(PAIR).labels[:, :5]
    assert labels.tolist() == [[2, 3, 4, 5, IGNORED], [IGNORED, IGNORED, 6, IGNORED, IGNORED]]
    assert scored(Orpo(0.1, True), PAIR, log_probabilities=[-3, -6], of_prompts=[-7, 0])["sft_loss"] == 2.5
    assert scored(Orpo(0.1, False), PAIR, log_probabilities=[-3, -6])["sft_loss"] == 1.5


def test_orpo_has_a_loss_for_answers_that_are_certain():
    assert scored(Orpo(1.0, False), PAIR, log_probabilities=[0, 0])["loss"] == pytest.approx(math.log(2))


def test_a_mismatched_row_has_another_samples_answer_as_far_as_it_fits():
    def answers(batch):
        return [row[row != IGNORED].tolist() for row in batch.labels]

    single = rows_of([[1], [2, 2, 2], [3]], [[4, 4, 4], [5], [6, 6]], [1, 2, 3])
    assert answers(mismatched(single, 4, 0)) == [[6, 6], [4, 4], [5]]
    assert mismatched(single, 4, 0).input_ids.tolist() == [[1, 6, 0, 0], [2, 2, 2, 4], [3, 0, 0, 0]]
    pairs = rows_of([[1], [1], [2], [2]], [[3], [4], [5], [6]], [1, 1, 2, 2])
    assert answers(mismatched(pairs, 4, 0)) == [[5], [6], [3], [4]]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_a_frozen_head_gives_each_tokens_gradient_in_one_pass(monkeypatch, device_type):
    products = []
    times = head_loss.times
    monkeypatch.setattr(head_loss, "times", lambda *x, **options: products.append(1) or times(*x, **options))
    labels = torch.randint(41, (3, 20)).where(torch.rand(3, 20) < 0.5, IGNORED)
    table = torch.randn(41, 8)
    head = Head(table, None, HeadKernels.of(device_type, torch.float32), scale=0.5)
    assert_twins(
        lambda hidden: head.token_losses(hidden, labels).sum(1).square(),
        lambda hidden: cross_entropy(0.5 * F.linear(hidden, table), labels).sum(1).square(),
        [torch.randn(3, 20, 8)],
    )
    assert len(products) == 2


def uneven_pairs():
    rng = np.random.default_rng(0)
    prompts = [[7] * 20 + rng.integers(9, size=rng.integers(1, 30)).tolist() for _ in range(12)]
    answers = [rng.integers(9, size=200 if row == 5 else rng.integers(1, 40)) for row in range(24)]
    return rows_of([prompt for prompt in prompts for _ in range(2)], answers, np.arange(24) // 2, width=256)


def execution(**kernels):
    return Execution(
        "cpu", "fp32", False, TokenCount(512), "none", Kernels(**kernels), Mesh(), TIMEOUT, False
    )


def test_the_micro_batches_of_a_tree_are_filled_with_tokens():
    batch = uneven_pairs()
    (part,) = parts_of(batch, execution(prefixes="shared"), together=2)
    size = part.micro_batch_rows
    ids, labels = (torch.from_numpy(x).split(size) for x in (batch.input_ids, batch.labels))
    trees = [len(PrefixTree.of(x, None, y).ends) for x, y in zip(ids, labels, strict=True)]
    assert size % 2 == 0 and size > 512 // 256
    assert 256 < max(trees) <= 512


def test_without_a_tree_short_pairs_get_narrow_rows_and_keep_their_targets():
    batch = uneven_pairs()
    parts = parts_of(batch, execution(), together=2)
    assert sorted(row for part in parts for row in part.rows) == list(range(24))
    assert sum(part.batch.supervised for part in parts) == batch.supervised
    assert sum(part.batch.labels.size for part in parts) < 0.4 * batch.labels.size
    for part in parts:
        samples = part.batch.given["sample"]
        assert (samples[::2] == samples[1::2]).all() and part.micro_batch_rows % 2 == 0
        assert part.micro_batch_rows * part.batch.labels.shape[1] <= 512
