"""What a run folder remembers of its run, so that a later launch can tell what has been edited."""

import json
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from lehr.checkpoint.base import Base
from lehr.config import Plan, Run, run_from_mapping, run_to_mapping
from lehr.config.schema import filled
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
    heritage: dict[str, Any] = field(default_factory=dict)  # the base's sampling settings and licence
    files: dict[str, dict[str, str]] = field(default_factory=dict)  # of each source, with marks of content
    wandb_id: str = ""  # of the run at Weights & Biases
    teachers: dict[str, str] = field(default_factory=dict)  # by phase, the hash of the model that it distils
    base: Base | None = None  # with it, checkpoints may leave the frozen weights out
    # By the step after which they were taken, the hash of the weights that a preference is measured from.
    references: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        runs = {key: run_to_mapping(getattr(self, key)) for key in _RUNS}
        plain = {known.name: getattr(self, known.name) for known in fields(self) if known.name != "base"}
        if not self.references:
            del plain["references"]
        return {"format": FORMAT, **plain, **runs} | ({"base": self.base.to_json()} if self.base else {})

    @cached_property
    def json_text(self) -> str:
        """Every checkpoint holds it, and a run of many phases has a long one and many checkpoints."""
        return json.dumps(self.to_json(), indent=2)

    @classmethod
    def from_json(cls, content: dict[str, Any], path: Path) -> "Record":
        check_format(path, content, FORMAT)
        parsed: dict[str, Any] = {key: run_from_mapping(_with_rules(content[key])) for key in _RUNS}
        for key in ("run", "request"):  # the first release had no other type, and no key for it
            parsed[key] = replace(parsed[key], export=filled(parsed[key].export, dtype="fp32"))
        if "base" in content:
            parsed["base"] = Base.from_json(content["base"])
        names = {known.name for known in fields(cls)}
        return cls(**{name: value for name, value in content.items() if name in names} | parsed)

    def context_length(self, step: int) -> int:
        """The longest row that the weights have been trained on by `step`."""
        return max(self.base_context_length, self._longest_rows[self._plan.phase(step).name])

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self.run)

    @cached_property
    def _longest_rows(self) -> dict[str, int]:
        """By the end of each phase."""
        longest = accumulate((phase.seq_len for phase in self._plan.phases), max)
        return dict(zip(self.run.phase_names, longest, strict=True))


def _with_rules(run: dict[str, Any]) -> dict[str, Any]:
    """A record that does not name a source's rules is from the time of the first."""

    def stated(sources: dict[str, Any]) -> dict[str, Any]:
        return {name: {"rules": 1} | source for name, source in sources.items()}

    evaluation = run["eval"] | {"sources": stated(run["eval"]["sources"])}
    return run | {"sources": stated(run["sources"]), "eval": evaluation}
