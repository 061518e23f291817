"""Tells of steps in which no answer was better than another of its group, and why that may be."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lehr.report.answers import Group
from lehr.text import shell_word

log = logging.getLogger(__name__)

REPEAT_AFTER = 10  # steps in a row, and then ten times as many


class SignalWatch:
    """It names each cause once, and again as the steps in a row add up."""

    def __init__(self, folder: Path, max_tokens: int) -> None:
        self._folder = folder
        self._max_tokens = max_tokens
        self._in_a_row = 0
        self._repeat_at = REPEAT_AFTER
        self._told: set[str] = set()

    def see(self, step: int, groups: Sequence[Group]) -> None:
        if any(group.has_signal for group in groups):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        cause = self._likely_cause(groups)
        if self._in_a_row == self._repeat_at:
            self._repeat_at *= REPEAT_AFTER
        elif cause in self._told:
            return
        self._told.add(cause)
        first = step - self._in_a_row + 1
        steps = f"Step {step:,} has" if first == step else f"Steps {first:,} to {step:,} have"
        command = f"lehr batch {shell_word(self._folder)} --step {step}"
        log.warning(f"{steps} no signal, so the reward teaches nothing: {cause} See them with: {command}")

    def _likely_cause(self, groups: Sequence[Group]) -> str:
        answers = [answer for group in groups for answer in group.answers]
        cut_off = [answer for answer in answers if not answer.stopped]
        if 2 * len(cut_off) > len(answers):
            which = "every answer is" if len(cut_off) == len(answers) else "most answers are"
            is_at_limit = any(len(answer.ids) == self._max_tokens for answer in cut_off)
            key = "objective.max_tokens" if is_at_limit else "seq_len"
            way_out = f"Raise `{key}` in a new run or phase, or first teach the model to end its answers."
            return f"{which} cut off. {way_out}"
        if all(answer.reward <= 0 for answer in answers) and len({answer.reward for answer in answers}) == 1:
            return (
                "no answer earns a reward. The tasks may be too hard, or `objective.reward` may expect "
                "another form of answer."
            )
        if all(answer.ids == group.answers[0].ids for group in groups for answer in group.answers):
            return (
                "the answers to each prompt are all the same. Unless the tasks are solved, raise "
                "`objective.temperature` or lower the rate."
            )
        return (
            "the answers to each prompt all get the same reward. The tasks may be solved, or "
            "`objective.reward` may be too coarse to tell the answers apart."
        )
