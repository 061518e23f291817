"""Pairs and labelled answers in the shapes that they are published in, and what is said of odd ones."""

from pathlib import Path

import pandas as pd
import pytest

from lehr import Refusal
from lehr.config.run import Source
from lehr.data.discover import DataFile
from lehr.data.readers import kinds_in, read
from lehr.data.records import BadRecord
from tests.support.inputs import write_jsonl


def turn(role, content):
    return {"role": role, "content": content}


def shared(*turns):
    roles = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": roles[each["role"]], "value": each["content"]} for each in turns]


SYSTEM = turn("system", "Be brief.")
QUESTION = turn("user", "Why?")
GOOD = turn("assistant", "So.")
BAD = turn("assistant", "No.")
EARLIER = [turn("user", "Hi"), turn("assistant", "Hello")]
LONG = [*EARLIER, QUESTION]
ANSWERS = {"chosen": "So.", "rejected": "No."}
PAIR = {"prompt": "Why?"} | ANSWERS
SAMPLE = {"prompt": "Why?", "completion": "So."}
WHOLE = {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}
WHOLE_LONG = {"chosen": [*LONG, GOOD], "rejected": [*LONG, BAD]}
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
SCORES = {"score_chosen": 8.0, "score_rejected": 3.0}
RATINGS = {"chosen-rating": 5.0, "chosen-model": "a", "rejected-rating": 1.0, "rejected-model": "b"}

# Each with its prompt.
PAIRS = {
    "standard": (PAIR, [QUESTION]),
    "conversational": ({"prompt": LONG, "chosen": [GOOD], "rejected": [BAD]}, LONG),
    "implicit": (WHOLE_LONG, LONG),
    "ultrafeedback": (
        {"prompt": "Why?", "prompt_id": "7", "messages": [QUESTION, GOOD]} | WHOLE | SCORES,
        [QUESTION],
    ),
    "cleaned": ({"source": "x", "prompt": "Why?"} | WHOLE | RATINGS, [QUESTION]),
    "first question beside chats": ({"prompt": "Hi", "question": "Hi"} | WHOLE_LONG, LONG),
    "system in the prompt alone": ({"prompt": [SYSTEM, QUESTION]} | WHOLE, [SYSTEM, QUESTION]),
    "anthropic": ({"chosen": TRANSCRIPT + " So.", "rejected": TRANSCRIPT + " No."}, LONG),
    "anthropic parted": (
        {"prompt": TRANSCRIPT, "response": " So.", "chosen": " So.", "rejected": " No."},
        LONG,
    ),
    "sharegpt": (
        {"conversations": shared(*LONG), "chosen": shared(GOOD)[0], "rejected": shared(BAD)[0]},
        LONG,
    ),
    "alpaca": ({"instruction": "Why", "input": "so?"} | ANSWERS, [turn("user", "Why\nso?")]),
    "history": ({"instruction": "Why?", "input": "", "history": [["Hi", "Hello"]]} | ANSWERS, LONG),
    "orca": ({"system": "Be brief.", "question": "Why?"} | ANSWERS, [SYSTEM, QUESTION]),
    "orca with input": ({"system": "", "input": "Why?"} | ANSWERS, [QUESTION]),
    "rejected beside a sample": (
        {"query": "Why?", "response": "So.", "rejected_response": "No."},
        [QUESTION],
    ),
    "messages end with the worse": ({"messages": [QUESTION, BAD]} | ANSWERS, [QUESTION]),
}
LABELLED = {
    "standard": (SAMPLE | {"label": False, "rating": 1.5}, [QUESTION]),
    "conversational": ({"prompt": LONG, "completion": [GOOD], "label": False}, LONG),
    "messages": ({"messages": [*LONG, GOOD], "label": False}, LONG),
    "sharegpt": ({"conversations": shared(*LONG, GOOD), "kto_tag": False}, LONG),
    "alpaca": ({"instruction": "Why?", "input": "", "output": "So.", "kto_tag": 0}, [QUESTION]),
}
WRITERS = {
    "jsonl": write_jsonl,
    "csv": lambda name, records: pd.DataFrame(records).to_csv(name),
    "parquet": lambda name, records: pd.DataFrame(records).to_parquet(name),
}


def opened(records, suffix="jsonl", **keys):
    name = f"a.{suffix}"
    WRITERS[suffix](name, records)
    source = Source((name,), **keys)
    return DataFile.at(Path(name), source), source


def one(record, kind="pairs", suffix="jsonl", **keys):
    [result] = read(*opened([record], suffix, kind=kind, **keys))
    return result


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(("kind", "shapes"), [("pairs", PAIRS), ("labelled", LABELLED)])
def test_each_shape_is_recognised_and_read_with_no_field_left_over(kind, shapes, suffix):
    answers = [[GOOD], [BAD]] if kind == "pairs" else [[GOOD]]
    for shape, (record, prompt) in shapes.items():
        assert kinds_in(*opened([record], suffix)) == [kind], shape
        result = one(record, kind, suffix)
        assert (result.exchange.prompt, result.exchange.answers, result.notes) == (prompt, answers, ()), shape
        assert result.desirable == ((True, False) if kind == "pairs" else (False,))


