"""The marks by which other trainers' data says "do not learn this". Each is honoured or refused."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from lehr.config.run import Source
from lehr.data.cells import MAX_VALUES, parsed
from lehr.data.fields import Unreadable, has_sample_shape, is_filled, is_split, plain_name

Meaning = Literal["learn", "leave", "verdict", "unclear"]
Flags = bool | list[bool]

# What a mark says when it is true. The first that fits a name counts.
_MEANINGS: dict[Meaning | None, str] = {
    None: r"(attention|special_tokens)_mask",
    "learn": r"((loss|sample|example|turn|message|train|training)_)?weights?|loss_scale"
    r"|((step_|turn_|message_)?loss|train|training)_masks?|((compute|calculate|has|use|with)_)?loss"
    r"|((is|do|should|use_for)_)?(train|training|trainable|learn)",
    "leave": r"(is_)?(masked|ignored?|skip|skipped|excluded?|reject(ed)?)"
    r"|(no|do_not|skip|ignore)_(loss|train)",
    "verdict": r"labels?|kto_tag|thumbs_up|(is_)?(desirable|correct|good|accepted|approved|preferred|chosen)",
    "unclear": r"(.*_)?(masks?|masked|loss|trainable)(_.*)?|.*_(to|from|for|in)_train(ing)?"
    r"|train(ing)?_(on|only|turns?|roles?|indices|details?|spans?|flags?)(_.*)?",
}
_ANSWER = "(responses?|answers?|outputs?|completions?|texts?|messages|conversations?)"
_PREFERRED = re.compile(rf"({_ANSWER}_)?(chosen|preferred|accepted)(_{_ANSWER})?|response_j")
_REJECTED = re.compile(rf"({_ANSWER}_)?(reject(ed)?|(non_?|dis|un)preferred)(_{_ANSWER})?|response_k")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_VERDICTS = (
    _FLAGS
    | dict.fromkeys(("good", "correct", "desirable", "chosen"), True)
    | dict.fromkeys(("bad", "incorrect", "wrong", "undesirable", "rejected"), False)
)
_PREFERENCE = "is preference data ({}), which the source is not read as. To learn from it, set `kind: {}`."


class Preference(Unreadable):
    is_preference = True


@lru_cache(maxsize=1024)
def meaning_of(name: str) -> Meaning | None:
    plain = plain_name(name)
    return next((meaning for meaning, names in _MEANINGS.items() if re.fullmatch(names, plain)), None)


@lru_cache(maxsize=1024)
def is_rejected_answer(name: str) -> bool:
    return bool(_REJECTED.fullmatch(plain_name(name)))


def may_be_mark(name: str) -> bool:
    return bool(meaning_of(name)) or is_rejected_answer(name)


def is_preferred_answer(name: str) -> bool:
    return bool(_PREFERRED.fullmatch(plain_name(name)))


def _flags_in(name: str, value: Any) -> Flags | None:
    """A mark's true or false in any spelling, or a list of them, also as a CSV cell has it. Else None."""
    is_verdict = meaning_of(name) == "verdict"

    def flag(item: Any) -> bool | None:
        try:
            return {1.0: True, 0.0: False, -1.0: False if is_verdict else None}.get(float(item))
        except (TypeError, ValueError, OverflowError):
            words = _VERDICTS if is_verdict else _FLAGS
            return words.get(item.strip().lower()) if isinstance(item, str) else None

    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = value[1:-1].replace(",", " ").split(maxsplit=MAX_VALUES)
    if not isinstance(value, list):
        return flag(value)
    flags = [each for each in map(flag, value) if each is not None]
    return flags if value and len(flags) == len(value) else None


def read_marks(fields: Mapping[str, Any], of_text: bool = False) -> dict[str, Flags]:
    """For each mark among the fields, whether it says to learn.

    Beside a plain text, a `label` is a class, and a `weight` of 0.5 may be anything.
    """
    marks: dict[str, Flags] = {}
    for name, value in fields.items():
        meaning = meaning_of(name)
        if not meaning or (of_text and meaning == "verdict") or not is_filled(value):
            continue
        flags = _flags_in(name, value)
        if flags is None and (of_text or not _is_surely_a_mark(name, value)):
            continue
        if flags is None or meaning == "unclear" or (meaning == "verdict" and flags is not True):
            raise Unreadable(
                f"has `{name:.60}: {_shown(value)}`, which may mean that something is not to be learnt. "
                "Write `weight` as 0 or 1 in its place, or list it in the source's `ignore_fields`."
            )
        if meaning == "leave":
            flags = [not flag for flag in flags] if isinstance(flags, list) else not flags
        marks[name] = flags
    return marks


