"""lm-evaluation-harness on lehr's model, against `lehr eval` and the harness's own model of transformers."""

import importlib.metadata
import json
import math
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from lehr.config.chat import Chat
from lehr.corpus.vocabulary import for_scoring
from lehr.evaluation import exact_scorer
from lehr.formats import hf_weights
from lehr.generation import Sampling, generate
from lehr.saved import SavedModel
from tests.support.chats import write_base, write_tokenizer
from tests.support.inputs import sentences, write_jsonl
from tests.support.models import HYBRID, random_model

needs_harness = pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval, the extra `eval`")

WORDS = [text.split() for text in sentences(12, 0, (5, 9))]
QUESTIONS = [{"context": " ".join(words[4:]), "choices": words[:4], "answer": 1} for words in WORDS]
PLAIN = {"doc_to_text": "context", "doc_to_choice": "{{choices}}", "doc_to_target": "answer"}
WRITING = {"doc_to_text": "context", "doc_to_target": "text", "output_type": "generate_until"}
MARKER = "from pathlib import Path\nPath('ran').touch()\ndef text(doc):\n    return doc['context']\n"


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """Offline, and with a few of the harness's own tasks, as it takes long to list them all."""
    import datasets.config

    from lehr.harness import own_files

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    for name in ("humaneval", "piqa"):
        shutil.copytree(own_files.BUILT_IN / name, tmp_path / "built-in" / name)
    shutil.copy(own_files.BUILT_IN / "mmlu/default/_default_template_yaml", "mmlu_yaml")
    monkeypatch.setattr(own_files, "BUILT_IN", (tmp_path / "built-in").resolve())
    Path("tasks").mkdir()


def write_task(name, records, text="", **settings):
    usual = {"task": name, "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    usual["dataset_kwargs"] = {"data_files": {"test": str(write_jsonl(f"{name}.jsonl", records))}}
    Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(usual | settings) + text)


def run(space, names, *options):
    return space.json("eval", "base", "--tasks", names, "--task-folder", "tasks", *options)["tasks"]


def write_ascii_model(**sizes):
    """Its tokenizer puts a start token, and its likeliest tokens are whole characters."""
    tokenizer = write_tokenizer("base", "llama3")
    model = random_model(vocab_size=tokenizer.size, **sizes)
    model.head_weight.data[128:] = 0
    hf_weights.export(Path("base"), model.spec, model.state_dict(), tokenizer, 256, {})


def requests(kind, *arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, each, 0) for each in arguments]


