"""A tiny model of each family, fine-tuned by the command line on chats in its own template."""

from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from lehr.data.tokenizer import Tokenizer, byte_definition
from lehr.saved import SavedModel
from tests.support.chats import answers_of, chat, samples_in
from tests.support.inputs import write_jsonl
from tests.support.published import save_published
from tests.support.transformers_oracle import assert_equal_logits, load_strictly

pytestmark = pytest.mark.slow

# It adds the start token itself, and calls the assistant `model`.
GEMMA = """{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}
{{ m.content | trim }}<end_of_turn>
{% endfor %}{% if add_generation_prompt %}<start_of_turn>model
{% endif %}"""
# A finished conversation gets the end token after its last turn's.
PHI = """{% for m in messages %}<|{{ m.role }}|>
{{ m.content }}<|end|>
{% endfor %}{% if add_generation_prompt %}<|assistant|>
{% else %}{{ eos_token }}{% endif %}"""


def write_tokenizer(template):
    backend = tokenizers.Tokenizer.from_str(byte_definition())
    backend.add_special_tokens(["<pad>", "<bos>", "<start_of_turn>", "<end_of_turn>", "<|end|>"])
    settings = {"eos_token": "<|eos|>", "chat_template": template}
    Tokenizer.parse(backend.to_str(), settings=settings).with_leading_bos().save(Path("hf"))


def write_run(space, source, **settings):
    phases = [{"name": "main", "steps": 3, "seq_len": 96}]
    usual = {"model": "hf", "tokenizer": None, "tokens_per_step": 192, "phases": phases, "eval": "off"}
    space.write(**usual, sources={"data": source}, **settings)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("gemma-2", None),
        ("gemma-3-4b", 2),
        ("phi-4", None),
        ("phi-4-mini", 2),
        ("olmo-2", 2),
        ("olmo-3", None),
        ("granite-3", 2),
        ("smollm3", None),
        ("ministral-8b", None),
        ("ministral-3-8b", 2),
    ],
)
def test_a_fine_tune_starts_at_transformerss_loss_and_stays_in_its_family(space, name, lora):
    theirs = save_published(name)
    write_tokenizer(PHI if name.startswith("phi") else GEMMA)
    sample = chat("Which kiln anneals glass, and how long does it take?", "A lehr.")
    write_jsonl("chats.jsonl", [sample] * 8)
    write_run(space, "chats.jsonl", lora=lora)
    (ids, labels), *_ = samples_in(space, "output=unused")[0]
    with torch.no_grad():
        loss = F.cross_entropy(theirs(torch.tensor([ids])).logits[0], torch.tensor(labels))

    space.train()
    losses = space.column("loss")
    assert losses[0] == pytest.approx(loss.item(), abs=1e-4)
    assert losses[-1] < losses[0]
    tuned = load_strictly("out/final")
    assert tuned.config.model_type == theirs.config.get_text_config().model_type
    assert tuned.config.max_position_embeddings == theirs.config.get_text_config().max_position_embeddings
    assert_equal_logits(SavedModel.open("out/checkpoints/step-3").load("cpu"), tuned)


def test_a_gemma_gets_one_start_token_and_learns_to_end_its_turn(space):
    save_published("gemma-3-1b")
    write_tokenizer(GEMMA)
    write_jsonl("chats.jsonl", [chat("Kiln?", "Lehr.")] * 8)
    write_run(space, "chats.jsonl")
    samples, tokenizer = samples_in(space, "output=unused")
    ids, labels = samples[0]
    assert answers_of(labels, tokenizer) == ["Lehr.<end_of_turn>"]

    space.train()
    theirs = transformers.AutoTokenizer.from_pretrained("out/final")
    prompt = theirs.apply_chat_template(chat("Kiln?")["messages"], add_generation_prompt=True)["input_ids"]
    assert ids[: len(prompt)] == prompt
    assert ids.count(theirs.bos_token_id) == 1
    stops = load_strictly("out/final").generation_config.eos_token_id
    assert theirs.convert_tokens_to_ids("<end_of_turn>") in stops


@pytest.mark.parametrize(("answer", "trains_table"), [("Lehr.", False), ("Lehr.<|end|>", True)])
def test_a_token_past_the_bases_table_is_new_only_if_it_is_used(space, answer, trains_table):
    save_published("gemma-3-1b", vocab_size=261)
    write_tokenizer(GEMMA)
    write_jsonl("chats.jsonl", [chat("Kiln?", answer)] * 8)
    write_run(space, "chats.jsonl", lora=2)
    assert bool(space.trainer().run.lora.train) == trains_table
