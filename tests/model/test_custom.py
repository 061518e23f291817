"""Plain modules as layers and as the whole model."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lehr
from lehr.model.custom import by_document
from lehr.plugins import Plugins
from lehr.saved import SavedModel
from tests.support import plugin
from tests.support.inputs import sentences, write_jsonl
from tests.support.models import TINY
from tests.support.ranks import assert_agree
from tests.support.tensors import assert_same_tensors

PLUGIN = ("--plugin", plugin.PATH)
MODELS = {
    "layers": TINY | {"ffn": "mlp2", "pattern": ["runningmean", "attention"]},
    "logits": {"module": "gpt"},
    "fused": {"module": "fusedgpt", "module_options": {"width": 24}},
    "built in": TINY | {"ffn": "squared_relu"},
}
CODE = {
    "mlp2": plugin.Mlp2,
    "runningmean": plugin.RunningMean,
    "gpt": plugin.Gpt,
    "fusedgpt": plugin.FusedGpt,
}


def trainer(*overrides, **plugins):
    return lehr.Trainer(lehr.load_run("run.yaml", *overrides), plugins=CODE | plugins)


def load(path):
    return SavedModel.open(path, Plugins.of(CODE)).load("cpu")


def test_a_document_in_a_packed_row_gets_what_it_gets_alone():
    for _ in range(30):
        x = torch.randn(3, 9, 2)
        starts = torch.rand(3, 9) < 0.3
        expected = []
        for row, opens in zip(x, starts, strict=True):
            documents = row.tensor_split(opens.nonzero()[:, 0])
            expected.append(torch.cat([document.cumsum(0) for document in documents]))
        assert_close(by_document(lambda rows: rows.cumsum(1), x, starts), torch.stack(expected))


@pytest.mark.parametrize("kind", MODELS)
def test_what_is_exported_is_what_was_trained(space, kind):
    space.write(model=MODELS[kind], optimizer="adamw")
    own = trainer()
    before = {name: weight.clone() for name, weight in own.model.named_parameters()}
    own.train()
    still = [name for name, weight in own.model.named_parameters() if torch.equal(weight, before[name])]
    assert still == [name for name in before if name == "places.weight"]

    ids = torch.randint(257, (2, 20))
    network = own.engine.model
    for path in ("out", "out/final", "out/checkpoints/step-8"):
        loaded = load(path)
        assert torch.equal(loaded.logits(loaded(ids)), network.logits(network(ids)))
    cache = loaded.new_cache()
    assert_close(torch.cat([loaded(part, cache=cache) for part in ids.split([7, 1, 12], 1)], 1), loaded(ids))

    starts = (torch.arange(20) % 12 == 0).expand(2, -1)
    assert_close(loaded(ids, starts)[:, 12:], loaded(ids[:, 12:]))


def test_a_modules_export_loads_into_the_module_itself(space):
    space.write(model="Gpt")
    assert "open only with the plugin" in space.train(*PLUGIN).err
    module = plugin.Gpt(257)
    assert module.load_state_dict(space.weights(), strict=False).missing_keys == ["head.weight"]  # tied
    step = space.json("batch", "run.yaml", *PLUGIN)["rows"][0]
    ids = torch.tensor([step["input_ids"]])
    assert_close(module(ids)[0], load("out")(ids))
    assert json.loads(Path("out/final/config.json").read_text())["format"] == 2


def test_a_buffer_of_whole_numbers_is_never_rounded(space):
    space.write(model="gpt", export="bf16")
    trainer().train()
    assert space.weights()["scale"].dtype == torch.bfloat16
    assert [load(path).module.prime.item() for path in ("out", "out/final")] == [2**61 - 1] * 2


def test_the_fused_head_trains_what_the_modules_own_logits_train(space):
    space.write(model={"module": "gpt"}, z_loss=1e-3)
    trainer("output=plain").train()
    trainer("model.module=fusedgpt", "recompute=full").train()
    assert_agree(space, "out", "plain")


def test_initial_weights_follow_the_seed_and_leave_torchs_generator_alone(space):
    def weights(*overrides):
        return trainer(*overrides).model.state_dict()

    space.write(model=MODELS["layers"])
    state = torch.get_rng_state()
    first = weights()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert_same_tensors(first, weights())
    name = "blocks.{}.ffn.module.up.weight"
    assert not torch.equal(first[name.format(0)], first[name.format(1)])
    assert not torch.equal(first[name.format(0)], weights("seed=1")[name.format(0)])


def test_a_built_module_is_trained_from_its_own_weights_and_vocabulary(space):
    module = plugin.Gpt(300)
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    space.write(model="mine")
    own = trainer(mine=module)
    assert_same_tensors(own.model.state_dict(), before)
    own.train()
    assert_same_tensors(module.state_dict(), before)
    assert space.weights()["tokens.weight"].shape == (300, 16)


def test_a_module_needs_no_linear_head(space):
    space.write(model="bigram")
    assert trainer(bigram=nn.Embedding(257, 257)).train().state == "finished"


def test_a_module_may_round_its_vocabulary_up(space):
    def rounding(vocab_size):
        sizes.append(vocab_size)
        return plugin.Gpt(-(-vocab_size // 64) * 64)

    sizes = []
    space.write(model="rounding")
    assert trainer(rounding=rounding).model.head.out_features == 320
    assert max(sizes) < 4096  # the module is really built, at each of them


def test_every_command_takes_the_plugin_and_asks_for_it(space):
    space.write(model={"module": "fusedgpt", "module_options": {"positions": 32}})
    assert "fusedgpt" in space.json("plan", "run.yaml", *PLUGIN)["not_in_transformers"]
    assert space.json("model", "Gpt", *PLUGIN)["parameters"] == sum(
        x.numel() for x in plugin.Gpt(32_000).parameters()
    )
    assert "lehr generate out --plugin" in space.train(*PLUGIN).out
    commands = [
        ("generate", "out", "--max-tokens", 50),  # more than it has positions
        ("eval", "out", "--data", "data.jsonl", "--tokens", 64),
        ("export", "out", "copy", "--format", "lehr"),
        ("anneal", "out", "--tokens", 256),
    ]
    for command in commands:
        assert "--plugin" in space.lehr(*command, expect=2).err
        space.lehr(*command, *PLUGIN)
    assert "no architecture with `fusedgpt`" in space.lehr("export", "out", "hf", *PLUGIN, expect=2).err
    assert "MAL cannot" in space.lehr("export", "out", "h", "--format", "hermes", *PLUGIN, expect=2).err
    space.lehr("report", "out")


def test_a_trained_module_is_fine_tuned_on_chats_with_lora(space):
    space.write(model="gpt", output="base")
    space.train(*PLUGIN)
    write_jsonl("chats.jsonl", [{"prompt": text[:9], "completion": text[9:14]} for text in sentences(99)])
    space.write(model="base", tokenizer=None, sources={"chats": "chats.jsonl"}, lora=2, chat="bare", lr=1e-2)
    own = trainer()
    own.train()
    base = space.weights("base")
    changed = {name for name, weight in space.weights().items() if not torch.equal(weight, base[name])}
    assert changed == {name for name in base if name.endswith((".out.weight", ".up.weight", ".down.weight"))}
    ids = torch.randint(257, (2, 20))
    assert_close(load("out")(ids), own.model(ids)[0])


class Narrowing(plugin.RunningMean):
    def forward(self, x):
        return x[..., 1:]


class Peeking(plugin.RunningMean):
    def forward(self, x):
        return self.out(x.flip(1))


class Disagreeing(plugin.FusedGpt):
    def forward(self, ids):
        return super().forward(ids)[0].tanh()


@pytest.mark.parametrize(
    ("model", "mine", "message"),
    [
        (TINY | {"ffn": "mlp3"}, None, "model.ffn: neither lehr nor a plugin has `mlp3`. Did you mean"),
        (TINY | {"pattern": ["attention", "mambo"]}, None, "model.pattern.1.mixer: .* Did you mean `mamba`"),
        (TINY | {"ffn": "mine"}, Narrowing, r"gives the shape \(2, 8, 31\). Return a tensor of \(2, 8, 32\)"),
        (TINY | {"ffn": "runningmean"}, None, "looks across positions, which only a mixer may"),
        (TINY | {"ffn": "mine"}, plugin.Mlp2(32, 8), "each block needs its own"),
        (TINY | {"ffn": "mlp2", "ffn_options": {"drop": 1}}, None, "unexpected keyword argument 'drop'"),
        ({"module": "mine"}, Disagreeing, "gives other logits in `forward`"),
        ({"module": "mine"}, lambda: "a model", "gives a str. Return a torch.nn.Module"),
        ({"module": "mine"}, lambda: 1 / 0, r"ZeroDivisionError at .*test_custom.py:\d+"),
        (
            {"module": "mine"},
            lambda size: nn.Embedding(size, 4).requires_grad_(False),
            "no parameter to train",
        ),
        ({"module": "gpt", "module_options": {"positions": 16}}, None, "on a row of 32 tokens"),
        ({"module": "gpt", "layers": 3}, None, "model.layers: has no effect on a plugin's model"),
    ],
)
def test_what_cannot_work_is_refused_before_training(space, model, mine, message):
    space.write(model=model)
    with pytest.raises(lehr.Refusal, match=message):
        trainer(mine=mine or nn.Identity)
    assert not (space.path / "out").exists()


def test_a_mixer_that_sees_its_target_and_a_weight_without_effect_bring_notices(space, caplog):
    class Spare(plugin.Mlp2):
        def __init__(self, width):
            super().__init__(width, 8)

        def forward(self, x):
            return self.down(self.up(x))

    space.write(model=TINY | {"pattern": ["peeking", "attention"], "ffn": "spare"})
    trainer(peeking=Peeking, spare=Spare).train(stop_after=2)
    assert "`peeking` is not causal" in caplog.text
    assert "`model.ffn_size` has no effect" in caplog.text
    assert caplog.text.count("does not depend on blocks.0.ffn.module.gain") == 1
