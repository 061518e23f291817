"""`lehr generate --prompts`, against the command with one prompt."""

import json
from pathlib import Path

import pytest

from lehr.cli import prompts

STORED = Path(__file__).parent.parent / "stored"
PLAIN = STORED / "checkpoint-2/out/checkpoints/step-3"
CHATS = STORED / "checkpoint-4/out/checkpoints/step-3"
GREEDY = ("--temperature", 0, "--max-tokens", 5)
LINES = ["The kiln", '[{"role": "user", "content": "ö"}]']


def texts(result):
    return [[answer["text"] for answer in each["answers"]] for each in result["results"]]


@pytest.mark.parametrize(("model", "flags"), [(PLAIN, ()), (CHATS, ("--chat", "--system", "Be brief."))])
def test_lines_and_records_get_the_answers_of_single_prompts(space, model, flags):
    Path("lines.txt").write_bytes("\ufeff{}\r\n \r\n{}\r\n".format(*LINES).encode())
    Path("table.csv").write_text("id,Text\n1,The kiln\n")
    result = space.json("generate", model, "--prompts", "lines.txt", *GREEDY, *flags)
    found = [(Path(each["origin"]).name, each["prompt"]) for each in result["results"]]
    assert found == [("lines.txt:1", LINES[0]), ("lines.txt:3", LINES[1])]
    alone = [space.json("generate", model, "--prompt", line, *GREEDY, *flags)["text"] for line in LINES]
    assert texts(result) == [[text] for text in alone]
    mapped = space.json("generate", model, "--prompts", "table.csv", "fields.prompt=Text", *GREEDY, *flags)
    assert texts(mapped) == [alone[:1]]


def test_groups_repeat_with_their_seed_and_are_printed_as_text(space, monkeypatch):
    chat = {"messages": [{"role": "user", "content": "Red\x1b[31m"}]}
    Path("chats.jsonl").write_text(2 * f"{json.dumps(chat)}\n")
    command = ("generate", CHATS, "--prompts", "chats.jsonl", "--group", 2, "--max-tokens", 8, "--seed", 1)
    result = space.json(*command)
    assert result["chat_template"] and len({text for group in texts(result) for text in group}) == 4
    monkeypatch.setattr(prompts, "ANSWERS_AT_ONCE", 1)
    assert space.json(*command) == result
    printed = space.lehr(*command).out
    assert "Red\\x1b[31m\n→ " in printed and "\x1b" not in printed and printed.count("→ ") == 4


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ('{"prompt": "a"}\n{"text": "b"}', (), "p.jsonl:2: the record has no `prompt`"),
        ("\n", (), "holds no prompt"),
        ('{"prompt": "a"}', ("--chat",), "has no chat template. Leave out --chat"),
        ('{"prompt": "a"}', ("--prompt", "b"), "either --prompt or --prompts"),
        ('{"prompt": "a"}', ("--group", 2, *GREEDY), "all answers to a prompt are the same"),
        ('{"prompt": "a"}', ("shuffle=on",), "`shuffle=on` has no effect on prompts"),
    ],
)
def test_bad_prompts_are_refused(space, content, flags, expected):
    Path("p.jsonl").write_text(content)
    assert expected in space.lehr("generate", PLAIN, "--prompts", "p.jsonl", *flags, expect=2).err
