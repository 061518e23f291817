"""From the command line to combinations, their folders and their shares of the machine."""

import re

import pytest

import lehr
from lehr.cli import jobs
from lehr.sweep.folder import MAX_NAME, Member, SweepFolder, folder_name
from lehr.sweep.grid import MAX_RUNS, Combination, read_grid, split_values, split_words


def test_commas_part_values_except_inside_yaml():
    for values in (
        ["1e-3", "2e-3"],
        ["[0.9, 0.95]", "[0.9,0.99]"],
        ["{peak: 1e-3, warmup: 2}", "2e-3", "{a: [1, {b: ']'}], c: \"},\"}"],
        ["'a,b'", '"c\\",d"', "'it''s, so'"],
        ["it's", "Bob's"],
        [r"C:\data\a.txt", "b[1].txt"],
        ["[1, 2"],  # whole, for the override's own message
    ):
        assert split_values(",".join(values)) == split_values(" , ".join(values)) == values


def test_spaces_part_an_alternative_except_inside_a_value():
    words = ["lr={peak: 1e-3, warmup: 2},2e-3", "micro_batch=64 tokens", "report.prompts=['a b=c']", "seed=1"]
    assert split_words(" " + "  ".join(words)) == words
    assert split_words(" ") == []


def test_a_single_value_is_for_all_and_alternatives_have_values_of_their_own():
    grid = read_grid(["seed=0,1", "output=here", "lr=1e-3"], ["", "optimizer=adamw lr=1,2"])
    assert grid.output == "output=here"
    assert [each.label for each in grid.combinations] == [
        "seed=0",
        "seed=1",
        *(f"optimizer=adamw lr={lr} seed={seed}" for lr in (1, 2) for seed in (0, 1)),
    ]
    assert grid.combinations[-1].overrides == ("seed=1", "lr=1e-3", "optimizer=adamw", "lr=2")
    assert [each.label for each in read_grid(["lr=1e-3"]).combinations] == ["lr=1e-3"]
    alike = read_grid([], ["model=1m", "model=1m lr=1e-3"]).combinations
    assert [each.label for each in alike] == ["as written", "lr=1e-3"]


def test_slips_of_the_hand_are_refused_by_name():
    many = ",".join(map(str, range(1, 18)))
    for words, alternatives, said in (
        ([], [], "nothing to compare"),
        (["lr=1e-3,", "2e-3"], [], "no space after a comma"),
        (["lr=1e-3", "2e-3"], [], "`2e-3` is no override"),
        (["lr=1e-3", "lr=2e-3"], [], "given twice"),  # as a shell expands lr={1e-3,2e-3}
        (["lr.peak=1,2", "lr=3"], [], "would replace each value of `lr.peak`"),
        (["tokens_per_step=2,048"], [], "`2,048` looks like one number"),
        (["lr=0,001"], [], "`0,001` looks like one number"),
        (["seed=0,1", "output=a,b"], [], "one folder"),
        (["seed=0,1"], ["output=a"], "out of --try"),
        ([f"seed={many}", f"lr={many}"], [], f"289 combinations, and a sweep takes up to {MAX_RUNS}"),
    ):
        with pytest.raises(lehr.Refusal, match=re.escape(said)):
            read_grid(words, alternatives)


def test_folders_are_safe_and_distinct_whatever_the_values(tmp_path):
    values = [
        "A",
        "a",
        "../..",
        "/",
        "C:\\x\\CON",
        "a.",
        "a ",
        "ä",
        "a\u0308",
        "\x1b[2J",
        "",
        "x" * 300,
        "x" * 301,
    ]
    run = lehr.load_run({"sources": {"data": "text.txt"}})
    asked = [Member(Combination((), {"key": value}), run) for value in values]
    members = SweepFolder.open(tmp_path).members(asked)
    assert len({member.name for member in members}) == len(values)
    for member in members:
        assert member.folder.path.parent == tmp_path
        assert re.fullmatch(r"key=([a-z0-9+.-]*[a-z0-9])?", member.name) and len(member.name) <= MAX_NAME
    readable = {"lr.peak": "1e-3", "lr.warmup": "5%", "model": "{layers: 2}", "tokenizer": "/a/b/c.json"}
    assert folder_name(readable) == "lr.peak=1e-3+lr.warmup=5pct+model=layers-2+tokenizer=b-c.json"


def test_jobs_share_the_cores_or_the_gpus(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(jobs, "core_count", lambda: 8)
    monkeypatch.setattr(jobs, "gpu_count", lambda: 4)
    assert jobs.slots_for(1, None, uses_gpus=True) == [{}]
    assert jobs.slots_for(2, None, uses_gpus=False) == [{"OMP_NUM_THREADS": "4"}] * 2
    assert jobs.slots_for(2, 2, uses_gpus=False) == [{"OMP_NUM_THREADS": "2"}] * 2
    for processes, expected in ((None, ["4,5", "6,7"]), (1, ["4", "5"])):
        assert [slot["CUDA_VISIBLE_DEVICES"] for slot in jobs.slots_for(2, processes, True)] == expected
    with pytest.raises(lehr.Refusal, match="needs 5 GPUs, and there are 4"):
        jobs.slots_for(5, None, uses_gpus=True)
