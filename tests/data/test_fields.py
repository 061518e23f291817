"""Nothing in a record goes unused in silence: each field and mark is used, named or refused."""

import json
import re
import time
import tracemalloc
from collections import Counter
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from lehr import Refusal
from lehr.config.run import Source
from lehr.data.discover import DataFile
from lehr.data.fields import MOST_NAMED
from lehr.data.readers import kinds_in, read
from lehr.data.records import BadRecord
from tests.support.inputs import write_jsonl

QUESTION = {"role": "user", "content": "Hi"}
GOOD = {"role": "assistant", "content": "good"}
BAD = {"role": "assistant", "content": "bad"}
CHAT = [QUESTION, GOOD]
PAIR = {"prompt": "Hi", "completion": "good"}
CALL = {"type": "function", "function": {"name": "cut", "arguments": {"shape": "disc"}}}
TOOL = {"type": "function", "function": {"name": "cut", "parameters": {"type": "object"}}}
WRITERS = {
    "jsonl": write_jsonl,
    "csv": lambda name, records: pd.DataFrame(records).to_csv(name),
    "parquet": lambda name, records: pd.DataFrame(records).to_parquet(name),
    "arrow": lambda name, records: pd.DataFrame(records).to_feather(name),
}


def opened(name, **keys):
    source = Source((name,), **keys)
    return DataFile.at(Path(name), source), source


def records_of(records, suffix="jsonl", **keys):
    WRITERS[suffix](f"a.{suffix}", records)
    return list(read(*opened(f"a.{suffix}", **keys)))


def sample(record, suffix="jsonl", **keys):
    [result] = records_of([record], suffix, kind="samples", **keys)
    return result


def named(records):
    notes = (note for record in records for note in record.notes)
    return Counter(re.match(r"the field `(.*?)` is not used", note)[1] for note in notes)


def corrected(**keys):
    return {"messages": [QUESTION, BAD | keys, QUESTION, GOOD]}


def learnt(conversation):
    answers = (each for each in conversation.messages if each["role"] == "assistant")
    return [each["content"] for each in answers if each.get("weight") != 0]


SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "good"}]
PREFERENCES = [
    {"prompt": "Hi", "chosen": "good", "rejected": "bad"},
    {"prompt": "Hi", "chosen": "good", "rejected": "no"},
    {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    {"prompt": "Hi", "chosen": CHAT, "rejected": [QUESTION, BAD], "messages": CHAT, "score_rejected": 1},
    {"chosen": CHAT, "rejected": [QUESTION, BAD]},
    {"messages": [QUESTION], "chosen": "good", "rejected": "bad"},
    {"messages": CHAT, "chosen": "good", "rejected": "bad"},
    {"messages": CHAT, "rejected_response": "bad"},
    {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "bad"}},
    {"instruction": "Hi", "Chosen": "good", "Rejected": "bad"},
    {"question": "Hi", "response_j": "good", "response_k": "bad"},
    {"text": "Hi bad", "prompt": "Hi", "chosen_response": "good", "rejected_response": "bad"},
    {"input": {"messages": [QUESTION]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("record", PREFERENCES)
def test_pairs_are_read_as_pairs_and_imitated_only_by_the_way_out(record, suffix):
    for kind in ("text", "samples"):
        with pytest.raises(Refusal, match=rf"a\.{suffix}:\d: .*preference data") as refusal:
            records_of([record], suffix, kind=kind, bad_records="skip")
    assert kinds_in(*opened(f"a.{suffix}")) == ["pairs"]
    [pair] = read(*opened(f"a.{suffix}", kind="pairs"))
    assert [each.messages for each in pair.conversations] == [CHAT, [QUESTION, BAD | {"content": ANY}]]
    way_out = yaml.safe_load(str(refusal.value).split("`")[-2])
    assert sample(record, suffix, **way_out).messages == CHAT


def test_a_chosen_answer_that_repeats_its_prompt_has_it_once():
    system = {"role": "system", "content": "Be brief."}
    for chosen in (CHAT, [system, *CHAT]):
        record = {"prompt": "Hi", "chosen": chosen, "rejected": [QUESTION, BAD]}
        assert sample(record, fields={"completion": "chosen"}).messages == chosen


def test_pairs_of_whole_texts_can_be_read_as_text():
    records = [{"chosen": "Human: Hi good", "rejected": "Human: Hi bad"}]
    with pytest.raises(Refusal, match="`field: chosen`"):
        records_of(records)
    assert records_of(records, field="chosen")[0].blocks == ("Human: Hi good",)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("name", "good", "bad"), [("label", True, False), ("kto_tag", 1, 0), ("label", "good", "bad")]
)
def test_an_answer_labelled_bad_is_never_imitated(suffix, name, good, bad):
    records = [PAIR | {name: good, "text": "a"}, PAIR | {"completion": "bad", name: bad, "text": "b"}]
    for kind in ("text", "samples"):
        with pytest.raises(Refusal, match=f"preference data .`{name}"):
            records_of(records, suffix, kind=kind, bad_records="skip")
    assert list(map(learnt, records_of(records, suffix, fields={"weight": name}))) == [["good"], []]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_class_or_a_measure_beside_a_text_is_no_mark(suffix):
    records = records_of([{"text": "a", "label": 0, "weight": 2.5, "train_number": 0}], suffix)
    assert records[0].blocks == ("a",)
    assert named(records) == {"label": 1, "weight": 1, "train_number": 1}
    assert kinds_in(*opened(f"a.{suffix}")) == ["text"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_text_that_is_not_to_be_learnt_is_a_bad_record(suffix):
    kept, marked = records_of([{"text": "a", "train": True}, {"text": "b", "train": False}], suffix)
    assert (kept.blocks, kept.notes) == (("a",), ())
    assert "marked by `train`" in marked.problem


@pytest.mark.parametrize(
    "record",
    [
        *(corrected(weight=value) for value in (0, 0.0, "0", "0.00", False)),
        *(corrected(**{name: False}) for name in ("train", "training", "loss", "loss_mask", "lossScale")),
        corrected(masked=True),
        corrected(train=True, weight=0),
        corrected(train_detail=[{"begin_offset": 0, "end_offset": 2, "train": False}]),
        corrected(content=[{"type": "text", "text": "bad", "train": False}]),
        corrected(content=None, tool_calls=[CALL | {"weight": 0}]),
        corrected(role="function_call", content=json.dumps(CALL["function"]), weight=0),
        corrected() | {"loss_mask": [1, 0, 1, 1]},
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_mark_on_a_turn_is_honoured(record, suffix):
    conversation = sample(record, suffix)
    assert (learnt(conversation), conversation.barred, conversation.notes) == (["good"], {1}, ())
    assert set(conversation.messages[1]) <= {"role", "content", "tool_calls", "weight"}


def test_marks_that_allow_learning_change_nothing():
    spans = [{"begin_offset": 0, "end_offset": 2, "train": True}]
    marked = corrected(weight=1, masked=False, train_detail=spans) | {"weight": 1.0, "label": True}
    assert sample(marked) == sample(corrected())


def test_a_mark_on_a_record_covers_its_history_and_a_prompt_bars_nothing():
    conversation = sample(PAIR | {"history": [["q", "a"]], "weight": 0})
    assert (learnt(conversation), conversation.barred) == ([], {0, 1, 2, 3})
    assert "`weight` says not to learn" in conversation.notes[0]
    conversation = sample({"prompt": [QUESTION, BAD, QUESTION], "completion": "good"})
    assert (learnt(conversation), conversation.barred) == (["good"], set())


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (corrected(weight=0.5), "`weight: 0.5`"),
        (corrected(mask=True), "`mask: true`"),
        (corrected(label=False), "`label: false`"),
        (corrected(loss_mask=[0, 1]), "`loss_mask` that marks only a part"),
        (corrected(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": True}]), "`train_detail`"),
        (corrected(tool_calls=[CALL | {"weight": 0}]), "only a part of an answer"),
        (corrected() | {"loss_mask": [0, 1, 1]}, "3 flags in `loss_mask` for 4 messages"),
        (corrected() | {"train_turns": [3]}, "`train_turns: [3]`"),
        (corrected() | {"mask": "Assistant"}, "`mask: "),
        (corrected(content=[{"type": "image_url", "image_url": {"url": "a.png"}}]), "holds an image"),
        (corrected(content=[{"type": "input_audio"}]), "holds audio"),
        (corrected(content=[{"type": "tool_use", "name": "f"}]), "the type `tool_use`"),
        (corrected(function_call={"name": "f", "arguments": '{"a": '}), "arguments of its call of `f`"),
        (corrected(tool_calls=[{"arguments": {}}]), "a call without a `name`"),
        (PAIR | {"completion": "[{'role': 'assistant', 'content': 'cut sh"}, "has messages in `completion`"),
        (PAIR | {"completion": [{"text": "a"}, {"text": "b"}]}, "(its keys: text)"),
        ({"instruction": "Hi", "output": ["good", "bad"]}, "as preference data may have"),
        (PAIR | {"prompt": ["a", "b"]}, "as `prompt.0`"),
        (PAIR | {"chat_template_kwargs": {"messages": []}}, "sets `messages`"),
        (QUESTION, "a lone message"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_cause(record, expected):
    assert expected in sample(record).problem


def test_ignored_fields_are_neither_marks_nor_named():
    record = corrected(weight=0.5) | {"label": 0, "rejected": "x", "notes": "y"}
    assert sample(record, ignore_fields=("weight", "label", "rejected", "notes")) == sample(corrected())


@pytest.mark.parametrize(
    "keys",
    [
        {"tool_calls": [CALL]},
        {"tool_calls": json.dumps([CALL])},
        {"tool_calls": [CALL["function"] | {"index": 0}]},
        {"tool_calls": [{"function": {"name": "cut", "arguments": '{"shape":"disc"}'}}]},
        {"function_call": {"name": "cut", "arguments": '{"shape": "disc"}'}},
        {"role": "function_call", "content": '{"name": "cut", "parameters": {"shape": "disc"}}'},
    ],
)
@pytest.mark.parametrize(
    "tools", [{"tools": [TOOL]}, {"functions": [TOOL["function"]]}, {"tools": [json.dumps(TOOL)]}]
)
def test_calls_and_tools_have_one_form(keys, tools):
    result = {"role": "function", "name": "cut", "content": {"ok": True}}
    conversation = sample({"messages": [QUESTION, GOOD | {"content": None} | keys, result]} | tools)
    assert conversation.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "cut", "content": '{"ok": true}'},
    ]
    assert (conversation.tools, conversation.notes) == ([TOOL], ())


def test_several_calls_keep_their_order_and_ids():
    calls = [{"name": "heat", "arguments": "", "id": "a"}, CALL["function"]]
    conversation = sample(
        {"conversations": [QUESTION, {"from": "function_call", "value": json.dumps(calls)}]}
    )
    heat = {"type": "function", "function": {"name": "heat", "arguments": {}}, "id": "a"}
    assert conversation.messages[1]["tool_calls"] == [heat, CALL]


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({"thinking": "hm"}, {"thinking": "hm"}),
        ({"reasoning": "hm", "mood": "calm"}, {"mood": "calm"}),
        ({"content": [{"type": "thinking", "thinking": "hm"}, {"text": "good"}, {"text": ""}]}, {}),
    ],
)
def test_reasoning_has_one_name(keys, kept):
    assert sample({"messages": [GOOD | keys]}).messages == [GOOD | {"reasoning_content": "hm"} | kept]


@pytest.mark.parametrize("suffix", WRITERS)
def test_context_and_template_variables_are_used(suffix):
    variables = {"enable_thinking": False}
    conversation = sample(PAIR | {"context": "At night.", "chat_template_kwargs": variables}, suffix)
    assert conversation.messages == [QUESTION | {"content": "Hi\nAt night."}, GOOD]
    assert (conversation.variables, conversation.notes) == (variables, ())
    assert sample(PAIR | {"context": "Hi"}, suffix).messages == CHAT


@pytest.mark.parametrize("holder", [list, np.array])
def test_messages_as_pandas_writes_them_are_read(holder):
    prompt = [{"role": "system", "content": 'It\'s "x"} {\n\\'}, QUESTION]
    assert sample({"prompt": holder(prompt), "completion": GOOD}, "csv").messages == [*prompt, GOOD]


@pytest.mark.parametrize("answer", ['[{"from": "Rome", "value": 1}]', '[{"role": "baker"}]', "['a']"])
def test_an_answer_that_only_resembles_messages_stays_text(answer):
    assert learnt(sample(PAIR | {"completion": answer}, "csv")) == [answer]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("answers", [{"text": ["good"]}, [{"text": "good"}], {"text": ["good", "fine"]}])
def test_a_mapped_name_leads_into_objects_and_lists(answers, suffix):
    record = {"question": "Hi", "answers": answers}
    conversation = sample(record, suffix, fields={"prompt": "question", "completion": "answers.text"})
    assert conversation.messages == CHAT
    assert any("only the first" in note for note in conversation.notes) == ("fine" in str(answers))
    assert "no `answers.body`" in sample(record, fields={"messages": "answers.body"}).problem


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(("used", "kind"), [({"text": "a"}, "text"), ({"messages": CHAT}, "samples")])
def test_unused_fields_are_named_and_metadata_is_not(used, kind, suffix):
    quiet = {"id": 1, "URL": "u", "source": "s", "createdAt": "2020", "language": "en", "split": "train"}
    record = used | quiet | {"summary": "s", "input": "i", "image_path": "a.png", "empty": None}
    records = records_of([record] * 3, suffix, kind=kind)
    assert named(records) == {"summary": 3, "input": 3, "image_path": 3}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(("used", "kind"), [({"text": "a"}, "text"), ({"messages": CHAT}, "samples")])
def test_records_of_another_split_are_counted(used, kind, suffix):
    records = [used | {"split": split} for split in ("train", "train", "test")]
    assert named(records_of(records, suffix, kind=kind)) == {"split": 1}


@pytest.mark.parametrize(
    "names",
    [
        "id dump url date file_path language language_score language_script top_langs token_count int_score",
        "hexsha size ext lang max_stars_repo_name max_forks_repo_head_hexsha alphanum_fraction",
        "added created source version metadata attributes quality_signals",
    ],
)
def test_the_columns_of_well_known_corpora_are_quiet(names):
    assert records_of([dict.fromkeys(["text", *names.split()], "a")])[0].notes == ()


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_system_text_may_come_in_parts(suffix):
    for part in ({"text": "Be brief."}, {"type": "text", "text": "Be brief."}):
        conversation = sample({"system": [part], "messages": CHAT}, suffix)
        assert conversation.messages == [{"role": "system", "content": "Be brief."}, *CHAT]
        assert conversation.notes == ()


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"messages": [QUESTION, GOOD | {"tool_calls": [CALL, CALL]}], "tools": [TOOL]}, {}),
        (PAIR | {"history": [["array(1, dtype=int)", "it's"], ["] [", "b" * 99]]}, {}),
        (
            {"prompt": "Hi", "answers": {"text": ["good", "fine"], "start": [1, 2]}},
            {"completion": "answers.text"},
        ),
        ({"prompt": "Hi", "answers": ["good", "bad"]}, {"completion": "answers.0"}),
    ],
)
def test_a_table_that_was_saved_as_csv_gives_the_same_samples(record, fields):
    expected = sample(record, "parquet", fields=fields)
    pd.read_parquet("a.parquet").to_csv("a.csv")  # whose lists are NumPy's arrays
    [found] = read(*opened("a.csv", kind="samples", fields=fields))
    assert (found.messages, found.tools) == (expected.messages, expected.tools)
    assert found.notes == expected.notes


