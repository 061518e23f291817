"""Chats, and templates that behave as the stock ones of three model families do."""

import json
from itertools import pairwise
from pathlib import Path

import tokenizers

from lehr.data.tokenizer import Tokenizer, byte_definition
from lehr.formats import hf_weights
from tests.support.inputs import sentences
from tests.support.models import random_model

SPECIAL = ("<|im_start|>", "<|im_end|>", "<s>", "<|head|>", "<|/head|>", "<|eot_id|>")
TEMPLATES = {
    "chatml": """{% for m in messages %}{% if loop.first and m.role != 'system' %}<|im_start|>system
Be brief.<|im_end|>
{% endif %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""",
    # It adds the start token itself, and trims each message.
    "llama3": "{{ bos_token }}{% for m in messages %}"
    "<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}",
    # Only the last answer keeps its reasoning, and it gets an empty one if it has none.
    "qwen3": """{% for m in messages %}<|im_start|>{{ m.role }}
{% set parts = m.content.split('</think>') %}
{% if m.role == 'assistant' and loop.last %}<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>
{% endif %}{{ parts[-1] }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""",
    # The system message moves to the last question, and the tag is transformers' own marker.
    "moving": "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content if loop.revindex <= 2 and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}",
}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def chats(count, seed=0):
    pairs = zip(sentences(count, seed, (1, 4)), sentences(count, seed + 1, (1, 3)), strict=True)
    return [chat(question, answer) for question, answer in pairs]


def write_tokenizer(folder, template=None):
    """Of bytes. Like Llama's, it puts a start token before every text."""
    backend = tokenizers.Tokenizer.from_str(byte_definition())
    backend.add_special_tokens(list(SPECIAL))
    settings = {"pad_token": "<|eos|>", "eos_token": "<|eos|>"} | (
        {"chat_template": TEMPLATES.get(template, template)} if template else {}
    )
    tokenizer = Tokenizer.parse(backend.to_str(), settings=settings).with_leading_bos()
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(Path(folder))
    return tokenizer


def write_base(folder="base", template=None, **sizes):
    """A pretrained model, with a template and its tokens or else with neither."""
    tokenizer = write_tokenizer(folder, template) if template else Tokenizer.parse(byte_definition())
    model = random_model(vocab_size=tokenizer.size, **sizes)
    hf_weights.export(Path(folder), model.spec, model.state_dict(), tokenizer, 256, {})
    return model


def samples_in(space, *overrides):
    """Of the whole run, as lists of (ids, labels)."""
    trainer = space.trainer(*overrides)
    batches, found = trainer.job.corpus.batches(trainer.run, trainer.plan), []
    for batch in (batches[step] for step in range(1, trainer.plan.steps + 1)):
        for ids, labels, starts in zip(batch.input_ids, batch.labels, batch.starts, strict=True):
            edges = [*starts.nonzero()[0], len(ids)]
            spans = (slice(start, end) for start, end in pairwise(edges))
            found += [
                (ids[span].tolist(), labels[span].tolist()) for span in spans if labels[span].max() >= 0
            ]
    return found, trainer.job.tokenizer


def answers_of(labels, tokenizer):
    """Each supervised stretch as text."""
    stretches = json.dumps(labels)[1:-1].split("-100")
    return [tokenizer.decode(ids) for text in stretches if (ids := json.loads(f"[{text.strip(' ,')}]"))]
