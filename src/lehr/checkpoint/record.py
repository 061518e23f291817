"""What a run folder remembers of its run, so that a later launch can tell what has been edited."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from lehr.config import Plan, Run, run_from_mapping, run_to_mapping
from lehr.files import check_format

FORMAT = 1
_RUNS = ("run", "asked", "request")


@dataclass(frozen=True)
class Record:
    run: Run  # as it is trained: an edit in mid-run has become a phase of its own
    asked: Run  # as the user last wrote it
    request: Run  # the same with lehr's choices filled in
    data: dict[str, str]  # each source's fingerprint
    tokenizer: str  # its fingerprint
    hardware: str  # what precision, compilation and micro-batch were chosen for
    base_context_length: int  # of the weights that the run started from, or 0
    template: str = ""  # the fingerprint of the chat template, if there are samples
    plugins: dict[str, str] = field(default_factory=dict)  # the hash of each one that the run names

    def to_json(self) -> dict[str, Any]:
        runs = {key: run_to_mapping(getattr(self, key)) for key in _RUNS}
        return {"format": FORMAT, **vars(self), **runs}

    @classmethod
    def from_json(cls, content: dict[str, Any], path: Path) -> "Record":
        check_format(path, content, FORMAT)
        runs: dict[str, Any] = {key: run_from_mapping(content[key]) for key in _RUNS}
        names = {known.name for known in fields(cls)}
        return cls(**{name: value for name, value in content.items() if name in names} | runs)

    def context_length(self, step: int) -> int:
        """The longest row that the weights have been trained on by `step`."""
        lengths = [phase.seq_len for phase in Plan(self.run).phases if phase.steps_before < step]
        return max(self.base_context_length, *lengths)
