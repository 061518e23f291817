from fractions import Fraction

import pytest

from lehr import Refusal
from lehr.config.reward import Reward
from lehr.config.run import Guard
from lehr.data.tasks import Task
from lehr.plugins import Plugins
from lehr.rewards.final_number import final_number
from lehr.rewards.reward import RewardFailed, open_reward
from lehr.values import Duration


def scores(reward, record, answers, seconds=20, **plugins):
    rewarder = open_reward(reward, Plugins.of(plugins), Guard(reward_timeout=Duration(seconds)))
    return rewarder.score([Task("Well?", [1], record, "tasks.jsonl:7")] * len(answers), answers)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.", 7),
        ("It costs $1,234,567.50 now", "1234567.5"),
        ("1,2,3", 3),
        ("12,3456", 3456),
        ("x = -5", -5),
        ("a loss of -$5", -5),
        ("\u22120.25", "-1/4"),
        ("10-3", 3),
        ("about .5", "1/2"),
        ("so...5", 5),
        ("1.5e3", 1500),
        ("3/4 of it", "3/4"),
        ("5 + 37 = <<5+37=42>>42\n#### 42", 42),
        ("#### 1,042\nNext, question 2", 1042),
        ("#### Step 1\nWe get 9", 9),
        ("\\boxed{1} or \\boxed{-12}, after 3 steps", -12),
        ("\\boxed{\\frac{1}{2}} of 6", "1/2"),
        ("\\boxed{10{,}000 \\text{ m}} in 2 days", 10_000),
        ("none", None),
        ("1/0", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number(text, number):
    assert final_number(text) == (None if number is None else Fraction(number))


def test_exact_and_number():
    answers = [" 42\n", "42.0", "It is 42.", "420", ""]
    assert scores(Reward(), {"answer": "42"}, answers) == [1, 0, 0, 0, 0]
    assert scores(Reward(), {"target": 42.0}, answers) == [1, 0, 0, 0, 0]
    assert scores(Reward(), {"answer": ["420", "42.0"]}, answers) == [0, 1, 0, 1, 0]
    assert scores(Reward(), {"answer": 0}, ["0", ""]) == [1, 0]
    assert scores(Reward("number"), {"answer": "6 * 7\n#### 42"}, answers) == [1, 1, 1, 0, 0]
    assert scores(Reward("number"), {"answer": 1e-7}, ["0.0000001", "7"]) == [1, 0]


def test_a_pattern_is_the_runs_or_the_records():
    answers = ["ab", "12", "x12 "]
    assert scores(Reward("pattern"), {"answer": r"\d+"}, answers) == [0, 1, 1]
    assert scores(Reward("pattern"), {"pattern": r"^\d+$", "answer": "ab"}, answers) == [0, 1, 0]
    assert scores(Reward("pattern", pattern="^[a-z]"), {"pattern": "2"}, answers) == [1, 0, 1]
    with pytest.raises(RewardFailed, match=r"tasks.jsonl:7: the reward `pattern` timed out"):
        scores(Reward("pattern"), {"pattern": "^(a|aa)+$"}, ["a" * 200 + "b"], seconds=0.02)


def test_json():
    valid = ['{"a": [1, null]}', '```json\n{"a": 1}\n```', "9" * 5000]
    invalid = ["{'a': 1}", '{"a": NaN}', '{"a": 1} Done.', "", "[" * 100_000]
    assert scores(Reward("json"), {}, valid + invalid) == [1, 1, 1, 0, 0, 0, 0, 0]


def test_several_rewards_are_summed_with_their_weights():
    reward = Reward(weights={"exact": 1, "json": 0.5, "Length": -0.125})
    found = scores(reward, {"answer": "12"}, ["12", "1", "x"], length=lambda _, answer, __: len(answer))
    assert found == [1.25, 0.375, -0.125]


def test_a_plugin_does_not_hide_behind_a_name_of_lehrs():
    with pytest.raises(Refusal, match="both lehr and a plugin have `number`"):
        scores(Reward("number"), {"answer": 1}, ["1"], number=lambda *_: 5)
