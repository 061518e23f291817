"""A model of lehr's as the harness sees one. Tokens and cuts follow the harness's own `hf` model."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from lehr.data.answers import MARK
from lehr.data.chat import ChatEncoder
from lehr.data.sandbox import TemplateError
from lehr.data.tokenizer import Tokenizer
from lehr.engine.likelihoods import Continuation, likelihoods
from lehr.engine.scorer import Scorer
from lehr.errors import Refusal
from lehr.generation import Sampling, generate_batch
from lehr.generation.sampling import NotFinite

log = logging.getLogger(__name__)

PROMPTS_AT_ONCE = 256  # between two moves of the progress bar


@dataclass(frozen=True)
class _Generation:
    sampling: Sampling
    until: tuple[str, ...]  # texts that end an answer


class HarnessModel(TemplateLM):
    def __init__(self, scorer: Scorer, tokenizer: Tokenizer, context_length: int) -> None:
        super().__init__()
        self._scorer = scorer
        self._tokenizer = tokenizer
        self._leading_ids = tokenizer.leading_ids
        self._encoder = ChatEncoder(tokenizer)
        self._context_length = context_length
        self._has_rendered_chats = False

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.id_of("bos")
        return self._tokenizer.eos_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        """Behind the start token, if the tokenizer puts one. A chat has it only from its template."""
        ids = self._tokenizer.encode(string)
        if add_special_tokens is None:
            add_special_tokens = not self._has_rendered_chats and ids[:1] != [self.prefix_token_id]
        return self._leading_ids + ids if add_special_tokens else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without the prompt for an answer, the last message is left open for the model to go on with."""
        self._has_rendered_chats = True
        render = self._encoder.template.render
        try:
            if add_generation_prompt:
                return render(chat_history, prompt=True)
            *earlier, last = chat_history
            return render([*earlier, last | {"content": last["content"] + MARK}]).rpartition(MARK)[0]
        except TemplateError as error:
            way_out = "Choose another with --template, or leave out --chat."
            raise Refusal(f"The chat template does not take a task's messages: {error}. {way_out}") from None

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        most = self._context_length
        for texts, _, ids in requests:
            if not 0 < len(ids) <= most:
                problem = f"has {len(ids):,} tokens, and the model takes 1 to {most:,}"
                raise Refusal(f"A task's continuation {texts[1]!r:.60} {problem}. See --seq-len.")
        self._tell_of_cuts([len(context) + len(ids) - 1 for _, context, ids in requests], most)
        continuations = [
            Continuation.of(context or [self.prefix_token_id], ids, most) for _, context, ids in requests
        ]
        with tqdm(desc="Scoring", unit=" micro-batches", disable=None, leave=False) as bar:
            found = likelihoods(self._scorer, continuations, bar.update, self._tokenizer.size)
        if not np.isfinite(found.logarithms).all():
            raise NotFinite
        assert found.are_greedy is not None
        return list(zip(found.logarithms.tolist(), found.are_greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """The start token is given, and not scored."""
        owners = []
        windows = []
        for number, request in enumerate(requests):
            text = request.args[0]
            ids = self.tok_encode(text, add_special_tokens=False)
            if ids[:1] == [self.prefix_token_id]:
                ids = ids[1:]
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self._context_length, 1):
                owners.append(number)
                context, scored = make_disjoint_window(window)
                windows.append((("", text), context, scored))
        totals = [0.0] * len(requests)
        for owner, (logarithm, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[owner] += logarithm
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        for number, request in enumerate(requests):
            alike[self._generation(request)].append(number)
        texts: dict[int, str] = {}
        with tqdm(total=len(requests), desc="Generating", disable=None, leave=False) as bar:
            for generation, numbers in alike.items():
                room = self._context_length - generation.sampling.max_tokens
                whole = [self.tok_encode(requests[n].args[0]) or [self.prefix_token_id] for n in numbers]
                self._tell_of_cuts(list(map(len, whole)), room)
                for first in range(0, len(numbers), PROMPTS_AT_ONCE):
                    part = slice(first, first + PROMPTS_AT_ONCE)
                    answers = self._answers([ids[-room:] for ids in whole[part]], numbers[part], generation)
                    texts.update(zip(numbers[part], answers, strict=True))
                    bar.update(len(answers))
        return [texts[number] for number in range(len(requests))]

    def _generation(self, request: Instance) -> _Generation:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1]))
        until = tuple(filter(None, settings.pop("until")))
        max_tokens = settings.pop("max_gen_toks")
        if max_tokens >= self._context_length:
            raise Refusal(
                f"{request.task_name} asks for answers of up to {max_tokens:,} tokens, which leaves no room "
                f"for a prompt in the model's {self._context_length:,}. Raise --seq-len."
            )
        temperature = float(settings.pop("temperature", 0))
        top_k = settings.pop("top_k", None) or 0
        sampling = Sampling(max_tokens, temperature, top_k if top_k > 0 else None, settings.pop("top_p", 1.0))
        if unused := sorted(settings.keys() - {"do_sample"}):
            log.warning(f"{request.task_name}: lehr generates without its {', '.join(unused)}.")
        return _Generation(sampling, until)

    def _answers(self, prompts: list[list[int]], keys: list[int], generation: _Generation) -> list[str]:
        groups = generate_batch(
            self._scorer.model,
            prompts,
            generation.sampling,
            keys=keys,
            stop_ids=self._tokenizer.stop_ids,
            vocab_size=self._tokenizer.size,
            is_finished=partial(self._holds_any, generation.until),
        )
        stops = self._tokenizer.stop_ids
        texts = (self._text([token for token in answer.ids if token not in stops]) for [answer] in groups)
        return [postprocess_generated_text(text, list(generation.until), None) for text in texts]

    def _holds_any(self, texts: tuple[str, ...], ids: list[int]) -> bool:
        answer = self._text(ids)
        return any(text in answer for text in texts)

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.backend.decode(ids, skip_special_tokens=True)

    @staticmethod
    def _tell_of_cuts(lengths: list[int], most: int) -> None:
        if cut := sum(length > most for length in lengths):
            log.warning(
                f"{cut:,} of {len(lengths):,} prompts are over {most:,} tokens, and lose their start."
            )
