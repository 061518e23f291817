"""All the text of a run: training and evaluation sources, with the tokenizer that they are stored under."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lehr.config import Plan, Run
from lehr.config.run import Chat, Source
from lehr.data.batch import ALL_ROWS, DataRank
from lehr.data.batches import Batches
from lehr.data.cache import Cache
from lehr.data.choices import read_questions
from lehr.data.prepare import Preparer
from lehr.data.samples import Samples, SampleStream, rows_per_pass
from lehr.data.selection import Selection
from lehr.data.stream import Stream
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import lack_of_disk
from lehr.resolve.sources import SourceData, about
from lehr.resolve.token_sources import TokenData
from lehr.resolve.tokenizer import for_scoring, open_tokenizer, with_chat

log = logging.getLogger(__name__)

EXACT_BELOW_BYTES = 100e6  # `lehr plan` tokenizes local text up to this size


@dataclass(frozen=True)
class HeldOut:
    name: str
    selection: Selection | Samples
    weight: float  # in the overall loss
    seq_len: int | None = None  # of rows of samples, where the first phase's would not do


class Corpus:
    def __init__(self, run: Run, may_estimate: bool, given: Mapping[str, Any] | None = None) -> None:
        """Lists the files; `open` tokenizes them. `given` has the sources that a program passes."""
        self.cache, self.may_estimate = Cache(run.cache), may_estimate
        self.tokenizer: Tokenizer | None = None  # None without text, or in a plan if it is yet to be trained
        self.vocab_size: int | None = None
        self.chat: Chat | None = None  # with its template chosen, if there are samples
        self.added_tokens = 0
        is_tuning = bool(run.model and run.model.pretrained)

        def find(section: str, sources: dict[str, Source], buckets: int) -> dict[str, SourceData]:
            found = {}
            for name, source in sources.items():
                listing = f"{section}.{name}", source, buckets, run.seed
                ready = TokenData.find_tokens(*listing, (given or {}).get(name), section != "sources")
                found[name] = ready or SourceData.find(*listing, self.cache, not may_estimate, is_tuning)
            return found

        self.training = find("sources", run.sources, run.eval.holdout_buckets)
        self.evaluation = find("eval.sources", run.eval.sources, 0) if run.eval.enabled else {}
        self._count_by_sample(run)
        self.questions = {}
        for name, source in run.eval.choices.items() if run.eval.enabled else ():
            with about(f"eval.choices.{name}"):
                self.questions[name] = read_questions(source)
        self.all = [*self.training.values(), *self.evaluation.values()]
        self.ready = [data for data in self.all if isinstance(data, TokenData)]
        self._texts = [data for data in self.all if not isinstance(data, TokenData)]
        may_have_samples = any(source.kind == "instructions" for source in run.sources.values())
        self._takes_chat = may_have_samples or any(d.source.has_samples or d.unreachable for d in self._texts)
        self.has_text = bool(self._texts or self.questions)
        self.warnings = [
            f"{data.key}: its files, size and fields are not checked: {data.unreachable}"
            for data in self.all
            if data.unreachable
        ]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: data.fingerprint for name, data in self.training.items()}

    @property
    def tokenizer_fingerprint(self) -> str:
        return self.tokenizer.fingerprint if self.tokenizer else ""

    @property
    def template_fingerprint(self) -> str:
        return self._preparer.chat.fingerprint if self.tokenizer and self.chat else ""

    def pinned(self, run: Run) -> Run:
        """With each source's kind, and each hub source at the commit that was listed."""
        sources, held_out = (
            {name: data.source for name, data in part.items()} for part in (self.training, self.evaluation)
        )
        return replace(run, sources=sources, eval=replace(run.eval, sources=run.eval.sources | held_out))

    def open(self, run: Run, kept_tokenizer: Path | None) -> None:
        """Gets the tokenizer, and stores samples and local text. A hub's text waits for the plan."""
        assert run.tokenizer
        training = [data for data in self.training.values() if not isinstance(data, TokenData)]
        may_train = all(self._is_worth_storing(data) for data in training)
        self.tokenizer = open_tokenizer(run, kept_tokenizer, training, self.cache, may_train)
        self.vocab_size, self.chat = run.tokenizer.train, run.chat if run.tokenizer.train else None
        if run.chat and not self._takes_chat:
            raise Refusal("has no effect, as no source has samples. Remove it.", "chat")
        if self.tokenizer is None:
            return
        with_samples, own_size = [data for data in self.all if data.source.has_samples], self.tokenizer.size
        self.tokenizer = encoding = self.tokenizer.with_tokens(run.tokenizer.add)
        if any(data.source.has_samples for data in training):
            self.tokenizer, self.chat = with_chat(encoding, run.chat or Chat(), kept_tokenizer is not None)
            encoding = self.tokenizer
        elif with_samples:
            encoding, self.chat = for_scoring(encoding, run.chat or Chat())
        else:
            self.chat = None
        self.vocab_size, self.added_tokens = self.tokenizer.size, self.tokenizer.size - own_size
        bos = self.tokenizer.leading_ids if run.separators != "eos" else []
        self._preparer = Preparer(self.cache, encoding, bos)
        for data in self.all:
            data.open_stored(self._preparer)
        whole = [data for data in self.all if data.is_stored_whole and not data.is_exact]
        self._check_room(sum(data.estimated_tokens for data in whole))
        for data in filter(self._is_worth_storing, whole):
            data.store(self._preparer)
        for data in (d for d in self._texts if d.is_exact and (d.source.has_samples or d.by_sample)):
            data.pack(self.chat or Chat(), self.tokenizer, run.seed)

    def admit(self, run: Run, vocab_size: int) -> None:
        """Checks the ids that are there already against the model's table, as it does all that are read."""
        for data in self.ready:
            data.admit(vocab_size, run.isolate_documents, self.tokenizer.eos_id if self.tokenizer else None)

    def pass_tokens(self, run: Run) -> dict[str, int]:
        """Each source's length. One whose epochs are counted is stored whole, so that the count is exact."""
        assert run.chunk_length
        for name in {name for phase in run.phases if phase.epochs for name in phase.mix or ()}:
            if self.training[name].unreachable:
                raise Refusal("its epochs cannot be counted without the hub.", self.training[name].key)
            if not (self.may_estimate or self.training[name].is_exact):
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
            for data in (data for data in self.evaluation.values() if not data.is_exact):
                data.store(self._preparer, tokens=0)
        for name, data in self.training.items():
            if not taken[name]:
                log.warning(f"{data.key}: the run takes no rows from it. Check the weights in `mix`.")
            length = self.pass_length(name, run, plan)
            if not data.source.repeat and data.is_exact and taken[name] > length:
                raise Refusal(
                    f"the run takes {taken[name]:,} tokens, and one pass has {length:,}. "
                    "Lower the budget or this source's weight, or allow repeats.",
                    f"{data.key}.repeat",
                )
        with_text = (p for p in plan.phases if not all(self.training[name].samples for name in p.mix.names))
        if (longest := max((phase.seq_len for phase in with_text), default=0)) > chunk_length:
            log.warning(
                f"Text is shuffled in chunks of {chunk_length:,} tokens; a row of {longest:,} joins several. "
                "For unbroken rows, start the run with a larger `chunk_length`."
            )

    def pass_length(self, name: str, run: Run, plan: Plan) -> int:
        """In tokens of the plan. For samples, that is their rows in the first phase that takes any."""
        data, first = self.training[name], next((p for p in plan.phases if name in p.mix.names), None)
        if data.samples and first:
            rows = len(data.samples.training.table(first.seq_len, first.by_sample).rows)
            return first.seq_len * rows_per_pass(rows, first.rows_per_step, len(first.mix.names) == 1)
        return data.pass_tokens(run.chunk_length or 1)

    def streams(self, run: Run) -> dict[str, Stream | SampleStream]:
        assert run.chunk_length
        return {
            name: SampleStream(data.samples.training, Plan(run), name)
            if data.samples
            else data.stream(run.chunk_length, run.seed)
            for name, data in self.training.items()
        }

    def batches(self, run: Run, plan: Plan, share: DataRank = ALL_ROWS) -> Batches:
        return Batches(plan, self.streams(run), run.isolate_documents, run.seed, share)

    def held_out(self, run: Run) -> list[HeldOut]:
        if not run.eval.enabled:
            return []
        if self.evaluation:
            selections = {
                name: (data.samples or data.splits[0]).training for name, data in self.evaluation.items()
            }
            weights = run.eval.mix or {name: selection.tokens for name, selection in selections.items()}
        else:
            selections = {
                name: (data.samples or data.splits[0]).held_out for name, data in self.training.items()
            }
            weights = run.eval.mix or run.phases[0].mix or {}
        lengths = {
            name: _sample_rows(name, part, run)
            for name, part in selections.items()
            if isinstance(part, Samples)
        }
        usable = {
            name: part for name, part in selections.items() if part.tokens > 1 and lengths.get(name) != 0
        }
        if lacking := selections.keys() - usable.keys():
            log.warning(f"Too little text to evaluate on: {', '.join(sorted(lacking))}.")
        total = sum(weights.get(name, 0) for name in usable)
        shares = {name: weights.get(name, 0) / total if total else 1 / len(usable) for name in usable}
        return [HeldOut(name, part, shares[name], lengths.get(name)) for name, part in usable.items()]

    def _count_by_sample(self, run: Run) -> None:
        for name in sorted(run.sources_of(by_sample=True)):
            data = self.training[name]
            data.by_sample, is_text = True, not (data.source.has_samples or data.source.has_tokens)
            if is_text:
                data.source.refuse_keys(
                    ("shuffle_window", "tokens_per_pass"), "has no effect on samples", data.key
                )
            if is_text and name in run.sources_of(by_sample=False):
                problem = "is text, which steps cannot take both by samples and by tokens."
                raise Refusal(f"{problem} Name its files a second time for the other phases.", data.key)

    def _is_worth_storing(self, data: SourceData) -> bool:
        if not self.may_estimate:
            return True
        size = sum(file.size for segment in data.segments for file in segment.inputs)
        return data.is_stored_whole and bool(data.segments) and size < EXACT_BELOW_BYTES

    def _check_room(self, tokens: int) -> None:
        needed = tokens * (2 if (self.vocab_size or 0) <= 2**16 else 4)
        if problem := lack_of_disk(self.cache.folder, needed):
            way_out = "Make room with `lehr cache`, or choose another folder with `cache` or LEHR_CACHE."
            if not self.may_estimate:
                raise Refusal(f"the token stores {problem} {way_out}", "cache")
            self.warnings.append(f"The token stores {problem} {way_out}")


def _sample_rows(name: str, samples: Samples, run: Run) -> int:
    """The row length of the first phase that trains on them, or else the longest; 0 if they make no row."""
    lengths = [phase.seq_len or 1 for phase in run.phases if name in phase.source_names]
    seq_len = lengths[0] if lengths else max(phase.seq_len or 1 for phase in run.phases)
    return seq_len if samples.table(seq_len).rows else 0