def test_other_names_are_mapped():
    fields = {"prompt": "task.text", "chosen": "answers.0", "rejected": "answers.1"}
    pair = one({"task": {"text": "Why?"}, "answers": ["So.", "No."]}, fields=fields)
    assert (pair.exchange.prompt, pair.exchange.answers, pair.notes) == ([QUESTION], [[GOOD], [BAD]], ())
    fields = {"prompt": "q", "completion": "a", "label": "ok"}
    assert one({"q": "Why?", "a": "So.", "ok": "yes"}, "labelled", fields=fields).desirable == (True,)
    with pytest.raises(Refusal, match="is for `kind: pairs`, and this source has `kind: samples`"):
        Source(("a.jsonl",), kind="samples", fields={"chosen": "a"})


def test_labels_are_read_as_people_write_them_and_others_are_refused():
    good = [True, 1, 1.0, "True", " TRUE", "1", "yes", "good"]
    bad = [False, 0, -1, "False", "0", "no", "bad"]
    unclear = [2, 0.5, "maybe", "", None, [1, 0]]
    records = list(read(*opened([SAMPLE | {"label": x} for x in (*good, *bad, *unclear)], kind="labelled")))
    verdicts = [record.desirable[0] for record in records[: -len(unclear)]]
    assert verdicts == [True] * len(good) + [False] * len(bad)
    assert all("Write true or false" in record.problem for record in records[-len(unclear) :])


def test_a_file_that_is_sorted_by_label_is_labelled_and_one_without_a_verdict_is_not():
    approved = [SAMPLE | {"label": True}] * 30
    assert kinds_in(*opened([*approved, SAMPLE | {"label": False}])) == ["labelled"]
    assert kinds_in(*opened(approved))[0] == "samples"
    assert kinds_in(*opened([SAMPLE | {"label": "physics"}])) == ["samples"]
    assert kinds_in(*opened([SAMPLE | {"label": 0}], ignore_fields=("label",))) == ["samples"]
    assert kinds_in(*opened([SAMPLE | {"label": 0}], fields={"weight": "label"})) == ["samples"]
    assert kinds_in(*opened([SAMPLE | {"label": 0, "rejected": False}])) == ["labelled"]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (WHOLE | {"rejected": [turn("user", "How?"), BAD]}, "their prompts differ"),
        (WHOLE | {"rejected": [SYSTEM, QUESTION, BAD]}, "their prompts differ"),
        (
            {"chosen": TRANSCRIPT + " So.", "rejected": TRANSCRIPT.replace("Why", "How")},
            "their prompts differ",
        ),
        (WHOLE | {"rejected": [QUESTION]}, "does not end with an answer"),
        (ANSWERS, "has no prompt"),
        ({"prompt": "", "chosen": "It is so.", "rejected": "It is not."}, "has no prompt"),
        ({"prompt": None, "chosen": "It is so.", "rejected": "It is not."}, "has no prompt"),
        ({"messages": [], "rejected": "No."}, "has no message in `messages`"),
        (PAIR | {"rejected": None}, "has null in the field `rejected`"),
        (PAIR | {"rejected": []}, "has no message in `rejected`"),
        (PAIR | {"label": 0}, "`label: 0`"),
        (SAMPLE, "lacks `chosen` or `rejected`"),
    ],
)
def test_what_makes_no_pair_is_a_bad_record(record, problem):
    result = one(record)
    assert isinstance(result, BadRecord)
    assert problem in result.problem


@pytest.mark.parametrize(
    ("record", "note", "is_left_out"),
    [
        (PAIR | {"rejected": "So."}, "the two answers of the pair are the same", True),
        (WHOLE | {"rejected": [QUESTION, GOOD]}, "the two answers of the pair are the same", True),
        (PAIR | {"weight": 0}, "`weight` says not to learn", True),
        (WHOLE | {"chosen": [QUESTION, GOOD | {"train": False}]}, "marked as not to be learnt", True),
        (PAIR | {"rejected": ""}, "the answer in `rejected` is empty", False),
        (PAIR | {"critique": "Vague."}, "the field `critique` is not used", False),
        (PAIR | {"messages": LONG}, "the field `messages` is not used", False),
        (WHOLE | {"prompt": "How?"}, "the field `prompt` is not used", False),
        (
            {"prompt": [SYSTEM, QUESTION], "system": "Rhyme."} | ANSWERS,
            "the field `system` is not used",
            False,
        ),
        (WHOLE | {"rejected": [QUESTION, BAD, QUESTION, BAD]}, "has turns of others too", False),
    ],
)
def test_what_is_odd_is_said(record, note, is_left_out):
    result = one(record)
    [said] = result.notes
    assert note in said
    assert result.is_left_out == is_left_out
