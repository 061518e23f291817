"""All the text of a run: training and evaluation sources, with the tokenizer that they are stored under."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from lehr.config import Plan, Run
from lehr.config.run import Source
from lehr.data.batches import Batches
from lehr.data.cache import Cache
from lehr.data.prepare import Preparer
from lehr.data.selection import Selection
from lehr.data.stream import Stream
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import lack_of_disk
from lehr.resolve.sources import SourceData
from lehr.resolve.tokenizer import open_tokenizer

log = logging.getLogger(__name__)

EXACT_BELOW_BYTES = 100e6  # `lehr plan` tokenizes local text up to this size


@dataclass(frozen=True)
class HeldOut:
    name: str
    selection: Selection
    weight: float  # in the overall loss


class Corpus:
    def __init__(self, run: Run, may_estimate: bool) -> None:
        """Lists the files; `open` tokenizes them."""
        self.cache, self.may_estimate = Cache(run.cache), may_estimate
        self.tokenizer: Tokenizer | None = None  # None only in a plan, if it is yet to be trained
        self.vocab_size: int | None = None

        def find(section: str, sources: dict[str, Source], buckets: int) -> dict[str, SourceData]:
            return {
                name: SourceData.find(
                    f"{section}.{name}", source, buckets, run.seed, self.cache, not may_estimate
                )
                for name, source in sources.items()
            }

        self.training = find("sources", run.sources, run.eval.holdout_buckets)
        self.evaluation = find("eval.sources", run.eval.sources, 0) if run.eval.enabled else {}
        self.all = [*self.training.values(), *self.evaluation.values()]
        self.warnings = [
            f"{data.key}: its files, size and fields are not checked: {data.unreachable}"
            for data in self.all
            if data.unreachable
        ]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: data.fingerprint for name, data in self.training.items()}

    def pinned(self, run: Run) -> Run:
        """With each hub source at the commit that was listed."""
        sources, held_out = (
            {name: data.source for name, data in part.items()} for part in (self.training, self.evaluation)
        )
        return replace(run, sources=sources, eval=replace(run.eval, sources=run.eval.sources | held_out))

    def open(self, run: Run, kept_tokenizer: Path | None) -> None:
        """Gets the tokenizer and stores the local sources. Hub sources wait until the plan is known."""
        training = list(self.training.values())
        may_train = all(self._is_worth_storing(data) for data in training)
        self.tokenizer = open_tokenizer(run, kept_tokenizer, training, self.cache, may_train)
        assert run.tokenizer
        self.vocab_size = self.tokenizer.size if self.tokenizer else run.tokenizer.train
        if self.tokenizer is None:
            return
        bos = self.tokenizer.leading_ids if run.separators == "bos_eos" else []
        self._preparer = Preparer(self.cache, self.tokenizer, bos)
        for data in self.all:
            data.open_stored(self._preparer)
        local = [data for data in self.all if not data.source.hub and not data.is_exact]
        self._check_room(sum(data.estimated_tokens for data in local))
        for data in filter(self._is_worth_storing, local):
            data.store(self._preparer)

    def pass_tokens(self, run: Run) -> dict[str, int]:
        """Each source's length. One whose epochs are counted is stored whole, so that the count is exact."""
        assert run.chunk_length
        for name in {name for phase in run.phases if phase.epochs for name in phase.mix or ()}:
            if self.training[name].unreachable:
                raise Refusal("its epochs cannot be counted without the hub.", self.training[name].key)
            if not self.may_estimate:
                self.training[name].store(self._preparer)
        return {name: data.pass_tokens(run.chunk_length) for name, data in self.training.items()}

    def store_for(self, run: Run, plan: Plan) -> None:
        """Stores hub sources as far as the plan reads them, and checks what it takes of each source."""
        assert run.chunk_length
        taken, chunk_length = plan.taken(plan.steps), run.chunk_length
        remote = {name: data for name, data in self.training.items() if data.source.hub and not data.is_exact}
        self._check_room(
            sum(
                max(
                    0,
                    min(taken[name], data.pass_tokens(chunk_length) or taken[name])
                    - data.stored_tokens(chunk_length),
                )
                for name, data in remote.items()
            )
        )
        if not self.may_estimate:
            for name, data in remote.items():
                data.store(self._preparer, taken[name], chunk_length)
            for data in self.evaluation.values():
                data.store(self._preparer, tokens=0)
        for name, data in self.training.items():
            if not taken[name]:
                log.warning(f"{data.key}: the run takes no rows from it. Check the weights in `mix`.")
            length = data.pass_tokens(chunk_length)
            if not data.source.repeat and data.is_exact and taken[name] > length:
                raise Refusal(
                    f"the run takes {taken[name]:,} tokens, and one pass has {length:,}. "
                    "Lower the budget or this source's weight, or allow repeats.",
                    f"{data.key}.repeat",
                )
        if (longest := max(phase.seq_len for phase in plan.phases)) > chunk_length:
            log.warning(
                f"Text is shuffled in chunks of {chunk_length:,} tokens; a row of {longest:,} joins several. "
                "For unbroken rows, start the run with a larger `chunk_length`."
            )

    def streams(self, run: Run) -> dict[str, Stream]:
        assert run.chunk_length
        return {name: data.stream(run.chunk_length, run.seed) for name, data in self.training.items()}

    def batches(self, run: Run, plan: Plan) -> Batches:
        return Batches(plan, self.streams(run), run.isolate_documents, run.seed)

    def held_out(self, run: Run) -> list[HeldOut]:
        if not run.eval.enabled:
            return []
        if self.evaluation:
            selections = {name: data.splits[0].training for name, data in self.evaluation.items()}
            weights = run.eval.mix or {name: selection.tokens for name, selection in selections.items()}
        else:
            selections = {name: data.splits[0].held_out for name, data in self.training.items()}
            weights = run.eval.mix or run.phases[0].mix or {}
        usable = {name: selection for name, selection in selections.items() if selection.tokens > 1}
        if lacking := selections.keys() - usable.keys():
            log.warning(f"Too little text to evaluate on: {', '.join(sorted(lacking))}.")
        total = sum(weights.get(name, 0) for name in usable)
        return [HeldOut(name, part, weights.get(name, 0) / total) for name, part in usable.items() if total]

    def _is_worth_storing(self, data: SourceData) -> bool:
        if not self.may_estimate:
            return True
        return not data.source.hub and sum(file.size for file in data.segments[0].inputs) < EXACT_BELOW_BYTES

    def _check_room(self, tokens: int) -> None:
        needed = tokens * (2 if (self.vocab_size or 0) <= 2**16 else 4)
        if problem := lack_of_disk(self.cache.folder, needed):
            way_out = "Make room with `lehr cache`, or choose another folder with `cache` or LEHR_CACHE."
            if not self.may_estimate:
                raise Refusal(f"the token stores {problem} {way_out}", "cache")
            self.warnings.append(f"The token stores {problem} {way_out}")
