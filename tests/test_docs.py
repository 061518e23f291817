"""What the manual and the recipes say works, and what is generated from the code is current."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml
from huggingface_hub import constants

import lehr
from lehr.config import dump_run
from lehr.config.reference import json_schema
from lehr.formats import hf_hub
from tests.support.files import REPOSITORY
from tests.support.inputs import sentences, write_jsonl
from tests.support.nanotron_samples import CONFIG

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = {"laptop": 5e6, "hybrid": 54e6, "chat": 135e6, "gpt2": 124e6, "hanse-100m": 99e6, "cluster-8b": 8e9}
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


def fetch_published():
    try:
        hf_hub.locate(PUBLISHED, hf_hub.SETTINGS + hf_hub.WEIGHTS)
    except lehr.Refusal:
        pytest.skip("needs the Hugging Face hub")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "chat")) for name in RECIPES]
)
def test_each_recipe_is_planned_and_fits_its_devices(space, monkeypatch, name):
    assert RECIPES.keys() == {path.stem for path in REPOSITORY.glob("recipes/*.yaml")}
    if name == "chat":
        fetch_published()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # data sets are then noted as not checked
    devices = {"laptop": (), "cluster-8b": ("--devices", 64, "--device-type", "h100")}
    plan = space.json(
        "plan", REPOSITORY / f"recipes/{name}.yaml", *devices.get(name, ("--device-type", "h100"))
    )
    assert plan["parameters"] == pytest.approx(RECIPES[name], rel=0.05) and not plan["not_in_transformers"]
    assert [warning for warning in plan["warnings"] if "of memory" in warning] == []


def test_the_schema_and_the_list_of_keys_are_current(space):
    """To renew them: lehr schema > run.schema.json; lehr schema --markdown > docs/keys.md"""
    assert space.lehr("schema").out == (REPOSITORY / "run.schema.json").read_text(encoding="utf-8")
    keys = space.lehr("schema", "--markdown").out
    assert keys == (REPOSITORY / "docs/keys.md").read_text(encoding="utf-8") and "|  |\n" not in keys
    assert json.loads(space.lehr("schema").out) == space.json("schema")


def test_the_schema_takes_what_lehr_takes_and_marks_mistakes(space):
    jsonschema.Draft7Validator.check_schema(json_schema())
    validator = jsonschema.Draft7Validator(json_schema())
    good = [path.read_text(encoding="utf-8") for path in REPOSITORY.glob("recipes/*.yaml")]
    good += [text for page in PAGES for text in blocks(page, "yaml")] + [dump_run(space.trainer().run)]
    for text in good:
        validator.validate(yaml.safe_load(text))
    for text in (
        "sed: 1",
        "seed: many",
        "phases: [{stepz: 1}]",
        "optimizer: adam",
        "sources: {a: {shuffle: 3}}",
    ):
        assert not validator.is_valid(yaml.safe_load(text)), text


def test_every_link_of_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors(path)), (page.name, target, anchor)


@pytest.mark.slow
def test_the_readmes_commands_run(space):
    """On a little text, and with each run cut to two steps. `.ci/run` has the two that install."""
    fetch_published()
    readme = REPOSITORY / "README.md"
    for folder in ("my-texts", "books", "deutsch"):
        Path(folder).mkdir()
        Path(folder, "a.txt").write_text(" ".join(sentences(300)))
    Path("notes.csv").write_text("\n".join(["body", *sentences(300)]))
    write_jsonl("chats.jsonl", [{"prompt": text, "completion": "Yes."} for text in sentences(20)])
    Path("run.yaml").write_text(blocks(readme, "yaml")[0])
    Path("nanotron.yaml").write_text(CONFIG)
    commands = [
        shlex.split(line, comments=True) for text in blocks(readme, "sh") for line in text.splitlines()
    ]
    commands = [words[1:] for words in commands if words[0] != "python"]
    for words in commands:
        short = ["phases.0.steps=2", "phases.0.seq_len=64", "tokens_per_step=128", "eval.tokens=64"]
        short = short if words[0] == "train" and "nanotron.yaml" not in words else []
        process = space.start(*words, *short, prelude="sys.stdin = __import__('io').StringIO('Hello\\n')")
        _, errors = process.communicate(timeout=600)
        assert process.returncode == 0, (words, errors)
    for code in blocks(readme, "python"):
        exec(code)
    assert len(commands) >= 10 and space.status()["world_size"] == 4