def test_a_tables_json_and_maps_are_read_as_what_they_hold():
    def from_table(messages, stored, kind=None):
        column = pa.array([messages], pa.list_(stored)).cast(pa.list_(kind or stored))
        pq.write_table(pa.table({"messages": column}), "a.parquet")
        return next(read(*opened("a.parquet", kind="samples")))

    call = {"name": "cut", "arguments": {"shape": None}}
    messages = [QUESTION, BAD | {"weight": 0}, QUESTION, GOOD | {"tool_calls": [call]}]
    assert from_table(list(map(json.dumps, messages)), pa.string(), pa.json_()) == sample(
        {"messages": messages}
    )
    quoted = [each | {"content": json.dumps(each["content"])} for each in CHAT]
    kinds = [pa.struct({"role": pa.string(), "content": each}) for each in (pa.string(), pa.json_())]
    assert from_table(quoted, *kinds).messages == CHAT
    parts = QUESTION | {"content": '[{"type": "text", "text": "Hi"}]'}
    bare = [GOOD | {"content": text} for text in ("1.10", '{"text":  "a"}', '["a", "b"]')]
    assert from_table([parts, *bare], *kinds).messages == [QUESTION, *bare]
    assert from_table(CHAT, pa.map_(pa.string(), pa.string())).messages == CHAT


