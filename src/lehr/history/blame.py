"""The cause of a refused resume in the user's terms: the key that they edited, or the file that changed."""

from collections.abc import Mapping
from pathlib import Path, PurePath

from lehr.config import Run
from lehr.data.discover import some_names
from lehr.errors import Refusal
from lehr.history.past import FIXED, FREE_KEYS, Past, PastChanged, changes, settings_of

NAMED_FILES = 3
_ALWAYS_FIXED = (*FIXED, "freeze_hf", "chat", "tokenizer")
_MAY_DECIDE_OTHERS = ("sources", "phases", "lr", "tokens_per_step", "samples_per_step")


def blamed(refusal: Refusal, asked: Run, past: Past) -> Refusal:
    """A refusal of a key that lehr has filled in becomes one of the edit that it follows from."""
    key = refusal.key or ""
    own = own_edits(asked, past)
    if key.startswith(("sources.", "eval.sources.")) or any(f"{edit}.".startswith(f"{key}.") for edit in own):
        return refusal
    is_filled_in = key in settings_of(past.baseline.resolved) and key not in settings_of(asked)
    if not (is_filled_in or isinstance(refusal, PastChanged)):
        return refusal
    for section in _ALWAYS_FIXED + (_MAY_DECIDE_OTHERS if is_filled_in else ()):
        for edit, change in own.items():
            if edit.partition(".")[0] == section and edit not in FREE_KEYS:
                effect = "" if section in _ALWAYS_FIXED else f", which changes `{key}`"
                return PastChanged(edit, change + effect, past.step)
    return refusal


def own_edits(asked: Run, past: Past) -> dict[str, str]:
    """Without those that only write out what lehr had chosen."""
    written_out = settings_of(asked).keys() - changes(past.baseline.resolved, asked).keys()
    return {
        key: text for key, text in changes(past.baseline.written, asked).items() if key not in written_out
    }


def changed_files(before: Mapping[str, str], now: Mapping[str, str], recorded_at: float) -> str | None:
    """Both have marks of content by label. An earlier lehr recorded none, and then the files' times tell."""
    if before and not before.keys() & now.keys():  # they have been moved
        before, now = ({PurePath(label).name: mark for label, mark in each.items()} for each in (before, now))
    found = {
        "changed": [label for label in now if before.get(label, now[label]) != now[label]],
        "appeared": [label for label in now if before and label not in before],
        "gone": [label for label in before if label not in now],
    }
    if not any(found.values()):
        local = (label for label in now if Path(label).is_file())
        found = {"been written since": [label for label in local if _written_at(Path(label)) > recorded_at]}
    return ", and ".join(f"{_listed(labels)} {verb}" for verb, labels in found.items() if labels) or None


def _written_at(path: Path) -> float:
    status = path.stat()
    return max(status.st_mtime, status.st_ctime)  # a copy may bring an old time of change with it


def _listed(labels: list[str]) -> str:
    return f"{some_names(labels, NAMED_FILES)} {'have' if len(labels) > 1 else 'has'}"
