"""`precision: fp8`, emulated. All but the refusals need torchao, which the extra `test` leaves out."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import lehr
from lehr import hardware
from lehr.cli.outline import outlined
from lehr.config import fp8 as sizes
from lehr.config.run import Kernels
from lehr.errors import Refusal
from lehr.kernels import fp8
from tests.support import ranks
from tests.support.matrix import in_full_matrix
from tests.support.models import TINY
from tests.support.steps import Calls, disturb, results

needs_torchao = pytest.mark.skipif(not fp8.is_installed(), reason="needs torchao")
slow = partial(pytest.param, marks=pytest.mark.slow)

# q, out and the feed-forward layer are wide enough, and k and v are not. 16 divides no size.
MODEL = TINY | {"hidden_size": 40, "ffn_size": 56, "ffn_bias": True}
RUN = {"model": MODEL, "precision": "fp8", "tokens_per_step": 4 * 13, "micro_batch": 2, "lr": 1e-3}
RUN |= {"phases": [{"steps": 4, "seq_len": 13}], "eval": {"tokens": 26, "holdout": "5%"}}
RUN |= {"report": {"tensorboard": False, "sample_tokens": 2}}


def take_small_matrices(rank=0):
    hardware.cpu_has_bf16 = lambda: True
    sizes.GAINS_ABOVE = ((32, 32),)


@pytest.fixture
def small(monkeypatch, bf16_cpu):
    monkeypatch.setattr(sizes, "GAINS_ABOVE", ((32, 32),))


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def product_and_gradients(multiply, x, weight, by_output):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
    y = multiply(*leaves, None)
    return y, *torch.autograd.grad(y, leaves, by_output)


def operands(tokens):
    """Tokens of very different sizes, which one scale for all would round away."""
    x = torch.randn(1, tokens, 40) * torch.logspace(-2, 2, tokens)[:, None]
    return [each.bfloat16() for each in (x, torch.randn(72, 40), 1e-6 * torch.randn(1, tokens, 72))]


@pytest.fixture(params=["emulated", "scaled_mm"])
def multiply(request):
    """The second is the operator that a GPU calls, in a CPU's version."""
    if request.param == "scaled_mm":
        a = torch.ones(16, 16).to(torch.float8_e4m3fn)
        try:
            torch._scaled_mm(a, a.T, torch.ones(16, 1), torch.ones(1, 16), out_dtype=torch.bfloat16)
        except RuntimeError:
            pytest.skip("this torch has no row scales on a CPU")
    return fp8.fp8_linear_on("cpu", emulates=request.param == "emulated")


@needs_torchao
@pytest.mark.parametrize("tokens", [1, 13, 32, 47])
def test_any_number_of_tokens_gives_the_plain_products_to_fp8s_rounding(multiply, tokens):
    given = operands(tokens)
    found = product_and_gradients(multiply, *given)
    expected = product_and_gradients(F.linear, *(x.float() for x in given))
    assert all(0.005 < error(*pair) < 0.07 for pair in zip(found, expected, strict=True))
    assert error(found[0][0, 0], expected[0][0, 0]) < 0.07  # the smallest token


@needs_torchao
def test_a_gpus_products_get_sizes_that_16_divides_and_scales_that_are_powers_of_two(monkeypatch):
    calls = []

    def scaled_mm(a, b, scale_a, scale_b, out_dtype, **options):
        calls.append((a, b, scale_a, scale_b))
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    product_and_gradients(fp8.fp8_linear_on("cuda"), *operands(13))
    assert [(*a.shape, b.shape[1]) for a, b, *_ in calls] == [(16, 48, 80), (16, 80, 48), (80, 16, 48)]
    for a, b, *scales in calls:
        assert a.itemsize == b.itemsize == 1 and a.is_contiguous() and b.T.is_contiguous()
        assert all((scale.frexp().mantissa == 0.5).all() for scale in scales)


@needs_torchao
@pytest.mark.parametrize("zeroed", ["some rows", "x", "weight", "gradient", "all"])
def test_rows_of_zeros_give_zeros_and_no_nan(multiply, zeroed):
    given = dict(zip(("x", "weight", "gradient"), operands(19), strict=True))
    for name, tensor in given.items():
        tensor[..., ::3, :] = 0
        tensor[..., ::4] = 0
        if zeroed in (name, "all"):
            tensor.zero_()
    found = product_and_gradients(multiply, *given.values())
    expected = product_and_gradients(F.linear, *(x.float() for x in given.values()))
    for ours, plain in zip(found, expected, strict=True):
        assert ours.isfinite().all() and not ours[plain == 0].any()
        assert not plain.any() or error(ours, plain) < 0.07


@needs_torchao
def test_halving_the_micro_batch_changes_no_token_and_the_weights_gradient_little(multiply):
    x, weight, by_output = operands(64)
    y, by_x, by_weight = product_and_gradients(multiply, x, weight, by_output)
    pairs = zip(x.chunk(2, 1), by_output.chunk(2, 1), strict=True)
    halves = [product_and_gradients(multiply, half, weight, by_half) for half, by_half in pairs]
    ys, by_xs, by_weights = zip(*halves, strict=True)
    assert max(error(torch.cat(ys, 1), y), error(torch.cat(by_xs, 1), by_x)) < 1e-3
    assert error(sum(each.float() for each in by_weights), by_weight) < 0.01


