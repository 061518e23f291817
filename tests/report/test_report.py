"""The report shows what a run did, stays small, and takes no text for markup. A real browser checks that."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support import ranks
from tests.support.files import snapshot
from tests.support.inputs import sentences, write_jsonl
from tests.support.matrix import in_full_matrix
from tests.support.ranks import assert_agree, needs_ranks

HOSTILE = '</td><script>document.title="ran"</script><img src=x onerror=document.title="ran">'
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Page(HTMLParser):
    """Its elements as (tag, attributes), and its text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"


def report(space, *folders):
    return Path(space.json("report", *folders)["output"]).read_text(encoding="utf-8")


def figure(html, title):
    return next(part for part in html.split("<figure>") if f"<figcaption>{title}<" in part).split(
        "</figure>"
    )[0]


def two_sources(space, second="notes", **settings):
    write_jsonl("b.jsonl", [text.upper() for text in sentences(300, 1)])
    phases = [{"name": "base", "steps": 6, "seq_len": 32, "mix": {"data": 3, second: 1}}]
    phases.append({"name": "cool", "steps": 4, "seq_len": 16, "mix": {second: 1}})
    evaluation = {"every": 3, "tokens": 128, "holdout": "5%"}
    space.write(sources={"data": "data.jsonl", second: "b.jsonl"}, phases=phases, eval=evaluation, **settings)


@pytest.mark.parametrize("settings", [{}, {"micro_batch": 1, "isolate_documents": True}])
def test_the_training_loss_is_logged_by_source(space, settings):
    torch.set_num_threads(2)  # for two lanes
    two_sources(space, init=0.3, **settings)
    trainer = space.trainer()
    batch = trainer.job.corpus.batches(trainer.run, trainer.plan).fetch(1)
    ids, labels, starts = (
        x if x is None else torch.tensor(x) for x in (batch.input_ids, batch.labels, batch.starts)
    )
    logits = trainer.model.logits(trainer.model(ids, starts)).transpose(1, 2)
    rows = {"data": slice(3), "notes": slice(3, 4)}
    expected = {name: F.cross_entropy(logits[own], labels[own]).item() for name, own in rows.items()}
    assert trainer.train_step()["losses"] == pytest.approx(expected, rel=1e-5)
    trainer.train()
    assert "losses" not in space.metrics()[-1]


@needs_ranks
@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["shard=3", "tensor=2 context=2", "pipeline=2 schedule=interleaved stages_per_device=1"]
)
def test_ranks_log_the_same_losses_by_source(space, layout):
    write_jsonl("pairs.jsonl", [{"prompt": text[:19], "completion": text[-4:]} for text in sentences(200)])
    sources = {"data": "data.jsonl", "pairs": "pairs.jsonl"}
    phases = [{"steps": 4, "seq_len": 32, "mix": {"data": 1, "pairs": 3}}]
    space.write(sources=sources, phases=phases, chat="bare", micro_batch=1)
    space.train("output=one")
    ranks.train(layout)
    assert_agree(space, "out", "one")
    assert space.metrics()[0]["losses"].keys() == sources.keys()


def test_a_page_has_the_curves_marks_mix_and_samples_of_a_run(space):
    two_sources(space, skip_steps=[2], report={"prompts": ["12 the"], "sample_tokens": 5})
    space.train("--stop-after", 4)
    assert "stopped" in report(space, "out") and Path("out/report.html").exists()
    space.train()
    before = {path: content for path, content in snapshot("out").items() if path.suffix != ".html"}
    html = report(space, "out")
    assert snapshot("out").items() >= before.items()
    titles = re.findall("<figcaption>(.*?)[,<]", html)
    assert titles[:4] == [
        "Training loss",
        "Held-out loss",
        "Training loss by source",
        "Held-out loss by source",
    ]
    assert titles[4:] == ["Learning rate", "Gradient norm", "Throughput", "Peak memory"]
    loss = Page(figure(html, "Training loss")).text
    assert all(f"{line['step']}: {line['loss']:.4g}\n" in loss for line in space.metrics() if line["loss"])
    assert all(mark in loss for mark in ("phase cool, from step 7", "resumed after step 4", "1 skip_steps"))
    assert "data 75%" in html and "notes 25%" in html
    assert re.findall(r"<td>(\d+)</td><td class=\"text\"><b>12 the", html) == ["3", "6", "9", "10"]
    assert not [tag for tag, attributes in Page(html).elements if attributes.keys() & {"src", "href"}]


