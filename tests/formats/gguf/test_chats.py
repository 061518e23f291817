"""A served model gets lehr's prompt, gives lehr's answer and stops: in llama.cpp, and in Ollama."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from lehr.data.chat import ChatEncoder, with_template
from lehr.data.own_templates import PLAIN
from lehr.formats.gguf.chat import trial_chats
from lehr.saved import SavedModel
from tests.support.chats import TEMPLATES, chat, write_tokenizer
from tests.support.downloads import download_or_skip
from tests.support.inputs import write_jsonl
from tests.support.llama_cpp import exported, free_port, needs_llama_cpp, running, saved_model, serving

pytestmark = pytest.mark.slow
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on PATH")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {"What cools?": "The glass cools.", "And where?": "In a long kiln."}
THINKING = TEMPLATES["chatml"] + "{% if enable_thinking is false %}<think></think>{% endif %}"
# A template, and its `chat.variables`.
SERVED = {name: (text, {}) for name, text in TEMPLATES.items()} | {
    "thinking": (THINKING, {}),
    "not-thinking": (THINKING, {"enable_thinking": False}),
    "variables": (
        "{{ mood }} {{ date_string }} {{ tags | join }}" + TEMPLATES["chatml"],
        {"mood": 'so "kühl"\n', "date_string": "then", "tags": ("a", "b")},
    ),
    "transformers-variables": (
        "{{ pad_token }}{{ 'tools' if tools is not none }}{{ 'think' if enable_thinking }}"
        + TEMPLATES["chatml"],
        {},
    ),
    "dated": ("{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + TEMPLATES["chatml"], {}),
    "quotes": ('"""\nSYSTEM "x" {{ "{{ .Prompt }} \\t\\u200b {" }}' + TEMPLATES["chatml"] + '"""', {}),
}


def served_model(name):
    text, variables = SERVED[name]
    return saved_model(with_template(write_tokenizer("tokenizer", text), "own", variables))


def encoder_of(saved):
    return ChatEncoder(with_template(saved.tokenizer(), "own"))


def assert_same_prompts(server, saved):
    encoder = encoder_of(saved)
    for messages in trial_chats():
        assert server.ids(server.prompt(messages)) == encoder.prompt_ids(messages)


def assert_same_answer(space, server, model, question):
    """Returns it."""
    ours = space.json("generate", model, "--chat", "--prompt", question, "--temperature", 0)["text"]
    messages = chat(question)["messages"]
    reply = server.answer(messages, tokens=60)
    assert reply["choices"][0]["message"]["content"].lstrip(" ") == ours
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["prompt_tokens"] == len(encoder_of(SavedModel.open(model)).prompt_ids(messages))
    return ours


def printed_by(program, question):
    flags = ["--jinja", "--single-turn", "--temp", "0", "--threads", "1", "--prompt", question]
    command = [program, "--model", "gguf/model.gguf", *flags]
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, encoding="utf-8")


def teach_to_chat(space, template):
    """Pretrained with a tokenizer of its own and a start token, then fine-tuned in `chatty`."""
    space.write(
        tokenizer={"train": 320}, separators="bos_eos", eval="off", phases=[{"steps": 4, "seq_len": 128}]
    )
    space.train()
    write_jsonl("chats.jsonl", [chat(*pair) for pair in ANSWERS.items()] * 80)
    settings = [f"chat.template={template}", "eval=off", "lr=1e-2", "samples_per_step=4", "phases.0.steps=40"]
    space.lehr(
        "train", "--model", "out", "--data", "chats.jsonl", "--output", "chatty", "precision=fp32", *settings
    )
    space.lehr("export", "chatty", "gguf", "--format", "gguf")


@needs_llama_cpp
@pytest.mark.parametrize("template", PLAIN)
def test_a_model_that_lehr_taught_to_chat_answers_alike_and_stops(space, template):
    teach_to_chat(space, template)
    with serving("gguf/model.gguf") as server:
        assert_same_prompts(server, SavedModel.open("chatty"))
        for question, answer in ANSWERS.items():
            assert assert_same_answer(space, server, "chatty", question) == answer
    if template == "roles":  # the usual one for lehr's own tokenizers
        for program in ("llama-cli", "llama-completion"):
            assert answer in printed_by(program, question)


@needs_llama_cpp
def test_a_published_model_answers_alike_and_stops(space):
    download_or_skip(SMOLLM2)
    space.lehr("export", SMOLLM2, "gguf", "--format", "gguf")
    with serving("gguf/model.gguf", "-c", "256") as server:
        assert_same_prompts(server, SavedModel.open(SMOLLM2))
        assert "Paris" in assert_same_answer(space, server, SMOLLM2, "What is the capital of France?")
    shutil.rmtree("gguf")


@needs_llama_cpp
@pytest.mark.parametrize("name", SERVED)
def test_llama_cpps_jinja_gives_lehrs_prompts(name):
    saved = served_model(name)
    with serving(exported(saved)) as server:
        assert_same_prompts(server, saved)
        if name == "thinking":
            prompt = server.prompt(trial_chats()[0], chat_template_kwargs={"enable_thinking": False})
            assert prompt.endswith("</think>")


@needs_llama_cpp
def test_tools_reach_lehrs_own_template():
    saved = saved_model(with_template(write_tokenizer("tokenizer"), "chatml"))
    schema = {"type": "object", "properties": {"shape": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "cut", "description": "Cuts.", "parameters": schema}}]
    call = {"type": "function", "function": {"name": "cut", "arguments": {"shape": "disc"}}}
    messages = chat("Cut it.", "")["messages"]
    messages[-1]["tool_calls"] = [call]
    messages.append({"role": "tool", "content": "Done."})
    expected = encoder_of(saved).template.render(messages, tools, prompt=True)
    with serving(exported(saved)) as server:
        assert server.ids(server.prompt(messages, tools=tools)) == saved.tokenizer().encode(expected)


@needs_llama_cpp
def test_a_model_without_a_template_goes_on_with_a_text_as_in_lehr(space):
    space.write(
        separators="bos_eos", tokenizer={"train": 320}, lr=1e-2, phases=[{"steps": 30, "seq_len": 64}]
    )
    space.train()
    space.lehr("export", "out", "gguf", "--format", "gguf", "--dtype", "fp32")
    ours = space.json("generate", "out", "--prompt", "7 the glass", "--temperature", 0, "--max-tokens", 12)
    with serving("gguf/model.gguf") as server:
        assert server.greedy("7 the glass", 12)["content"] == ours["text"] != ""


@needs_llama_cpp
def test_llama_cpp_stops_at_each_of_six_tokens_and_samples_as_the_base_did():
    tokenizer = write_tokenizer("tokenizer").with_tokens([f"<{number}>" for number in range(6)])
    saved_model(tokenizer)
    *stops, other = range(tokenizer.size - 6, tokenizer.size)
    Path("model/generation_config.json").write_text(
        f'{{"eos_token_id": {stops}, "temperature": 0.5, "top_k": 7}}'
    )
    with serving(exported(SavedModel.open("model"))) as server:
        for token in (tokenizer.eos_id, *stops, other):
            reply = server.greedy("a", 2, logit_bias=[[token, 1e4]])
            assert reply["stop_type"] == ("limit" if token == other else "eos")
        settings = server.post("/completion", prompt="a", logit_bias=[[stops[0], 1e4]])["generation_settings"]
    assert (settings["temperature"], settings["top_k"]) == (0.5, 7)


@contextmanager
def ollama():
    """A server of the test's own, with a function that gives it the export in `gguf`."""
    port = free_port()
    own = {"HOME": str(Path.cwd()), "OLLAMA_MODELS": str(Path("models").absolute()), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_HOST": f"127.0.0.1:{port}"}

    def create(name):
        subprocess.run(["ollama", "create", name, "-f", "gguf/Modelfile"], env=environment, check=True)

    with running(["ollama", "serve"], port, "/", env=environment) as server:
        yield server, create


@needs_ollama
def test_ollama_gives_lehrs_prompts_and_answers_and_stops(space):
    def reply(server, model, messages, **options):
        greedy = {"temperature": 0, "num_predict": 40, "num_thread": 1}
        return server.post(
            "/api/chat", model=model, messages=messages, stream=False, options=greedy, **options
        )

    teach_to_chat(space, "roles")
    with ollama() as (server, create):
        create("chatty")
        for question, answer in ANSWERS.items():
            messages = chat(question)["messages"]
            found = reply(server, "chatty", messages)
            assert (found["message"]["content"], found["done_reason"]) == (answer, "stop")
            assert found["prompt_eval_count"] == len(
                encoder_of(SavedModel.open("chatty")).prompt_ids(messages)
            )
        saved = served_model("quotes")
        shutil.rmtree("gguf")
        exported(saved)
        create("quotes")
        for messages in trial_chats():
            found = reply(server, "quotes", messages, _debug_render_only=True, truncate=False)
            assert found["_debug_info"]["rendered_template"] == encoder_of(saved).template.render(
                messages, prompt=True
            )