@needs_torchao
@pytest.mark.slow
def test_a_run_follows_bf16_resumes_exactly_and_saves_the_same_forms(space, small):
    space.write(**RUN)
    space.train("output=bf16", "precision=bf16")
    assert space.train("output=unbroken").err.count("only emulates fp8") == 1
    space.train("--stop-after", 2)
    space.train()
    space.assert_same_run("out", "unbroken")
    assert space.column("loss") == pytest.approx(space.column("loss", "bf16"), rel=5e-3)
    assert space.column("loss") != space.column("loss", "bf16")

    def forms(output):
        folder = space.path / output
        files = sorted(folder.rglob("*.safetensors"))
        return {
            (file.relative_to(folder), name): (x.shape, x.dtype)
            for file in files
            for name, x in load_file(file).items()
        }

    assert forms("unbroken") == forms("bf16")
    assert "Resuming after step 4" in space.train("precision=bf16", "phases.0.steps=5").out


@needs_torchao
@pytest.mark.parametrize(
    ("settings", "kernels", "kinds_of_block"),
    [
        slow([], {"projections": "joined", "residual": "bf16", "casts": "once"}, 1),
        in_full_matrix(["recompute=selective"], {}, 1),
        in_full_matrix(["model=base/final", "lora={rank: 2}"], {}, 2),
    ],
    ids=["shortcuts", "selective", "lora"],
)
def test_compiled_blocks_share_a_graph_and_give_the_same(
    space, small, graphs, settings, kernels, kinds_of_block
):
    space.write(**RUN)
    if "model=base/final" in settings:
        space.train("output=base", "precision=fp32")
    trainer = space.trainer(*settings)
    disturb(trainer.model)
    engine = trainer.engine
    batch = trainer.job.batches()[1]
    engine.execute_as(replace(engine.execution, kernels=Kernels(**kernels)))
    expected = results(engine, batch)
    engine.execute_as(replace(engine.execution, compile=True))
    results(engine, batch)
    engine.model.zero_grad()
    found = results(engine, batch)
    assert graphs.frame_count == kinds_of_block
    assert max(error(found[name], value) for name, value in expected.items()) < 0.1


@needs_torchao
def test_only_a_steps_wide_matrices_are_rounded_to_fp8(space, small):
    space.write(**RUN, kernels={"projections": "joined"})
    trainer = space.trainer()
    batch = trainer.job.batches()[1].rows([0])
    with Calls("mm", note=lambda a, b: (type(a) is not torch.Tensor, *b.shape)) as step:
        trainer.engine.row_losses(batch)
    with Calls("mm", note=lambda a, b: type(a) is not torch.Tensor) as evaluation:
        trainer.engine.scorer.evaluate(batch)
    # Padded: q and out, gate with up, and down.
    assert [shape for is_fp8, *shape in step.noted if is_fp8] == [[48, 48], [48, 48], [48, 112], [64, 48]] * 2
    assert evaluation.noted and not any(evaluation.noted)


@needs_torchao
@ranks.needs_ranks
@pytest.mark.parametrize(
    "layout", [slow("shard=2"), in_full_matrix("tensor=2"), in_full_matrix("pipeline=2 context=2")]
)
def test_a_layout_agrees_with_one_process(space, small, layout):
    space.write(**RUN)
    space.train("output=one")
    ranks.train(layout, plant=take_small_matrices)
    assert space.column("loss") == pytest.approx(space.column("loss", "one"), rel=3e-3)
    assert space.column("grad_norm") == pytest.approx(space.column("grad_norm", "one"), rel=5e-2)


def outline(model, card, *settings):
    return outlined(lehr.load_run(None, f"model={model}", "precision=fp8", *settings, data="."), 1, card)


def test_on_a_gpu_it_is_compiled_and_for_wide_matrices_only(caplog):
    run, spec, *_ = outline("{base: 8b, layers: 1}", "h100", "phases.0={steps: 1, seq_len: 64}")
    assert run.compile and not caplog.text
    wide = ["ffn.down", "ffn.gate", "ffn.up", "mixer.out", "mixer.q"]
    assert sorted(sizes.fp8_layers(run, spec)) == [f"blocks.0.{name}" for name in wide]
    outline("{base: 8b, layers: 1}", "h100", "compile=false")
    assert "fp8 is slower than bf16" in caplog.text


@pytest.mark.parametrize(
    ("model", "card", "settings", "said"),
    [
        ("100m", "h100", [], "no matrix of this model would gain"),
        ("{base: 8b, layers: 1}", "h100", ["lora.base=nf4"], "no matrix of this model would gain"),
        ("{base: 8b, layers: 1}", "a100", [], "A100 cannot compute in fp8"),
    ],
)
def test_it_is_refused_where_it_cannot_gain(model, card, settings, said):
    with pytest.raises(Refusal, match=said):
        outline(model, card, *settings)


def test_without_torchao_it_is_refused_with_the_extra(space, small, monkeypatch):
    monkeypatch.setattr(fp8, "is_installed", lambda: False)
    space.write(**RUN)
    assert "pip install 'lehr[fp8]'" in space.refusal()