def test_what_has_no_place_is_named_too():
    system = {"role": "system", "content": [{"text": "a", "cache_control": "c"}]}
    record = {"chat": {"turns": [system, *CHAT], "goal": "g"}, "system": "b", "split": "test"}
    unused = named([sample(record, fields={"messages": "chat.turns"})])
    assert unused.keys() == {"cache_control", "chat.goal", "system", "split"}
    Path("a.csv").write_text("text,text\na,b\n")
    assert named(read(*opened("a.csv"))) == {"text (column 1)": 1}
    records = records_of([{"text": "a", f"own{number}": 1} for number in range(200)])
    assert len({record.notes for record in records}) == MOST_NAMED + 1


def test_an_unused_field_is_named_once_with_its_count(space):
    write_jsonl("a.jsonl", [{"text": "glass " * 50}, *[{"text": "kiln " * 50, "title": "t"}] * 2])
    space.write(sources={"data": "a.jsonl"}, eval="off")
    for _ in ("tokenized", "from the cache"):
        notices = space.lehr("plan", "run.yaml").err
        assert notices.count("in 2 of 3 records, the field `title` is not used") == 1


def test_one_source_reads_files_whose_text_fields_differ(space):
    Path("mixed").mkdir()
    write_jsonl("mixed/a.jsonl", [{"text": "glass " * 50}, {"text": None, "body": "kiln " * 50}])
    Path("mixed/b.csv").write_text("id;body\n1;sand\n")
    space.write(sources={"data": {"path": "mixed", "field": ["text", "body"]}}, eval="off")
    assert space.json("plan", "run.yaml")["sources"]["data"]["tokens"] == 300 + 250 + 4
    assert "`field: [text, body]`" in space.refusal("sources.data.field=title")
    assert Source(("mixed",), field=("body",)).field == "body"


