"""What sampling answers adds to a run's memory, time and disk. Each answer is taken to reach its limit."""

from typing import NamedTuple

from lehr.config import ModelSpec, Plan, Run
from lehr.config.mesh import Mesh
from lehr.config.objective import Objective
from lehr.config.reward import USUAL_MAX_TOKENS
from lehr.hardware import Hardware
from lehr.report.answers import BYTES_PER_TOKEN
from lehr.spec.decoding import DecodingRoom, copies_all_weights, has_pool

LOGIT_BYTES = 16  # of a row for each token of the vocabulary: the logits, and what a draw makes of them
FORWARD_SHARE = 1 / 3  # of a pass that also makes gradients
# A pass reads all weights, which takes as long as computing so many rows, and Python calls each layer.
FEWEST_ROWS = {"cpu": 32, "cuda": 128, "mps": 32}
LAYER_SECONDS = 5e-4


class Rollout(NamedTuple):
    """Of each step of a phase that samples."""

    phase: str
    settings: Objective
    prompts: int
    group: int
    prompt_tokens: int
    answer_tokens: int

    @property
    def distinct_tokens(self) -> int:
        """Of one prompt with its answers."""
        return self.prompt_tokens + self.group * self.answer_tokens

    def own_prompts(self, ranks: int) -> int:
        return -(-self.prompts // ranks)


class WholeModel(NamedTuple):
    held_bytes: float  # of its weights
    wide: float  # the number of those in fp32
    trained_bytes: float


def rollouts_of(run: Run) -> list[Rollout]:
    found = []
    for name, phase in run.sampling_phases.items():
        settings = run.objective_of(phase)
        if settings.group and settings.max_tokens and phase.seq_len:
            prompts = (
                run.samples_in(phase) or (phase.tokens_per_step or run.tokens_per_step or 0) // phase.seq_len
            )
            answer = min(settings.max_tokens, phase.seq_len)
            found.append(Rollout(name, settings, prompts, settings.group, phase.seq_len - answer, answer))
    return found


def sampling_bytes(run: Run, spec: ModelSpec, mesh: Mesh, model: WholeModel) -> float:
    """On each device, between two steps: a whole model if it has none, copies to read faster, the cache."""
    itemsize = 4 if run.product_type == "fp32" else 2
    room = DecodingRoom.of(spec, itemsize)
    if has_pool(spec) and copies_all_weights(spec, itemsize):
        copies = itemsize * float(spec.parameter_count)
    else:
        copies = itemsize * model.wide if itemsize == 2 else 0

    def of(prompts: int, group: int, tokens_each: int) -> float:
        rows = min(room.rows, prompts * group)
        at_once = min(prompts, -(-2 * room.rows // group))
        cache = min(room.tokens, at_once * tokens_each) * room.token_bytes
        gathered = 0 if mesh.is_whole else model.held_bytes
        return gathered + copies + cache + rows * (room.row_bytes + LOGIT_BYTES * spec.vocab_size)

    sizes = [of(each.own_prompts(mesh.size), each.group, each.distinct_tokens) for each in rollouts_of(run)]
    if run.eval.enabled and run.eval.answers:  # whose number and prompts are not known yet
        sizes.append(of(run.eval.max_tasks or room.rows, 1, run.eval.max_tokens or USUAL_MAX_TOKENS))
    return max(sizes, default=0)


def starting_model_bytes(run: Run, mesh: Mesh, model: WholeModel) -> float:
    """Of each process's main memory, for a KL term: those weights, and the trained ones while they wait."""
    has_term = any(rollout.settings.kl for rollout in rollouts_of(run))
    return 2 * model.trained_bytes * mesh.replicate / mesh.size if has_term else 0


def training_work(run: Run) -> dict[str, float]:
    """By phase, against one pass over full rows of `seq_len`."""
    work = {}
    for rollout in rollouts_of(run):
        passes = (rollout.settings.updates or 1) + (FORWARD_SHARE if rollout.settings.kl else 0)
        full = rollout.group * (rollout.prompt_tokens + rollout.answer_tokens)
        work[rollout.phase] = passes * (
            rollout.distinct_tokens / full if run.kernels.prefixes == "shared" else 1
        )
    return work


def sampling_seconds(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware, done: int) -> float:
    """Of the steps that are left."""
    most_rows = DecodingRoom.of(spec, itemsize=2).rows
    steps_left = {phase.name: min(phase.steps, max(0, phase.last_step - done)) for phase in plan.phases}
    seconds = 0.0
    for rollout in rollouts_of(run):
        flops = FORWARD_SHARE * spec.flops_per_token(rollout.prompt_tokens + rollout.answer_tokens)
        of_token = flops / hardware.flops(run.precision)
        prompts = rollout.own_prompts(hardware.count)
        passes = rollout.answer_tokens * -(-prompts * rollout.group // most_rows)
        of_pass = max(FEWEST_ROWS[hardware.kind] * of_token, LAYER_SECONDS * spec.layers)
        seconds += steps_left[rollout.phase] * max(
            prompts * rollout.distinct_tokens * of_token, passes * of_pass
        )
    return seconds


def kept_answers_bytes(run: Run, plan: Plan) -> int:
    steps = {phase.name: phase.steps for phase in plan.phases}
    return sum(
        steps[rollout.phase] * rollout.prompts * rollout.distinct_tokens * BYTES_PER_TOKEN
        for rollout in rollouts_of(run)
        if rollout.settings.reward
    )
