import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from lehr import Refusal
from lehr.config.reward import Reward
from lehr.config.run import Guard
from lehr.data.tasks import Task
from lehr.plugins import Plugins
from lehr.rewards.reward import RewardFailed, open_reward
from lehr.values import Duration

PLUGIN = """\
import os, re, time

def mine(prompt, answer, record):
    print("not a reply")
    record["seen"].append(answer)
    if answer == "raise":
        record["missing"]
    if answer == "sleep":
        time.sleep(3600)
    if answer == "backtrack":
        re.match("(a+)+$", "a" * 99 + "b")
    if answer == "deaf":
        sum(range(10**15))
    if answer == "exit":
        os._exit(3)
    odd = {"nan": float("nan"), "inf": float("inf"), "none": None, "text": "1"}
    return odd.get(answer, len(record["seen"]))
"""
FAULTS = {
    "raise": r"raised KeyError at .*mine.py:7: 'missing'",
    "nan": "gave NaN",
    "inf": "gave inf",
    "none": "gave None, which is no number",
    "text": "gave '1', which is no number",
}
HANGS = {"sleep": r"timed out after 0.3 s at .*mine.py:9", "backtrack": r"timed out .* at .*mine.py:11"}
TASK = Task("Well?", [1], {"seen": [], "id": "kiln"}, "tasks.jsonl:7")
needs_alarm = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="the platform has no alarm")


def rewarder(plugins=None, seconds=600, **guard):
    Path("mine.py").write_text(PLUGIN)
    plugins = Plugins.of(plugins) if plugins else Plugins.from_files(["mine.py"])
    return closing(open_reward(Reward("mine"), plugins, Guard(reward_timeout=Duration(seconds), **guard)))


def assert_reported(reward, answer, words):
    with pytest.raises(RewardFailed) as raised:
        reward.score([TASK] * 2, [answer, "fine"])
    report = rf"tasks.jsonl:7: the reward `mine` {words}.*\n  record: .*'kiln'.*\n  answer: '{answer}'"
    assert re.search(report, str(raised.value))


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("is_isolated", [False, True])
def test_failures_are_reported_or_stood_in_for_and_no_call_sees_anothers_record(is_isolated, caplog):
    with rewarder(isolate_rewards=is_isolated, failed_reward=-1) as reward:
        assert reward.score([TASK] * 8, ["a", *FAULTS, "b", "c"]) == [1, -1, -1, -1, -1, -1, 1, 1]
    assert "tasks.jsonl:7" in caplog.text
    assert "5 of 8 answers have failed, and count as -1" in caplog.text
    assert TASK.record["seen"] == []


def test_each_failure_is_reported_with_its_record_and_answer():
    with rewarder(isolate_rewards=False) as reward:
        for answer, words in FAULTS.items():
            assert_reported(reward, answer, words)


@needs_alarm
def test_a_hang_in_this_process_is_timed_out_and_the_programs_alarm_stays():
    handler = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    signal.alarm(1000)
    try:
        with rewarder(seconds=0.3, isolate_rewards=False) as reward:
            for answer, words in HANGS.items():
                assert_reported(reward, answer, words)
    finally:
        assert signal.alarm(0) > 0
        assert signal.signal(signal.SIGALRM, handler) == signal.SIG_IGN


@pytest.mark.slow
def test_a_files_reward_may_hang_in_any_way_or_crash_and_leaves_no_process():
    before = psutil.Process().children()
    with rewarder(seconds=0.3) as reward:
        for answer, words in (
            HANGS | {"deaf": "timed out .*mine.py:13", "exit": "ended .* status 3"}
        ).items():
            assert_reported(reward, answer, words)
    with rewarder() as reward:
        assert_reported(reward, "nan", "gave NaN")
        assert reward.score([TASK], ["fine"]) == [1]  # and not what was left of the batch before
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_a_closure_is_timed_out_in_a_regular_expression_off_the_main_thread():
    pattern = re.compile("(a+)+$")
    with rewarder({"mine": lambda _, answer, __: bool(pattern.match(answer))}, seconds=0.3) as reward:
        in_thread(lambda: assert_reported(reward, "a" * 99 + "b", "timed out"))


def test_a_closure_that_cannot_be_copied_is_timed_out_in_a_thread(caplog):
    released = threading.Event()
    with rewarder({"mine": lambda *_: released.wait()}, seconds=0.05) as reward:
        in_thread(lambda: assert_reported(reward, "a", "timed out"))
    released.set()
    assert "cannot run in a process of its own" in caplog.text


@needs_alarm
def test_a_closure_shares_the_programs_state():
    calls = []
    plugins = {"mine": lambda prompt, answer, record: calls.append((prompt, answer, record)) or True}
    for is_isolated in (None, True):  # which has a copy
        with rewarder(plugins, isolate_rewards=is_isolated) as reward:
            assert reward.score([TASK], ["a"]) == [1]
        assert calls == [("Well?", "a", TASK.record)]


def test_a_number_may_be_numpys():
    with rewarder({"mine": lambda *_: np.array(0.5, np.float32)}, isolate_rewards=False) as reward:
        assert reward.score([TASK], ["a"]) == [0.5]


def test_a_reward_takes_three_arguments():
    with pytest.raises(Refusal, match=r"must take \(prompt, answer, record\)"):
        rewarder({"mine": lambda completions, **_: [1.0]})