def read_weight(value: Any, name: str) -> Flags:
    """Of the field that is a sample's `weight`, which may be a verdict like `label: bad`."""
    flags = _flags_in(name, value)
    return read_marks({"weight": value})["weight"] if flags is None else flags


def read_label(value: Any, name: str) -> bool:
    """Whether the answer is desirable."""
    flag = _flags_in("label", value)
    if not isinstance(flag, bool):
        raise Unreadable(
            f"has `{name:.60}: {_shown(value)}`, which says neither that its answer is good nor that it is "
            "bad. Write true or false. If it is no verdict, list it in the source's `ignore_fields`."
        )
    return flag


def _is_surely_a_mark(name: str, value: Any) -> bool:
    """Although it is neither true nor false."""
    if plain_name(name) == "mask":  # NeMo's names the role that is not learnt
        return str(value).lower() not in ("user", "human")
    meaning = meaning_of(name)
    return meaning in ("learn", "leave") or (meaning == "unclear" and isinstance(value, list | dict))


def each_flag(marks: Mapping[str, Flags]) -> list[bool]:
    return [flag for flags in marks.values() for flag in (flags if isinstance(flags, list) else [flags])]


def record_marks(
    fields: Mapping[str, Any], others: Mapping[str, Any], source: Source, is_sample: bool
) -> dict[str, Flags]:
    """The marks among the `others`, which nothing else uses. Preference data is refused."""
    if not any(map(may_be_mark, others)):
        return {}
    if _names_its_answer(source):
        others = {name: value for name, value in others.items() if not is_rejected_answer(name)}
    _refuse_pairs(fields, others)
    if is_sample or has_sample_shape(others):
        _refuse_verdicts(others)
    return read_marks(others, of_text=not is_sample)


def with_marked_columns(needed: list[str], names: list[str], source: Source) -> list[str]:
    """The columns of a table to read. Preference data is read whole, so that its refusal can advise."""
    left = [name for name in names if name not in source.ignore_fields]
    if any(map(is_rejected_answer, left)) and not _names_its_answer(source):
        return needed + left
    return needed and needed + [name for name in left if meaning_of(name) or is_split(name)]


def _names_its_answer(source: Source) -> bool:
    """Then the user has chosen between the two of a pair."""
    holders = (path.partition(".")[0] for path in (*source.fields.values(), *source.text_fields))
    return any(is_preferred_answer(name) or is_rejected_answer(name) for name in holders)


def _refuse_pairs(fields: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    answers = [name for name, value in others.items() if not isinstance(value, bool)]
    rejected = next(filter(is_rejected_answer, answers), None)
    chosen = next(filter(is_preferred_answer, answers), None)
    if rejected and (chosen or not meaning_of(rejected) or _flags_in(rejected, others[rejected]) is None):
        way_out = _way_to_chosen(fields, chosen) if chosen else f"ignore_fields: [{rejected}]"
        raise Preference(
            _PREFERENCE.format(f"`{rejected}` has an answer to avoid", "pairs")
            + f" To imitate the better answers alone, set the source's `{way_out}`."
        )


def _refuse_verdicts(others: Mapping[str, Any]) -> None:
    """Unpaired preference data. Its good half alone is ordinary data."""
    for name, value in others.items():
        flags = _flags_in(name, value) if meaning_of(name) == "verdict" else None
        if flags is not None and not all(each_flag({name: flags})):
            raise Preference(
                _PREFERENCE.format(f"`{name}: {_shown(value)}` marks its answer as bad", "labelled")
                + f" To learn the good answers alone, set the source's `fields: {{weight: {name}}}`."
                f" If it is no verdict, set `ignore_fields: [{name}]`."
            )


def _way_to_chosen(fields: Mapping[str, Any], chosen: str) -> str:
    names = {plain_name(name): name for name, value in fields.items() if is_filled(value)}
    has_question = re.search(r"""["'](role|from)["']\s*:\s*["'](user|human)""", str(fields[chosen]))
    if has_question:
        return f"fields: {{messages: {chosen}}}"
    if "instruction" in names:
        return f"fields: {{output: {chosen}}}"
    for usual in ("prompt", "messages", "conversations", "conversation", "question", "query", "input"):
        if name := names.get(usual):
            is_nested = isinstance(parsed(fields[name]), Mapping)  # as OpenAI has it
            path = f"{name}.messages" if is_nested else name
            return f"fields: {{prompt: {path}, completion: {chosen}}}"
    return f"field: {chosen}"


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:40]