def test_without_the_harness_the_message_says_how_to_get_it(space, monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError

    write_base()
    monkeypatch.setattr(importlib.metadata, "version", version)
    assert 'pip install "lm-eval>=' in space.lehr("eval", "base", "--tasks", "piqa", expect=2).err
    assert (
        "Name some with --tasks" in space.lehr("eval", "base", "--data", ".", "--few-shot", 1, expect=2).err
    )


@needs_harness
@pytest.mark.slow
def test_on_a_hybrid_the_harness_agrees_with_lehr_eval_and_generate(space, tasks):
    write_ascii_model(**HYBRID)
    Path("base").rename("first")
    space.write(model="first", tokenizer=None, separators="bos_eos", eval="off", output="base")
    space.train("phases.0.steps=1", "phases.0.seq_len=128")
    saved = SavedModel.open("base")
    model = saved.load("cpu")
    write_task("quiz", QUESTIONS, **PLAIN)
    mmlu = [
        {"question": q["context"], "choices": q["choices"], "answer": n % 4} for n, q in enumerate(QUESTIONS)
    ]
    write_task("letters", mmlu, include="../mmlu_yaml", fewshot_split="test")
    text = QUESTIONS[0]["context"]
    ended = text + "<|eos|>"  # which `--data` adds
    write_task("rolling", [{"text": ended}], **WRITING | {"output_type": "loglikelihood_rolling"})
    greedy = Sampling(max_tokens=1, temperature=0)
    written = [
        q | {"text": "".join(generate(model, saved.tokenizer(), q["context"], greedy))} for q in QUESTIONS
    ]
    written[0]["text"] = "wrong"
    write_task("writing", written, generation_kwargs={"until": [], "max_gen_toks": 1}, **WRITING)

    found = run(space, "quiz,letters,rolling,writing")
    for name in ("quiz", "letters"):
        own = space.json("eval", "base", "--choices", f"{name}.jsonl")
        assert [found[name]["acc"], found[name]["acc_stderr"]] == pytest.approx(
            [own["accuracy"], own["accuracy_stderr"]]
        )
    assert found["writing"]["exact_match"] == pytest.approx(11 / 12)
    nats = found["rolling"]["bits_per_byte"] * math.log(2) * len(ended)
    own = space.json("eval", "base", "--data", write_jsonl("text.jsonl", [text]))
    assert own["tokens"] == len(text) + 1 and nats == pytest.approx(own["loss"] * own["tokens"], rel=1e-5)


@needs_harness
@pytest.mark.slow
@pytest.mark.parametrize("chats", [False, True])
def test_each_kind_of_request_equals_the_harness_s_own_model(chats):
    from lm_eval.models.huggingface import HFLM

    from lehr.harness.model import HarnessModel

    write_ascii_model()
    saved = SavedModel.open("base")
    context_length = 160 if chats else 24
    ours = HarnessModel(exact_scorer(saved, "cpu"), for_scoring(saved.tokenizer(), Chat())[0], context_length)
    theirs = HFLM("base", device="cpu", dtype="float32", max_length=context_length, batch_size=1)
    contexts = [question["context"] for question in QUESTIONS[:3]]
    if chats:
        messages = [{"role": "user", "content": contexts[0]}, {"role": "assistant", "content": "It is"}]
        contexts = [ours.apply_chat_template(messages[:1]), ours.apply_chat_template(messages, False)]
        assert contexts == [
            theirs.apply_chat_template(messages[:1]),
            theirs.apply_chat_template(messages, False),
        ]

    endings = [" a", " b", " hot", *map(chr, range(128))]
    asked = requests("loglikelihood", *((each, ending) for each in ["", *contexts] for ending in endings))
    logarithms, are_greedy = zip(*theirs.loglikelihood(asked), strict=True)
    assert ours.loglikelihood(asked) == [
        (pytest.approx(x, abs=1e-4), g) for x, g in zip(logarithms, are_greedy, strict=True)
    ]
    assert any(are_greedy)

    rolling = requests("loglikelihood_rolling", (" ".join(sentences(8)),))
    theirs.add_bos_token = False  # or it would score a second start token
    assert ours.loglikelihood_rolling(rolling) == pytest.approx(
        theirs.loglikelihood_rolling(rolling), rel=1e-5
    )
    theirs.add_bos_token = None

    settings = {"until": list("abcdefghijklmnopqrstuvwxyz"), "max_gen_toks": 8}
    asked = requests("generate_until", *((context, settings) for context in contexts))
    assert ours.generate_until(asked) == theirs.generate_until(asked)


@needs_harness
@pytest.mark.slow
def test_options_groups_and_a_plugin_s_function_give_what_the_harness_s_own_command_gives(space, tasks):
    from lm_eval.models.huggingface import HFLM

    write_base(template="llama3")
    Path("tasks/utils.py").write_text(MARKER)
    metrics = [
        {"metric": "perplexity", "aggregation": "mean", "higher_is_better": True}
    ]  # the mean likelihood
    settings = {"doc_to_target": "{{choices[0]}}", "output_type": "loglikelihood", "metric_list": metrics}
    write_task("quiz", QUESTIONS, "doc_to_text: !function utils.text\n", fewshot_split="test", **settings)
    group = {"group": "all", "task": ["quiz"], "aggregate_metric_list": [{"metric": "perplexity"}]}
    Path("tasks/all.yaml").write_text(json.dumps(group))
    found = run(space, "all", "--few-shot", 1, "--limit", 3, "--chat", "--plugin", "tasks/utils.py")

    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    loaded = TaskManager(include_path="tasks", include_defaults=False).load("quiz")
    loaded["tasks"]["quiz"].set_config("num_fewshot", 1)
    loaded["tasks"]["quiz"].set_fewshot_seed(1234)
    theirs = HFLM("base", device="cpu", dtype="float32")
    results = evaluate(
        lm=theirs, task_dict=loaded, limit=3, apply_chat_template=True, fewshot_as_multiturn=True
    )
    expected = pytest.approx(results["results"]["quiz"]["perplexity,none"], rel=1e-5)
    assert found["quiz"]["perplexity"] == expected and found["all"]["perplexity"] == expected
    assert (found["quiz"]["documents"], found["quiz"]["few_shot"]) == (3, 1)


@needs_harness
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("quiz", "doc_to_text: !function utils.text", "add `--plugin tasks/utils.py`"),
        ("quiz", "include: ../part_yaml", "part_yaml:1: `!function tasks.utils.text` runs code"),
        ("all", "doc_to_text: !function utils.text", "runs code"),
        ("quiz", "doc_to_text: !function os.getcwd", "names no Python file"),
        ("quiz", "doc_to_text: !!python/name:os.getcwd", "not plain YAML"),
        ("quiz", "doc_to_text: '{{ lipsum.__globals__.os.mkdir(\"ran\") }}'", "SecurityError"),
        ("quiz", "metric_list: [{metric: tasks/utils.py}]", "is not loaded as a script"),
        ("quiz", "dataset_path: pandas", "reads pickles"),
        ("quiz", "dataset_kwargs: {data_files: 'zip://a::b.zip'}", "does not open"),
        ("quiz", "unsafe_code: true", "marked as unsafe"),
        ("humaneval", "", "marked as unsafe"),
        ("code", "", "marked as unsafe"),
        ("pika", "", "no task `pika`. Did you mean `piqa`?"),
        ("piqa", "", "Cannot load the data set `baber/piqa` of the task `piqa`"),
        ("quiz", "dataset_kwargs: {data_files: gone.jsonl}", "Cannot load the data set `json`"),
        ("quiz", "doc_to_text: '{{ absent }}'", "The task `quiz` cannot be run (UndefinedError"),
        ("quiz", "a: [", "quiz.yaml:"),
    ],
)
def test_a_task_that_would_run_code_or_cannot_run_gets_one_message(space, tasks, name, text, expected):
    write_base()
    write_task("quiz", QUESTIONS, text, **PLAIN)  # of two equal keys the last counts
    Path("tasks/utils.py").write_text(MARKER)
    Path("part_yaml").write_text("description: !function tasks.utils.text")
    Path("tasks/all.yaml").write_text("{group: all, task: [{task: quiz}]}")
    Path("tasks/code.yaml").write_text("{group: code, task: [humaneval]}")
    error = space.lehr("eval", "base", "--tasks", name, "--task-folder", "tasks", expect=2).err
    assert expected in error and error.count("lehr: ") == 1 and not Path("ran").exists()
