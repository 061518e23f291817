"""The real llama.cpp as an oracle, where it is on PATH, and models to hand it."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from lehr.formats import hf_weights
from lehr.saved import SavedModel
from tests.support.inputs import BYTES
from tests.support.models import random_model

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def saved_model(tokenizer=BYTES, context_length=256, **keys):
    """A random one in `model`, in lehr's own format, which takes any."""
    model = random_model(**{"vocab_size": tokenizer.size} | keys)
    for bias in model.buffers():
        bias.normal_(0, 0.2)
    shutil.rmtree("model", ignore_errors=True)
    hf_weights.export(
        Path("model"), model.spec, model.state_dict(), tokenizer, context_length, {}, own_format=True
    )
    return SavedModel.open("model")


def exported(saved, dtype="fp32"):
    saved.export(Path("gguf"), "gguf", dtype)
    return Path("gguf/model.gguf")


class Server:
    def __init__(self, port):
        self.port = port

    def post(self, path, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECT.open(request, timeout=600) as reply:
            return json.loads(reply.read().decode(errors="replace"))

    def ids(self, text):
        """As a prompt gets them."""
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def prompt(self, messages, **options):
        return self.post("/apply-template", messages=messages, **options)["prompt"]

    def greedy(self, prompt, tokens, **options):
        return self.post(
            "/completion", prompt=prompt, n_predict=tokens, temperature=0, return_tokens=True, **options
        )

    def answer(self, messages, tokens):
        return self.post("/v1/chat/completions", messages=messages, max_tokens=tokens, temperature=0)

    def log_probabilities(self, ids, size):
        """Of the token after `ids`. What an earlier call has read is taken from the cache."""
        letter = [[ord("a"), 1e4]]  # the server reports only on whole characters
        (step,) = self.greedy(ids, 1, n_probs=size, logit_bias=letter)["completion_probabilities"]
        by_id = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
        return torch.tensor([by_id[id] for id in range(size)])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, port, health, **options):
    """A server on the loopback interface, from when it answers."""
    log = Path(f"server-{port}.log")
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        while not _answers(f"http://127.0.0.1:{port}{health}"):
            assert process.poll() is None, log.read_text(errors="replace")[-2000:]
            time.sleep(0.02)
        yield Server(port)
    finally:
        process.terminate()
        process.wait()


def serving(file, *flags):
    """With keys and values in fp32, so that only the file is rounded."""
    port = free_port()
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0"]
    light = ["-t", "1", "-np", "1", "--no-warmup", "--no-webui", "--fit", "off", "--threads-http", "2"]
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), *exact, *light, *flags]
    return running(command, port, "/health")


def _answers(url):
    try:
        _DIRECT.open(url, timeout=5).close()
    except OSError:
        return False
    return True
