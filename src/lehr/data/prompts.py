"""A task's prompt as the ids that a model continues, and its answer as text, in training and evaluation."""

from collections.abc import Sequence
from functools import cached_property

from lehr.data.chat import ChatEncoder, with_template
from lehr.data.sandbox import TemplateError
from lehr.data.tasks import Posed
from lehr.data.tokenizer import Tokenizer


class Prompter:
    """A prompt goes through the tokenizer's chat template if there is one, and else is plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.has_template = bool(tokenizer.chat_template)
        self.tokenizer = with_template(tokenizer, "own") if self.has_template else tokenizer

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def text(self, task: Posed) -> str:
        """Raises TemplateError."""
        if not self.has_template:
            return task.text
        prompt = task.prompt
        template = (prompt.tools and self._chat.template.for_tools) or self._chat.template
        if not (text := template.render(prompt.messages, prompt.tools, True, prompt.variables)):
            raise TemplateError("it gives an empty prompt")
        return text

    def ids(self, texts: list[str]) -> list[list[int]]:
        """A template alone adds a start token, so there are never two."""
        leading = [] if self.has_template else self.tokenizer.leading_ids
        return [leading + each.ids or [self.tokenizer.eos_id] for each in self.tokenizer.encode_all(texts)]


def answer_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """What a reward is given: without the token that has ended it."""
    has_stopped = bool(ids) and ids[-1] in tokenizer.stop_ids
    return tokenizer.decode(list(ids[:-1] if has_stopped else ids))
