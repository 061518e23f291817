"""Sources of tasks. Their records must reach the reward whole, so they are in memory and not in a store."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from lehr.config.chat import Chat
from lehr.config.plan import Plan
from lehr.config.refusals import about
from lehr.data.build import bad_record
from lehr.data.chat import with_template
from lehr.data.kinds.samples import MEASURED_FROM_SAMPLES, SampleData
from lehr.data.kinds.text import ListedText, TextData
from lehr.data.prepare import Preparer
from lehr.data.prompts import Prompter
from lehr.data.readers import read
from lehr.data.records import BadRecord, Record
from lehr.data.sample_index import held_out_among
from lehr.data.sample_stream import SampleStream
from lehr.data.samples import SAMPLE, Samples, Table
from lehr.data.sandbox import TemplateError
from lehr.data.selection import Origin
from lehr.data.source import Opening, SourceData, describe_counts, describe_epochs
from lehr.data.tasks import Posed, Task
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal

log = logging.getLogger(__name__)

MAX_TASKS = 1_000_000  # in one source
MAX_CHARS = 1_000_000_000  # of their records
ENCODED_AT_ONCE = 4096


class Located(NamedTuple):
    origin: Origin
    posed: Posed


class Read(NamedTuple):
    tasks: list[Located]
    skipped: list[str]  # each bad record's place and problem


class Content(NamedTuple):
    key: str  # of the source
    tasks: list[Located]
    ids: list[np.ndarray]  # of each one's prompt
    prompter: Prompter


@dataclass(frozen=True, kw_only=True)
class ListedTasks(ListedText):
    @property
    def is_stored_whole(self) -> bool:
        return True

    def has_chats(self, may_estimate: bool = False) -> bool:
        """Whether some prompts are messages, which take a template."""
        return self._is_read(may_estimate) and any(task.posed.is_chat for task in self._read.tasks)

    def tokens_to_store(self, preparer: Preparer) -> int:
        return 0

    def open(self, opening: Opening) -> SourceData:
        """A plan estimates a large one like text."""
        encoder = opening.encoder
        if not (encoder and self._is_read(opening.may_estimate)):
            return TextData(self, self.segments)
        with about(self.key):
            prompter = Prompter(self._with_form_for_chats(encoder.tokenizer))
            tasks, texts, skipped = self._rendered(prompter)
            ids = [
                np.array(each, np.uint32)
                for first in range(0, len(texts), ENCODED_AT_ONCE)
                for each in prompter.ids(texts[first : first + ENCODED_AT_ONCE])
            ]
        self._report(tasks, skipped)
        index = np.zeros(len(tasks), SAMPLE)
        index["document"] = np.arange(len(tasks))
        index["length"] = list(map(len, ids))
        index["targets"] = 1
        buckets = np.array([task.posed.bucket for task in tasks])
        tops_up = len(tasks) >= MEASURED_FROM_SAMPLES
        held = held_out_among(buckets, np.ones(len(tasks), bool), self.holdout_buckets, tops_up)
        seed = self.source.order_seed(opening.seed)
        content = Content(self.key, tasks, ids, prompter)
        training, held_out = (Tasks(content, index[chosen], encoder.chat, seed) for chosen in (~held, held))
        return TaskData(self, training, held_out, len(skipped))

    def _is_read(self, may_estimate: bool) -> bool:
        return bool(self.segments) and (self.is_quick_to_store or not may_estimate)

    def _with_form_for_chats(self, tokenizer: Tokenizer) -> Tokenizer:
        """For a model that is only scored on them, and so cannot get a template's tokens."""
        if tokenizer.chat_template or not self.has_chats():
            return tokenizer
        log.warning(f"{self.key}: the model has no chat template, so messages are posed in the form `human`.")
        return with_template(tokenizer, "human")

    @cached_property
    def _read(self) -> Read:
        first = self.source.first
        skipped: list[str] = []
        with about(self.key):
            tasks = list(_within_limits(islice(self._sound(skipped), first.steps or None if first else None)))
        if first and first.share:
            tasks = tasks[: max(1, int(len(tasks) * first.share))]
        return Read(tasks, skipped)

    def _sound(self, skipped: list[str]) -> Iterator[Located]:
        for entry in chain.from_iterable(segment.inputs for segment in self.segments):
            with entry.fetch() as file:
                for record in read(file, self.source):
                    origin = Origin(entry.label, record.line)
                    if isinstance(record, Posed):
                        yield Located(origin, record)
                    else:
                        skipped.append(self._skipping(origin, record))

    def _skipping(self, origin: Origin, record: Record | BadRecord) -> str:
        problem = record.problem if isinstance(record, BadRecord) else "is plain text, and no task."
        if self.source.bad_records == "refuse":
            raise bad_record(origin.file, origin.line, problem)
        return f"{origin}, {problem}"

    def _rendered(self, prompter: Prompter) -> tuple[list[Located], list[str], list[str]]:
        """The tasks that the template takes, their texts, and all that is skipped."""
        tasks = []
        texts = []
        skipped = list(self._read.skipped)
        for task in self._read.tasks:
            try:
                texts.append(prompter.text(task.posed))
            except TemplateError as error:
                fault = BadRecord(task.origin.line, f"does not fit the chat template: {error}.")
                skipped.append(self._skipping(task.origin, fault))
            else:
                tasks.append(task)
        if not tasks:
            raise Refusal("holds no task. Check the path and `fields`.")
        return tasks, texts, skipped

    def _report(self, tasks: list[Located], skipped: list[str]) -> None:
        if skipped:
            records = "records" if len(skipped) > 1 else "record"
            log.warning(f"{self.key}: skipped {len(skipped):,} bad {records}. The first, {skipped[0]}")
        for note, count in Counter(note for task in tasks for note in task.posed.notes).items():
            log.warning(f"{self.key}: in {count:,} of {len(tasks):,} records, {note}")


