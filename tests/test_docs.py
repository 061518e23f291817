"""What the manual and the recipes say works, and what is generated from the code is current."""

import dataclasses
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import transformers
import yaml
from huggingface_hub import constants

import lehr
from lehr.config import dump_run
from lehr.config.reference import json_schema
from lehr.config.schema import is_key
from lehr.formats import hf_hub
from tests.support.files import REPOSITORY
from tests.support.inputs import sentences, write_jsonl
from tests.support.nanotron_samples import CONFIG
from tests.support.preferences import pairs
from tests.support.tasks import sums

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = {
    "laptop": 5e6,
    "hybrid": 54e6,
    "chat": 135e6,
    "gpt2": 124e6,
    "hanse-100m": 99e6,
    "cluster-8b": 8e9,
    "experts": 540e6,
    "four-phases": 99e6,
}
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]
EXTENDING = REPOSITORY / "docs/extending.md"
# They begin with a key of the run file, and are none.
FILE_NAME = re.compile(r".*\.(json|safetensors|gguf)|optimizer\.pt")


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


def names_a_key(dotted):
    """Any index and any name of the user's will do. A key that takes a list or names may end in one."""
    dotted = re.sub(r"\.\d+\b", ".0", dotted)
    dotted = re.sub(
        r"^(sources|eval\.sources|eval\.choices|.*\.(?:mix|terms|multiples))\.\w+", r"\1.NAME", dotted
    )
    return is_key(re.sub(r"\.(0|NAME)$", "", dotted))


def fetch_published():
    try:
        hf_hub.locate(PUBLISHED, hf_hub.SETTINGS + hf_hub.WEIGHTS)
    except lehr.Refusal:
        pytest.skip("needs the Hugging Face hub")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name == "chat" else name for name in RECIPES]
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
        "precision: fp4",
        "optimizer: [adamw]",  # any name may be a plugin's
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


def test_every_dotted_key_that_the_manual_names_exists():
    named = {
        (page.name, dotted)
        for page in PAGES
        for dotted in re.findall(r"`(\w+(?:\.\w+)+)(?:[:=][^`\n]*)?`", page.read_text(encoding="utf-8"))
        if is_key(dotted.partition(".")[0]) and not FILE_NAME.fullmatch(dotted)
    }
    assert len(named) > 50
    assert sorted(entry for entry in named if not names_a_key(entry[1])) == []
    assert not names_a_key("model.pretrained")


def test_the_table_of_training_arguments_has_only_real_arguments_and_keys():
    page = (REPOSITORY / "docs/migrating.md").read_text(encoding="utf-8")
    section = page.partition("## TrainingArguments")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (`.*?) \| (.*?) \|", section)
    assert len(rows) > 20
    known = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    for arguments, keys in rows:
        assert set(re.findall(r"`(.*?)`", arguments)) <= known
        assert all(map(names_a_key, re.findall(r"`(.*?)`", keys))), keys


def test_every_file_that_the_guide_for_contributors_names_exists():
    text = (REPOSITORY / "CONTRIBUTING.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert len(paths) > 20
    for path in paths:
        assert (REPOSITORY / path).exists() or (REPOSITORY / "src/lehr" / path).exists(), path


@pytest.mark.parametrize("settings", blocks(EXTENDING, "yaml"), ids=range(len(blocks(EXTENDING, "yaml"))))
def test_the_plugin_of_the_manual_trains(space, settings):
    Path("plugin.py").write_text("\n".join(blocks(EXTENDING, "python")), encoding="utf-8")
    space.write(**yaml.safe_load(settings), phases=[{"steps": 2, "seq_len": 32}])
    space.train("--plugin", "plugin.py")
    assert space.status()["state"] == "finished"
    assert json.loads(Path("out/record.json").read_text(encoding="utf-8"))["plugins"]


def test_the_python_of_the_manual_runs(space):
    names = {}
    for code in blocks(REPOSITORY / "docs/python.md", "python"):
        exec(code, names)
    assert names["outcome"].step == 20
    assert space.status("runs/sums")["state"] == "finished"
    assert space.status("runs/watched")["state"] == "finished"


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
    write_jsonl("pairs.jsonl", pairs(20))
    write_jsonl("tasks.jsonl", sums(4))
    Path("run.yaml").write_text(blocks(readme, "yaml")[0])
    Path("nanotron.yaml").write_text(CONFIG)
    commands = [
        shlex.split(line, comments=True) for text in blocks(readme, "sh") for line in text.splitlines()
    ]
    questions = [words for words in commands if words[0] == "llama-cli"]
    commands = [words[1:] for words in commands if words[0] == "lehr"]
    for words in commands:
        batch = "samples_per_step=2" if {"pairs.jsonl", "tasks.jsonl"} & set(words) else "tokens_per_step=128"
        short = ["phases.0.steps=2", "phases.0.seq_len=64", batch, "eval.tokens=64"]
        short = short if words[0] == "train" and "nanotron.yaml" not in words else []
        process = space.start(*words, *short, prelude="sys.stdin = __import__('io').StringIO('Hello\\n')")
        _, errors = process.communicate(timeout=600)
        assert process.returncode == 0, (words, errors)
    for code in blocks(readme, "python"):
        exec(code)
    assert len(commands) >= 10 and space.status()["world_size"] == 4
    assert len(questions) == 2
    for words in questions if shutil.which("llama-cli") else ():
        # After two steps a model writes stray bytes, on which llama-cli aborts.
        letters = ["--predict", "8", "--grammar", "root ::= [a-z ]+"]
        subprocess.run([*words, *letters], stdin=subprocess.DEVNULL, check=True, timeout=300)