def test_the_first_rules_read_as_they_did():
    call = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [QUESTION, BAD | {"train": False, "thinking": "hm", "tool_calls": [call]}]
    conversation = sample({"messages": messages, "rejected": "x", "tools": [{"name": "f"}]}, rules=1)
    assert (conversation.messages, conversation.tools) == (messages, [{"name": "f"}])
    assert "a new run" in conversation.notes[0]
    assert sample(PAIR | {"context": "c", "label": False}, rules=1).messages == CHAT
    assert learnt(sample(PAIR | {"completion": repr([GOOD])}, rules=1)) == [repr([GOOD])]
    assert isinstance(sample(CHAT, rules=1), BadRecord)
    assert records_of([{"text": "a", "train": False, "rejected": "b"}], rules=1)[0].blocks == ("a",)
    assert sample(PAIR, rules=1) == sample(PAIR)  # with its holdout bucket


def test_cost_is_linear_and_memory_near_a_samples_size():
    def seconds(turns):
        write_jsonl("a.jsonl", [{"messages": CHAT * turns, "loss_mask": [0, 1] * turns}])
        started = time.process_time()
        assert len(next(read(*opened("a.jsonl", kind="samples"))).messages) == 2 * turns
        return time.process_time() - started

    assert seconds(4000) < 30 * max(seconds(400), 0.016)  # Windows' clock counts no finer
    write_jsonl("a.jsonl", [PAIR | {"completion": "word " * 10**6}])
    tracemalloc.start()
    [conversation] = read(*opened("a.jsonl", kind="samples"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * conversation.size
