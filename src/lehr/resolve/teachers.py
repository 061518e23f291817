"""A run's teachers: opened, held against the student's tokenizer and rows, and known again on a resume.

A phase that has no steps left needs none.
"""

import logging
from pathlib import Path

from lehr.checkpoint.folder import RunFolder
from lehr.config import ModelSpec, Plan, Run
from lehr.config.refusals import about
from lehr.config.teachers import Lesson, lessons, teachers_of, with_teacher_specs, with_teachers
from lehr.corpus.vocabulary import Vocabulary
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.formats.teacher import TeacherWeights
from lehr.history.edits import name_before_edits
from lehr.history.past import Past, PastChanged
from lehr.history.teachers import carry_teachers, with_teachers_of
from lehr.plugins import Plugins
from lehr.saved import SavedModel

log = logging.getLogger(__name__)


def names_phase(run: Run, teacher: str) -> bool:
    return teacher in map(name_before_edits, run.phase_names)


class Teachers:
    """`run` names each at its present place, and a hub's with its commit. So does `past`."""

    def __init__(self, run: Run, past: Past | None, folder: RunFolder, may_fetch: bool) -> None:
        self._may_fetch = may_fetch
        self._opened: dict[str, SavedModel] = {}
        self._plugins = run.plugins
        self._recorded = set(teachers_of(past.record.run).values()) if past else set()
        run = carry_teachers(run, past, folder) if past else run
        run = with_teachers(run, lambda _, teacher: _phase_at(teacher, run, folder) or teacher)
        before = Plan(past.baseline.resolved).phases if past else []
        done = {phase.name for phase in before if past and phase.last_step <= past.step}
        pinned = {}
        for lesson in lessons(run):
            if names_phase(run, lesson.teacher):
                _check_is_earlier(lesson, run)
            elif lesson.name not in done:
                saved = self._open(lesson)
                pinned[lesson.teacher] = saved.reference if saved.is_on_hub else lesson.teacher
                self._opened[pinned[lesson.teacher]] = saved
        run = with_teachers(run, lambda _, teacher: pinned.get(teacher, teacher))
        self.run = with_teacher_specs(run, {place: saved.spec for place, saved in self._opened.items()})
        self.past = past and with_teachers_of(run, past)

    @property
    def first(self) -> SavedModel | None:
        """That has a tokenizer, which a new student takes."""
        return next((saved for saved in self._opened.values() if saved.tokenizer_folder), None)

    def checked(self, run: Run, spec: ModelSpec, vocabulary: Vocabulary) -> Run:
        """With the spec of each that has steps to go, and that suits the student."""
        specs = {}
        phases = Plan(run).phases
        for lesson in lessons(run):
            phase = phases[lesson.place]
            if self.past and phase.last_step <= self.past.step:
                continue
            if names_phase(run, lesson.teacher):
                specs[lesson.teacher] = spec
                continue
            saved = self._open(lesson)
            with about(f"{lesson.key}.teacher"):
                _check_vocabulary(saved, spec, vocabulary)
            _check_length(saved, phase.seq_len, lesson)
            specs[lesson.teacher] = saved.spec
        return with_teacher_specs(run, specs)

    def identities(self, run: Run, may_read: bool) -> dict[str, str]:
        """By phase. It reads all weights, and refuses another teacher than a phase began with."""
        known = self.past.record.teachers if self.past else {}
        if not may_read:
            return known
        step = self.past.step if self.past else 0
        phases = Plan(run).phases
        begun = {name_before_edits(phase.name) for phase in phases if phase.steps_before < step}
        by_teacher: dict[str, str] = {}
        found = {}
        for lesson in lessons(run):
            name = name_before_edits(lesson.name)
            is_named_anew = lesson.teacher not in self._recorded and Path(lesson.teacher).exists()
            if phases[lesson.place].last_step <= step and not is_named_anew:
                continue
            if lesson.teacher not in by_teacher:
                by_teacher[lesson.teacher] = self._identity(lesson, run)
            found[name] = by_teacher[lesson.teacher]
            if name in begun and known.get(name, found[name]) != found[name]:
                change = f"{lesson.teacher} has other weights or settings than the teacher so far"
                way_back = "name that one or a copy of it, and give another to a new phase"
                raise PastChanged(f"{lesson.key}.teacher", change, step, way_back)
        return known | found

    def _identity(self, lesson: Lesson, run: Run) -> str:
        if names_phase(run, lesson.teacher):
            return f"phase {lesson.teacher}"
        with about(f"{lesson.key}.teacher"):
            return TeacherWeights(self._open(lesson).reader).identity()

    def _open(self, lesson: Lesson) -> SavedModel:
        if lesson.teacher not in self._opened:
            with about(f"{lesson.key}.teacher"):
                self._opened[lesson.teacher] = open_teacher(lesson.teacher, self._plugins, self._may_fetch)
        return self._opened[lesson.teacher]


