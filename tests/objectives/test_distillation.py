"""The fused divergence against its plain twin, and against TRL's."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lehr.kernels import head_loss
from lehr.kernels.divergence import Divergence, chunk_divergence, plain_divergence
from lehr.kernels.head_loss import cross_entropy, scaled_and_capped
from lehr.kernels.native import library
from lehr.model.build import build_network
from lehr.objectives.distillation import Distillation
from lehr.objectives.head import Head, HeadKernels
from lehr.objectives.objective import Forward
from lehr.objectives.teacher import Teacher
from lehr.values import IGNORED
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import TINY, random_model
from tests.support.tensors import assert_twins, largest_tensor

HAS_NATIVE = library.IS_SUPPORTED and bool(shutil.which("g++"))
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 6e-2, torch.float16: 1e-2}
HEAD = {"head_bias": True, "tie_embeddings": False, "logit_scale": 0.7, "logit_cap": 3}
SCALE = 1.3
CAP = 5.0
each_kind = pytest.mark.parametrize("kind", [Divergence(False, 2.0), Divergence(True, 0.8)], ids=str)
each_kernel = pytest.mark.parametrize(
    "native", [False, pytest.param(True, marks=pytest.mark.skipif(not HAS_NATIVE, reason="needs g++"))]
)


class Lesson:
    def __init__(self, rows=41, teacher_rows=41, target_share=0.9, length=50):
        self.model = random_model(layers=1, vocab_size=teacher_rows, **HEAD).requires_grad_(False)
        self.ids = torch.randint(37, (3, length))
        self.labels = torch.randint(37, (3, length)).where(torch.rand(3, length) < target_share, IGNORED)
        self.tensors = [torch.randn(3, length, 8), 0.5 * torch.randn(rows, 8), torch.randn(rows)]

    def fused(self, hidden, head, kind, share=0.0):
        objective = Distillation(Teacher(self.model, torch.float32), kind, share)
        return objective.loss(Forward(self.ids, self.labels, hidden, head, self.model, 1))

    def plain(self, logits, kind, share=0.0):
        divergences = plain_divergence(logits, self.model.logits(self.model(self.ids)), kind)
        losses = (1 - share) * divergences + share * cross_entropy(logits, self.labels)
        return losses.where(self.labels != IGNORED, 0.0)


def logits_of(hidden, table, bias):
    return scaled_and_capped(F.linear(hidden, table.float(), bias), SCALE, CAP)


@each_kernel
@each_kind
@pytest.mark.parametrize(
    ("rows", "teacher_rows", "target_share", "share", "dtype"),
    [
        (41, 41, 0.9, 0.0, torch.float32),
        (48, 41, 0.3, 0.0, torch.float32),
        (41, 48, 0.9, 0.3, torch.float32),
        (48, 41, 0.9, 0.3, torch.bfloat16),
    ],
)
def test_the_fused_head_equals_its_plain_twin(
    monkeypatch, native, kind, rows, teacher_rows, target_share, share, dtype
):
    monkeypatch.setattr(head_loss, "CPU_CHUNK", 1)
    lesson = Lesson(rows, teacher_rows, target_share)
    kernels = HeadKernels.of("cpu", dtype)

    def fused(hidden, table, bias):
        objective = Distillation(Teacher(lesson.model, dtype), kind, share)
        head = Head(table, bias, kernels, SCALE, CAP)
        with library.using(native):
            return objective.loss(Forward(lesson.ids, lesson.labels, hidden, head, lesson.model, 1)).total

    def plain(*tensors):
        return lesson.plain(logits_of(*tensors), kind, share).sum()

    assert_twins(fused, plain, lesson.tensors, TOLERANCES[dtype])


@each_kind
def test_a_frozen_table_and_a_loss_scale_change_nothing(kind):
    lesson = Lesson()
    hidden, table, bias = lesson.tensors
    table = table.bfloat16()
    kernels = replace(HeadKernels.of("cuda", torch.float16), gradient_factor=torch.tensor(16.0))
    assert_twins(
        lambda hidden, bias: lesson.fused(hidden, Head(table, bias, kernels, SCALE, CAP), kind, 0.2).total,
        lambda hidden, bias: lesson.plain(logits_of(hidden, table, bias), kind, 0.2).sum(),
        [hidden, bias],
        TOLERANCES[torch.float16],
    )


@each_kind
def test_a_student_that_gives_logits_has_the_same_loss_and_parts(kind):
    lesson = Lesson(rows=48)
    hidden, table, bias = lesson.tensors
    kernels = HeadKernels.of("cpu", torch.float32)
    logits = logits_of(hidden, table, bias)
    fused = lesson.fused(hidden, Head(table, bias, kernels, SCALE, CAP), kind, 0.25)
    whole = lesson.fused(logits, Head(None, None, kernels), kind, 0.25)
    assert_close(vars(fused), vars(whole))
    assert_close(fused.token_losses, lesson.plain(logits, kind, 0.25))
    assert_close(fused.metrics["divergence"], lesson.plain(logits, kind).sum())


@each_kernel
@each_kind
def test_spare_rows_add_nothing_to_the_loss_and_are_pushed_down(native, kind):
    logits = torch.randn(5, 41)
    logits[:, 3] = -torch.inf  # as a model may mask an id
    padded = torch.cat([logits, torch.randn(5, 7)], 1)
    with library.using(native):
        losses, gradient = chunk_divergence(padded, logits, kind)
    assert losses.abs().max() < 1e-6
    assert (gradient[:, 41:] > 0).all()
    assert gradient.sum(1).abs().max() < 1e-6


def test_no_tensor_has_all_logits(monkeypatch):
    monkeypatch.setattr(head_loss, "CPU_CHUNK", 1)
    lesson = Lesson(rows=1000, teacher_rows=1000, length=200)
    hidden, table, bias = (tensor.requires_grad_() for tensor in lesson.tensors)
    with largest_tensor() as largest:
        head = Head(table, bias, HeadKernels.of("cpu", torch.float32))
        lesson.fused(hidden, head, Divergence(), 0.5).total.backward()
    assert largest.size <= 128 * 1000


@pytest.mark.slow
@each_kind
def test_losses_and_gradients_are_trls(kind):
    trl = pytest.importorskip("trl.trainer.distillation_trainer")
    lesson = Lesson()
    teacher = lesson.model
    kernels = HeadKernels.of("cpu", torch.float32)

    def theirs(hidden, table, bias):
        return trl._chunked_divergence_loss(
            hidden,
            teacher(lesson.ids),
            table,
            teacher.head_weight,
            lesson.labels != IGNORED,
            beta=float(kind.reverse),
            num_items_in_batch=1,
            student_lm_head_bias=bias,
            teacher_lm_head_bias=teacher.head_bias,
            student_logit_scale=SCALE,
            teacher_logit_scale=HEAD["logit_scale"],
            student_final_logit_softcapping=CAP,
            teacher_final_logit_softcapping=HEAD["logit_cap"],
            temperature=kind.temperature,
        )[0]

    def ours(hidden, table, bias):
        return lesson.fused(hidden, Head(table, bias, kernels, SCALE, CAP), kind).total

    assert_twins(ours, theirs, lesson.tensors)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_a_gpu_reads_no_value(precision):
    sizes = f"model={json.dumps(TINY | {'vocab_size': 320, 'layers': 1, 'logit_cap': 9})}"
    with meta_gpu() as gpu:
        job = planned(
            sizes, "phases.0={steps: 9, seq_len: 32}", "tokens_per_step=64", f"precision={precision}"
        )
        model = build_network(replace(job.engine.model.spec, vocab_size=300), 32).requires_grad_(False)
        teacher = Teacher(model, job.engine.execution.dtype)
        job.engine.step(job.batch, 1e-3, objective=Distillation(teacher, Divergence(reverse=True), 0.5))
        assert gpu.copies_to_host == 1  # the step's figures
