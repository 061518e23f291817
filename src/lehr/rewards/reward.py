"""The weighted sum of lehr's own rewards and a user's functions. No failure passes in silence."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial

from lehr.config.refusals import within
from lehr.config.reward import REWARDS, Reward
from lehr.config.run import Guard
from lehr.data.fields import Unreadable
from lehr.data.tasks import Task
from lehr.errors import Refusal
from lehr.plugins import Plugin, Plugins
from lehr.rewards.built_in import Check, checks
from lehr.rewards.calls import Call, Caller, Function, Outcome, Outcomes, hung
from lehr.rewards.in_process import InThread, WithAlarm, has_alarm
from lehr.rewards.isolated import CannotIsolate, Isolated
from lehr.rewards.worker import from_file
from lehr.text import printable

log = logging.getLogger(__name__)

MOST_SECONDS = 1e6  # that the timers of every platform take
SHOWN_CHARS = 500  # of a record, and of an answer


class RewardFailed(Refusal):
    """For one answer. A run saves before it gives up."""


class Rewarder:
    """A process that a reward needs starts with the first score, and ends with `close` or this object."""

    def __init__(self, settings: Reward, plugins: Plugins, guard: Guard) -> None:
        self._settings = settings
        self._guard = guard
        self._seconds = min(guard.reward_timeout.seconds, MOST_SECONDS)
        self._checks: dict[str, Check] = {}
        self._plugins: dict[str, Plugin] = {}
        self._callers: dict[tuple[str, bool], Caller] = {}
        self.failures = 0  # that `guard.failed_reward` has stood in for
        own = checks(settings, self._seconds)
        for name in settings.parts:
            key = settings.key_of(name)
            if name in own:
                plugins.check_not_hidden(name, key)
                self._checks[name] = own[name]
            else:
                self._plugins[name] = plugins.find(name, key, REWARDS)
                _check_signature(name, self._plugins[name], key)

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuses a record that lacks what one of lehr's own rewards needs."""
        for task in tasks if self._checks else ():
            for name, check in self._checks.items():
                try:
                    check.needs(task.record)
                except Unreadable as fault:
                    raise Refusal(f"{task.origin}: for the reward `{name}`, the record {fault}") from None

    def score(self, tasks: Sequence[Task], answers: Sequence[str]) -> list[float]:
        """Of each answer, with the task in the same place."""
        parts = self.score_parts(tasks, answers)
        weights = self._settings.parts
        return [sum(weights[name] * parts[name][n] for name in weights) for n in range(len(answers))]

    def score_parts(self, tasks: Sequence[Task], answers: Sequence[str]) -> dict[str, list[float]]:
        """By the reward's name, before its weight."""
        calls = [Call(task.prompt, answer, task.record) for task, answer in zip(tasks, answers, strict=True)]
        try:
            return {name: self._values(name, tasks, calls) for name in self._settings.parts}
        except CannotIsolate as reason:
            way_out = "Correct that, or set guard.isolate_rewards=false."
            raise RewardFailed(f"A reward cannot run in a process of its own ({reason}). {way_out}") from None

    def close(self) -> None:
        while self._callers:
            self._callers.popitem()[1].close()

    def _values(self, name: str, tasks: Sequence[Task], calls: list[Call]) -> list[float]:
        values = []
        problems = []
        stand_in = self._guard.failed_reward
        with closing(self._outcomes(name, calls)) as outcomes:
            for outcome, task, call in zip(outcomes, tasks, calls, strict=True):
                if isinstance(outcome, str):
                    problems.append(_report(name, outcome, task, call.answer))
                    if stand_in is None:
                        raise RewardFailed(
                            f"{problems[0]}\nCorrect the reward, allow it longer with guard.reward_timeout, "
                            "or score such answers with guard.failed_reward=0."
                        )
                    outcome = stand_in
                values.append(outcome)
        if problems:
            self.failures += len(problems)
            self._warn(problems, len(calls))
        return values

    def _warn(self, problems: list[str], calls: int) -> None:
        """As an error, or ranks other than the first would keep it to themselves."""
        share = f"{len(problems):,} of {calls:,} answers"
        log.error(f"{problems[0]}\n{share} have failed, and count as {self._guard.failed_reward:g}.")

    def _outcomes(self, name: str, calls: list[Call]) -> Outcomes:
        if name in self._checks:
            return (self._checked(self._checks[name], call) for call in calls)
        situation = (name, has_alarm())
        if situation not in self._callers:
            self._callers[situation] = self._new_caller(name)
        return self._callers[situation].outcomes(calls)

    def _checked(self, check: Check, call: Call) -> Outcome:
        try:
            return float(check.accepts(call.answer, check.needs(call.record)))
        except Unreadable as fault:
            return f"found that the record {str(fault).rstrip('.')}"
        except TimeoutError:
            return hung(self._seconds)

    def _new_caller(self, name: str) -> Caller:
        plugin = self._plugins[name]
        seconds = self._seconds
        is_isolated = self._guard.isolate_rewards
        if is_isolated or (is_isolated is None and (plugin.file or not has_alarm())):
            try:
                return Isolated(_loader(name, plugin), seconds)
            except CannotIsolate as reason:
                if is_isolated:
                    raise
                problem = f"The reward `{name}` cannot run in a process of its own ({reason})"
                log.warning(f"{problem}, so a hang within C code may not be timed out.")
        return WithAlarm(plugin.code, seconds) if has_alarm() else InThread(plugin.code, seconds)


def open_reward(settings: Reward | None, plugins: Plugins, guard: Guard, key: str = "reward") -> Rewarder:
    """`key` is that of the settings in the run file."""
    with within(key):
        return Rewarder(settings or Reward(), plugins, guard)


def _check_signature(name: str, plugin: Plugin, key: str) -> None:
    try:
        inspect.signature(plugin.code).bind("prompt", "answer", {})
    except TypeError:
        raise Refusal(f"the plugin `{name}` must take (prompt, answer, record). Correct it.", key) from None
    except ValueError:  # it is written in C, and does not tell
        return
    if inspect.isclass(plugin.code) or inspect.iscoroutinefunction(plugin.code):
        raise Refusal(f"the plugin `{name}` must be a plain function that returns a number. Wrap it.", key)


def _loader(name: str, plugin: Plugin) -> Callable[[], Function]:
    """For another process. A file is run again there, so nothing in it has to be pickled."""
    if plugin.file:
        return partial(from_file, plugin.file, name, plugin.digest)
    function = plugin.code
    return lambda: function


def _report(name: str, problem: str, task: Task, answer: str) -> str:
    details = f"\n  record: {_shortened(repr(task.record))}\n  answer: {_shortened(repr(answer))}"
    return printable(f"{task.origin}: the reward `{name}` {problem}.{details}")


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARS else f"{text[: SHOWN_CHARS // 2]} … {text[-SHOWN_CHARS // 2 :]}"