def open_teacher(place: str, plugins: Plugins, may_fetch: bool = True) -> SavedModel:
    if Path(place).is_absolute() and not Path(place).exists():
        raise Refusal(f"{place} does not exist. Name the place where the teacher lies now.")
    saved = SavedModel.open(place, plugins)
    return saved.settled() if may_fetch else saved


def _phase_at(teacher: str, run: Run, folder: RunFolder) -> str | None:
    """A phase's own export may be named by its path, before it exists."""
    path = Path(teacher)
    is_own = path.parent.absolute() == folder.phases.absolute()
    return path.name if is_own and names_phase(run, path.name) else None


def _check_is_earlier(lesson: Lesson, run: Run) -> None:
    if lesson.teacher in map(name_before_edits, run.phase_names[lesson.place :]):
        problem = f"the phase `{lesson.teacher}` has not ended when `{lesson.name}` begins."
        raise Refusal(f"{problem} Name an earlier phase, or a trained model.", f"{lesson.key}.teacher")


def _check_vocabulary(teacher: SavedModel, spec: ModelSpec, vocabulary: Vocabulary) -> None:
    theirs = teacher.tokenizer_if_any()
    if theirs and vocabulary.size:
        difference = (
            _difference(vocabulary.tokenizer, theirs) if vocabulary.tokenizer else "it is yet to be trained"
        )
        if difference:
            way_out = (
                "Choose a teacher of the student's family. A new student takes the teacher's tokenizer if "
                "you leave `tokenizer` out."
            )
            if vocabulary.added_tokens:
                way_out = (
                    "The run adds tokens that the teacher cannot read. Leave out `tokenizer.add`, and "
                    "choose a `chat` template that adds none, such as `human`."
                )
            raise Refusal(
                f"the student's tokenizer is not that of {teacher.reference}: {difference}. {way_out}"
            )
    ids = vocabulary.size or spec.vocab_size
    if teacher.spec.vocab_size < ids:
        problem = f"the table of {teacher.reference} has {teacher.spec.vocab_size:,} rows, for {ids:,} ids."
        raise Refusal(f"{problem} Choose a teacher with the same tokenizer.")
    if not (theirs and vocabulary.size):
        lacking = "the student" if theirs else teacher.reference
        log.warning(f"As {lacking} has no tokenizer, nothing shows that the teacher reads the ids alike.")


def _difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    """Both read the student's ids, so it matters only what each id stands for."""
    own = ours.backend.get_vocab()
    other = theirs.backend.get_vocab()
    if own == other:
        return None
    first = min(number for _, number in own.items() ^ other.items())
    tokens = (each.backend.id_to_token(first) for each in (ours, theirs))
    shown = ["no token" if token is None else repr(token[:40]) for token in tokens]
    return f"id {first:,} is {shown[0]} to the student and {shown[1]} to the teacher"


def _check_length(teacher: SavedModel, seq_len: int, lesson: Lesson) -> None:
    longest = teacher.spec.longest_row
    if longest and seq_len > longest:
        problem = f"{seq_len} is more than the {longest} positions that the teacher can read."
        raise Refusal(f"{problem} Lower it.", f"phases.{lesson.place}.seq_len")
    if seq_len > teacher.context_length:
        log.warning(
            f"{lesson.name}: the rows have {seq_len:,} tokens, and the teacher was trained on "
            f"{teacher.context_length:,}. Beyond those it may teach badly."
        )
