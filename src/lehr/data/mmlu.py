"""MMLU's questions in the shapes that it is published in. The choices are listed, and letters scored."""

from collections.abc import Collection, Mapping
from string import ascii_uppercase
from typing import Any, NamedTuple

from lehr.data.cells import parsed
from lehr.data.fields import Unreadable, find_field, is_filled

SHAPES = "MMLU: question, answer, and choices, options or A to D, or those six with no header"
ORIGINAL_COLUMNS = ("question", "A", "B", "C", "D", "answer")  # of the CSV files that have no header
LEAST_COLUMNS = 4


class Layout(NamedTuple):
    """The names of a record's fields."""

    question: str
    choices: list[str]  # one that holds a list, or one for each letter
    answers: list[str]  # MMLU-Pro has both a letter and an index
    subject: str | None
    is_pro: bool

    @property
    def names(self) -> list[str]:
        return [self.question, *self.choices, *self.answers, *filter(None, [self.subject])]


class Worded(NamedTuple):
    context: str
    letters: list[str]
    answer: int


def layout_of(names: Collection[str]) -> Layout | None:
    def found(*wanted: str) -> list[str]:
        return [name for name in (find_field(names, each) for each in wanted) if name]

    columns = []
    for letter in ascii_uppercase:
        if not (column := found(letter, f"option_{letter}")):
            break
        columns.append(column[0])
    questions = found("question", "input")
    choices = found("choices", "options")[:1] or (columns if len(columns) >= LEAST_COLUMNS else [])
    answers = found("answer", "answer_index") or found("target")
    if not (questions and choices and answers):
        return None
    return Layout(questions[0], choices, answers, find_field(names, "subject"), choices == found("options"))


def worded(fields: Mapping[str, Any], layout: Layout, subject: str = "") -> Worded:
    """As the tasks `mmlu` and `leaderboard_mmlu_pro` of lm-evaluation-harness word a question."""
    question = fields[layout.question]
    if not isinstance(question, str) or not question.strip():
        raise Unreadable(f"has no text in `{layout.question}`.")
    choices = _choices(fields, layout.choices)
    letters = list(ascii_uppercase[: len(choices)])
    places = {_place(fields[name], letters) for name in layout.answers if is_filled(fields[name])}
    if len(places) != 1:
        named = " and ".join(f"`{name}`" for name in layout.answers)
        raise Unreadable(f"has {'different answers' if places else 'no answer'} in {named}.")
    lines = [f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True)]
    text = "\n".join([question if layout.is_pro else question.strip(), *lines, "Answer:"])
    if layout.subject and is_filled(fields[layout.subject]):
        subject = str(fields[layout.subject])
    if subject and not layout.is_pro:
        about = subject.replace("_", " ")
        text = f"The following are multiple choice questions (with answers) about {about}.\n\n{text}"
    return Worded(text, letters, places.pop())


def _choices(fields: Mapping[str, Any], names: list[str]) -> list[Any]:
    if len(names) == 1:
        choices = parsed(fields[names[0]])
    else:
        choices = [fields[name] for name in names]
        while len(choices) > LEAST_COLUMNS and not is_filled(choices[-1]):  # columns for other questions
            choices.pop()
    if not isinstance(choices, list) or not all(map(_is_choice, choices)):
        raise Unreadable(f"has something else than a text for each choice in {', '.join(names)}.")
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise Unreadable(f"needs 2 to {len(ascii_uppercase)} choices, and has {len(choices):,}.")
    return choices


def _is_choice(value: Any) -> bool:
    return isinstance(value, str) or (type(value) in (int, float) and is_filled(value))


def _place(answer: Any, letters: list[str]) -> int:
    """Never by a choice's own text, which is often a number or a letter itself."""
    name = str(answer).strip().upper().removesuffix(".0")
    for place, letter in enumerate(letters):
        if name in (letter, str(place)):
            return place
    raise Unreadable(
        f"has the answer `{answer!s:.40}`, which is none of its {len(letters)} choices. "
        "Give its letter, or its index from 0."
    )
