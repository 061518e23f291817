"""The optimizer's settings that a run leaves open."""

from dataclasses import replace

from lehr.config import ModelSpec, Run
from lehr.config.run import Optimizer
from lehr.config.schema import filled
from lehr.config.trainable import all_parameters
from lehr.errors import Refusal, suggest

MUON_MULTIPLES = {
    "hidden": 10.0,
    "embedding": 10.0,
    "head": 10.0,
    "norm": 10.0,
    "bias": 1.0,
    "state": 10.0,
    "adapter": 10.0,
}


# For a new model. What a block adds starts at 0, and would drown the embedding if it grew like the rest.
NEW_MODEL_MULTIPLES = {"hidden": 50.0, "output": 3.0, "head": 13.0, "norm": 4.0}


SHORT_RUN = 1000  # steps


def _is_new(run: Run) -> bool:
    """Whether Muon trains a new model, at rates that nothing has set. A run that has begun has set them."""
    optimizer = run.optimizer
    is_set = "hidden" in optimizer.multiples or any(rule.name or rule.join for rule in optimizer.rules)
    return optimizer.name == "muon" and not (is_set or (run.model and run.model.pretrained))


def fill_optimizer(run: Run, spec: ModelSpec, steps: int, peak: float) -> Optimizer:
    given, parameters, is_new = run.optimizer, all_parameters(run, spec), _is_new(run)
    roles: dict[str, None] = dict.fromkeys(parameter.role for parameter in parameters.values())
    usual = {role: MUON_MULTIPLES[role] if given.name == "muon" else 1.0 for role in roles}
    known = [*roles, "output"]
    for role in given.multiples:
        if role not in known:
            raise Refusal(f"this model has no such role. {suggest('', known)}", f"optimizer.multiples.{role}")
    if is_new:
        usual |= {role: multiple for role, multiple in NEW_MODEL_MULTIPLES.items() if role in known}
        given = filled(given, momentum=0.9, momentum_warmup=100) if steps < SHORT_RUN else given
    given = replace(given, multiples=usual | given.multiples)
    if given.uses_muon:
        given = filled(given, momentum=0.95, momentum_warmup=200, muon_scaling="aspect")
    if given.name == "sgd":
        return filled(
            given, betas=(0.9, 0.95) if any(rule.name for rule in given.rules) else None, weight_decay=0.0
        )
    if given.name == "adamw":
        return filled(given, betas=(0.9, 0.95), weight_decay=0.1)
    # Decay forgets within 1 / (rate x decay) steps, which should be no less than a fifth of the run.
    decay = min(0.1, 5 / (peak * usual["hidden"] * steps))
    return filled(given, betas=(0.6, 0.99), weight_decay=float(f"{decay:.2g}"))
