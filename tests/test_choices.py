"""Multiple-choice accuracy, against likelihoods that transformers computes one choice at a time."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from lehr.config.run import Source
from lehr.data.choices import read_questions
from lehr.errors import Refusal
from tests.support.chats import write_base
from tests.support.inputs import WORDS, write_jsonl
from tests.support.transformers_oracle import load_strictly


def questions(count=40):
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        {
            "context": words(12) + " " * (n % 2),
            "choices": [words(2) for _ in range(2 + n % 3)],
            "answer": n % 2,
        }
        for n in range(count)
    ]


@pytest.mark.parametrize("context_length", [256, 24])
def test_accuracies_equal_plain_ones(space, context_length):
    write_base(template="chatml")
    model, tokenizer, hits = load_strictly("base"), AutoTokenizer.from_pretrained("base"), []
    for question in questions():
        likelihoods, start = [], len(tokenizer(question["context"].rstrip()).input_ids)
        for choice in question["choices"]:
            ids = tokenizer(f"{question['context']} {choice}").input_ids
            row, scored = torch.tensor(ids[-context_length - 1 :]), len(ids) - start
            each = model(row[None, :-1]).logits[0].log_softmax(-1).gather(1, row[1:, None])
            likelihoods.append(each[-scored:].sum().item())
        normalised = np.array(likelihoods) / list(map(len, question["choices"]))
        hits.append([np.argmax(scores) == question["answer"] for scores in (likelihoods, normalised)])
    path = write_jsonl("quiz.jsonl", questions())
    result = space.json("eval", "base", "--choices", path, "--seq-len", context_length)
    assert [result["accuracy"], result["accuracy_norm"]] == pytest.approx(np.mean(hits, 0))
    errors = np.std(hits, 0, ddof=1) / len(hits) ** 0.5
    assert [result["accuracy_stderr"], result["accuracy_norm_stderr"]] == pytest.approx(errors)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("record", "context", "choices"),
    [
        (
            {"activity_label": "Glass", "ctx_a": "[header] Cool it [title] Wait.", "ctx_b": "the KILN"}
            | {"endings": [" hums [step] on.", "stops."], "label": "1"},
            "Glass: Cool it. Wait. The kiln",
            ["hums on.", "stops."],
        ),
        (
            {"question": "Hot?", "choices": {"text": ["no", "yes"], "label": ["1", "2"]}, "answerKey": "2"},
            "Question: Hot?\nAnswer:",
            ["no", "yes"],
        ),
        *(
            ({"context": "Hot?", "choices": ["no", "yes"], "answer": x}, "Hot?", ["no", "yes"])
            for x in (1, "B", "yes")
        ),
    ],
)
def test_each_form_is_worded_as_lm_eval_words_it(suffix, record, context, choices):
    write_jsonl("quiz.jsonl", [record])
    with Path("quiz.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [record, [x if isinstance(x, str) else json.dumps(x) for x in record.values()]]
        )
    [question] = read_questions(Source((f"quiz.{suffix}",)))
    assert (question.context, question.choices, question.answer) == (context, choices, 1)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"answer": 7}, "the answer `7`, which is none of its 2 choices"),
        ({"answer": ""}, "none of its 2 choices"),
        ({"choices": ["a", ""]}, "none of them empty"),
        ({"choices": "ab"}, "not text and a list of texts"),
        ({"choices": '["1", "2"]', "answer": "1"}, "both a choice and an index"),
        ({"context": None}, "not text and a list of texts"),
    ],
)
def test_a_bad_question_is_refused_before_training(space, change, expected):
    write_jsonl("quiz.jsonl", [*questions(1), questions(1)[0] | change])
    message = space.refusal("eval.choices.quiz=quiz.jsonl")
    assert "quiz.jsonl:2" in message and expected in message


def test_a_field_that_no_question_uses_is_named(caplog):
    asked = {"id": 1, "context": "It is", "choices": ["hot", "cold"], "answer": 0}
    write_jsonl("asked.jsonl", [asked, asked | {"passage": "The kiln glows."}])
    assert len(read_questions(Source(("asked.jsonl",)))) == 2
    assert "in 1 of 2 questions, these fields are not used: passage." in caplog.text


def test_a_run_asks_its_questions_at_each_evaluation(space):
    write_jsonl("quiz.jsonl", questions())
    space.train("output=without", "precision=fp32")
    assert (
        "quiz: accuracy" in space.train("eval.every=4", "eval.choices.quiz=quiz.jsonl", "precision=fp32").out
    )
    assert [step for step, result in enumerate(space.column("eval_choices"), 1) if result] == [4, 8]
    assert space.metrics()[-1]["eval_choices"]["quiz"] == space.json("eval", "out", "--choices", "quiz.jsonl")
    assert space.column("loss") == space.column("loss", "without")


def test_questions_of_several_splits_are_scored_with_a_notice(caplog):
    Path("quiz").mkdir()
    write_jsonl("quiz/train.jsonl", questions(2))
    write_jsonl("quiz/test.jsonl", questions(3))
    assert len(read_questions(Source(("quiz/test.jsonl",)))) == 3
    assert not caplog.text
    assert len(read_questions(Source(("quiz",)))) == 5
    assert "quiz: all splits are scored together" in caplog.text


ABOUT = "The following are multiple choice questions (with answers) about glass making.\n\n"
CHOICES = ["B", "3", 'hot, "very"', "1"]  # none is mistaken for an answer's letter or index
ASKED = 'How\nhot?\nA. B\nB. 3\nC. hot, "very"\nD. 1\nAnswer:'
COLUMNS = dict(zip("ABCD", CHOICES, strict=True))
LISTED = {"question": "How\nhot? ", "choices": CHOICES, "answer": 1}


def write_csv(path, rows, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows(rows)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("record", "context"),
    [
        (LISTED | {"subject": "glass_making"}, ABOUT + ASKED),
        (LISTED | {"answer": "b"}, ASKED),
        ({"Question": "How\nhot?", **COLUMNS, "Answer": "B", "Subject": "glass_making"}, ABOUT + ASKED),
        ({"input": "How\nhot?", "target": "B", **COLUMNS, "E": ""}, ASKED),
        (
            {"question": "How\nhot?", "answer": "B"} | {f"option_{k.lower()}": v for k, v in COLUMNS.items()},
            ASKED,
        ),
        (
            {"question_id": 7, "question": "How\nhot?", "options": CHOICES, "answer": "B", "answer_index": 1}
            | {"cot_content": "A: So.", "category": "glass", "src": "kiln"},
            ASKED,
        ),
    ],
)
def test_mmlu_is_read_in_each_published_shape(suffix, record, context, caplog):
    write_jsonl("quiz.jsonl", [record])
    write_csv("quiz.csv", [record, [np.array(x) if x == CHOICES else x for x in record.values()]])
    pq.write_table(pa.Table.from_pylist([record]), "quiz.parquet")
    [question] = read_questions(Source((f"quiz.{suffix}",)))
    assert (question.context, question.choices, question.answer) == (context, list("ABCD"), 1)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "delimiter", "about"), [("glass_making_test.csv", ",", ABOUT), ("quiz.csv", ";", "")]
)
def test_mmlu_without_a_header_keeps_its_first_row(name, delimiter, about):
    write_csv(name, [[], *(["How\nhot?", *CHOICES, letter] for letter in "BD")], delimiter=delimiter)
    read = [(question.context, question.answer) for question in read_questions(Source((name,)))]
    assert read == [(about + ASKED, 1), (about + ASKED, 3)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"answer": 4}, "Give its letter, or its index from 0"),
        ({"answer": CHOICES[2]}, "none of its 4 choices"),
        ({"answer": None}, "has no answer"),
        ({"answer_index": 2}, "different answers in `answer` and `answer_index`"),
        ({"choices": ["a", None]}, "a text for each choice"),
        ({"choices": ["a"] * 27}, "needs 2 to 26 choices"),
        ({"question": " "}, "no text in `question`"),
    ],
)
def test_a_bad_question_of_mmlu_is_refused(change, expected):
    write_jsonl("quiz.jsonl", [LISTED, LISTED | change])
    with pytest.raises(Refusal, match=f"quiz.jsonl:2: .*{expected}"):
        read_questions(Source(("quiz.jsonl",)))