def _within_limits(tasks: Iterator[Located]) -> Iterator[Located]:
    chars = 0
    for count, task in enumerate(tasks, 1):
        chars += task.posed.size
        if count > MAX_TASKS or chars > MAX_CHARS:
            raise Refusal(
                f"{task.origin}: a source's tasks are held in memory, and here they pass the limit of "
                f"{MAX_TASKS:,} tasks or {MAX_CHARS:,} characters. Take fewer with `first`."
            )
        yield task


class Tasks(Samples):
    """Some of a source's tasks. As a row, each is its prompt with nothing to learn."""

    packs = False

    def __init__(self, content: Content, index: np.ndarray, settings: Chat, seed: int | None) -> None:
        super().__init__((), index, Chat(overlong=settings.overlong), content.prompter.tokenizer.eos_id, seed)
        self.key = content.key
        self.prompter = content.prompter
        self._tasks = content.tasks
        self._ids = content.ids

    def __getitem__(self, sample: int) -> Task:
        number = int(self.index["document"][sample])
        origin, posed = self._tasks[number]
        return Task(posed.text, self._ids[number].tolist(), posed.fields, str(origin))

    def __iter__(self) -> Iterator[Task]:
        return (self[sample] for sample in range(len(self)))

    @property
    def largest_id(self) -> int:
        return int(max(ids.max() for ids in self._ids))

    def to_pose(self, positions: int | None, most: int | None) -> list[int]:
        """In an evaluation: evenly spaced ones, of those that a model with so many positions can read."""
        fitting = np.flatnonzero(self.index["length"] <= (positions or np.inf))
        count = min(len(fitting), most or len(fitting))
        return fitting[np.arange(count) * len(fitting) // max(1, count)].tolist()

    def check_positions(self, positions: int | None) -> None:
        """Of those that an evaluation poses."""
        fitting = len(self.to_pose(positions, None))
        if fitting == len(self):
            return
        problem = (
            f"{len(self) - fitting:,} of {len(self):,} prompts are longer than the model's {positions:,} "
            f"positions ({self._describe_longest()})"
        )
        if not fitting:
            raise Refusal(f"{problem}. Shorten them.", self.key)
        log.warning(f"{self.key}: {problem}. They are left out of the evaluation.")

    def check_overlong(self, seq_len: int, alone: bool) -> str | None:
        table = self.table(seq_len, alone)
        if not table.overlong:
            return None
        problem = (
            f"{table.overlong:,} of {len(self):,} prompts leave no room for an answer in seq_len {seq_len:,} "
            f"({self._describe_longest()})"
        )
        if self._settings.overlong == "refuse" or not table.rows:
            raise Refusal(f"{problem}. Raise `seq_len`, or leave it open.")
        return f"{problem}. They are left out."

    def origins(self, samples: Sequence[int]) -> Iterator[Origin]:
        return (self._tasks[number].origin for number in self.index["document"][list(samples)])

    def _describe_longest(self) -> str:
        return f"up to {self.longest:,} tokens, at {self[self._longest_sample()].origin}"

    def _new_table(self, seq_len: int, alone: bool) -> Table:
        lengths = np.where(self.index["length"] < seq_len, self.index["length"], 0)
        rows = [[sample] for sample in np.flatnonzero(lengths).tolist()]
        return Table(rows, int(lengths.sum()), len(self) - len(rows), 0, lengths)

    def _read(self, sample: int, seq_len: int, skipped: int = 0) -> tuple[np.ndarray, np.ndarray]:
        ids = self._ids[self.index["document"][sample]]
        return ids, np.zeros(len(ids), bool)


class TaskStream(SampleStream):
    def samples(self, start: int) -> list[int]:
        """The one at this position, or none where an epoch's last step is short."""
        return self._members(start)


@dataclass(frozen=True)
class TaskData(SampleData):
    listing: ListedTasks
    training_samples: Tasks
    held_out_samples: Tasks
    skipped: int

    @property
    def largest_id(self) -> int:
        return self.training_samples.largest_id

    @property
    def longest_prompt(self) -> int:
        return max(part.longest for part in (self.training, self.held_out) if part)

    def describe(self) -> dict[str, Any]:
        count = len(self.training) + len(self.held_out)
        tokens = self.training.tokens + self.held_out.tokens
        tasks = {
            "count": len(self.training),
            "held_out": len(self.held_out),
            "longest_prompt": self.longest_prompt,
            "chat_template": self.training_samples.prompter.has_template,
        }
        return describe_counts(count, tokens, self.held_out.tokens, skipped=self.skipped) | {"tasks": tasks}

    def describe_use(self, name: str, plan: Plan) -> dict[str, Any]:
        overlong = (self.training.table(phase.seq_len, True).overlong for phase in plan.phases_of(name))
        tasks = self.describe()["tasks"] | {"overlong": max(overlong, default=0)}
        epoch = self.planned_epoch_tokens(name, plan)
        return describe_epochs(plan.taken(plan.steps)[name], epoch, epoch) | {"tasks": tasks}


class StepTasks:
    """`tasks[step]` are all of a step's, whatever the rank. They follow from the plan alone."""

    def __init__(self, plan: Plan, sources: Mapping[str, TaskData]) -> None:
        self._plan = plan
        self._tasks = {name: data.training_samples for name, data in sources.items()}
        self._streams = {name: TaskStream(name, tasks, plan) for name, tasks in self._tasks.items()}

    def __getitem__(self, step: int) -> list[Task]:
        return [
            replace(self._tasks[row.source][sample], source=row.source)
            for row in self._plan.rows(step)
            for sample in self._streams[row.source].samples(row.start)
        ]
