"""What the model writes as a run goes on, for its report. It changes nothing in the run."""

from collections.abc import Iterator
from contextlib import suppress

from lehr.data.chat import ChatEncoder
from lehr.engine.scorer import Scorer
from lehr.errors import Refusal
from lehr.generation import Sampling, continuation, prompt_ids
from lehr.resolve.job import Job

USUAL_PROMPT = "The"
USUAL_QUESTION = "Hello!"


def samples(job: Job, scorer: Scorer, step: int) -> Iterator[tuple[str, str]]:
    """Prompts with their continuations. A model that is split over devices cannot generate."""
    tokenizer = job.corpus.tokenizer
    settings = job.run.report
    if not (tokenizer and settings.sample_tokens) or job.hardware.count > 1:
        return
    has_samples = all(job.run.sources[name].has_samples for name in job.plan.phase(step).mix.names)
    is_chat = has_samples and not job.corpus.vocabulary.has_plain_prompts
    for prompt in settings.prompts or [USUAL_QUESTION if is_chat else USUAL_PROMPT]:
        # Neither a model that has diverged nor a prompt that is too long is a reason to end the run.
        with suppress(RuntimeError, Refusal), scorer.uncompiled():
            if is_chat:
                ids = ChatEncoder(tokenizer).prompt_ids([{"role": "user", "content": prompt}])
            else:
                ids = prompt_ids(tokenizer, prompt)
            text = "".join(
                continuation(scorer.model, tokenizer, ids, Sampling(settings.sample_tokens, top_k=40))
            )
            yield prompt, f"\n{text}" if is_chat else text
