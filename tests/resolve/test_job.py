"""What `resolve` hands on: a job that can be sent, whose stages leave each other as they were."""

import pickle

import numpy as np

import lehr
from lehr.corpus.corpus import open_corpus
from lehr.evaluation import Evaluator
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve
from tests.support.models import TINY


def resolved(*overrides):
    return resolve(lehr.load_run("run.yaml", *overrides), Inputs("read"))


def test_a_job_travels_without_its_corpus(space):
    job = resolved()
    arrived = pickle.loads(pickle.dumps(job.without_corpus())).with_corpus(job.corpus)
    assert (arrived.record, arrived.setup, arrived.evaluation) == (job.record, job.setup, job.evaluation)
    assert np.array_equal(arrived.batches()[3].input_ids, job.batches()[3].input_ids)


def test_listings_can_be_opened_again_for_another_model(space):
    space.write(sources={"noise": {"random": 5000}}, tokenizer=None, model=TINY | {"vocab_size": 100})
    job = resolved()
    before = job.batches()[1].input_ids
    smaller = open_corpus(job.run, job.corpus.listings, job.corpus.vocabulary, table_size=10)
    assert smaller.batches(job.run, job.plan)[1].input_ids.max() < 10 <= before.max()
    assert np.array_equal(job.batches()[1].input_ids, before)


def test_evaluation_is_due_at_its_interval_and_at_each_phases_end(space):
    space.write(phases=[{"steps": 5, "seq_len": 32}, {"steps": 6, "seq_len": 32}], eval={"every": 4})
    for overrides, expected in (((), [4, 5, 8, 11]), (("eval=off",), [])):
        evaluator = Evaluator(resolved(*overrides))
        assert [step for step in range(1, 12) if evaluator.is_due(step)] == expected