def test_samples_change_no_result_and_a_kill_leaves_none_twice(space):
    space.train("report.sample_tokens=0", "output=without")
    space.train("eval.every=2", "checkpoint.every=4", "--stop-after", 7)
    shutil.rmtree("out/checkpoints/step-7")
    with Path("out/events.jsonl").open("a") as file:
        file.write('{"event": "sam')
    space.train("eval.every=2", "checkpoint.every=4")
    assert space.column("loss") == space.column("loss", "without")
    assert re.findall(r"<td>(\d+)</td><td class=\"text\"><b>", report(space, "out")) == ["2", "4", "6", "8"]
    assert 'id="samples"' not in report(space, "without")


def test_several_runs_stand_side_by_side_with_the_settings_that_differ(space):
    space.train("output=a/run")
    space.train("output=b/run", "tokens_per_step=64")
    html = report(space, "a/run", "b/run", "--output", "both.html")
    assert figure(html, "Training loss").count("<polyline") == 2 and "by tokens" in html
    settings = Page(html.partition('id="settings"')[2]).text.split()
    assert (
        settings[:7] == [">", "key", "a/run", "b/run", "tokens_per_step", "128", "64"]
        and "seed" not in settings
    )
    assert "left alone" in space.lehr("report", "a/run", "--output", "run.yaml", expect=2).err
    assert "not a run folder" in space.lehr("report", "a", expect=2).err


def test_the_settings_that_differ_are_those_that_a_user_changed(space):
    def differing(*folders):
        return re.findall(
            r"<tr><td>([\w.]+)</td><td class=.text.>([^<]*)</td><td class=.text.>([^<]*)<",
            report(space, *folders),
        )

    space.write(report={"sample_tokens": 0}, phases=[{"steps": 2, "seq_len": 32}])
    space.train("output=a")
    space.train("output=b")
    space.train("output=b", "phases.0.steps=3")
    assert differing("a", "b") == [("phases.0.steps", "2", "3")]
    space.lehr("train", "b", "phases.1.steps=2")
    assert differing("a", "b") == [("phases.0.steps", "2", "4")]
    space.train("output=c", "optimizer=adamw", "sources.data={path: data.jsonl, rules: 1}")
    assert differing("a", "c") == [("optimizer.name", "muon", "adamw")]


@pytest.mark.parametrize("steps", [20_000, in_full_matrix(1_000_000)])
def test_a_long_run_makes_a_small_page_that_keeps_its_one_spike(space, steps):
    space.train()
    with Path("out/metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            line = {
                "step": step,
                "phase": f"p{step // 50}",
                "loss": 9 if step == steps // 2 + 345 else 2,
                "tokens": step,
            }
            line |= {"lr": 1e-3, "grad_norm": None} | ({"skipped": "spike"} if step % 7 == 0 else {})
            line |= {"eval_losses": {f"s{n}": 2.0 for n in range(100)}} if step % 1000 == 0 else {}
            file.write(json.dumps(line) + "\n")
        file.write('{"step": 1')  # as it is while the run goes on
    html = report(space, "out")
    assert len(html) < 1e6 and ">8<" in figure(html, "Training loss") and "(20 of 100)" in html


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_in_a_browser_names_and_samples_stay_text(space):
    two_sources(space, HOSTILE, report={"prompts": [HOSTILE + "\x1b"]})
    space.train("output=<b>&amp;")
    path = Path(space.json("report", "<b>&amp;")["output"])
    # Without its policy, so that the escaping alone is on trial.
    path.write_text(re.sub("<meta http-equiv.*", "", path.read_text(encoding="utf-8")), encoding="utf-8")
    options = (
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-first-run",
    )
    command = BROWSER, *options, f"--user-data-dir={space.path / 'profile'}", "--dump-dom", path.as_uri()
    page = Page(
        subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    )
    tags = [tag for tag, _ in page.elements]
    assert "script" not in tags and "img" not in tags and tags.count("polyline") == 10
    assert "<b>&amp; · lehr" in page.text and f"{HOSTILE} 25%" in page.text and HOSTILE + "\\x1b" in page.text
