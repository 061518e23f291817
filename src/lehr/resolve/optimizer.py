"""The optimizer's settings that a run leaves open."""

import math
from dataclasses import replace

from lehr.config import ModelSpec, Run
from lehr.config.optimizer import Optimizer
from lehr.config.schema import filled
from lehr.config.trainable import all_parameters
from lehr.errors import Refusal, suggest
from lehr.optim.table import OPTIMIZERS
from lehr.spec.module import ModuleSpec

MUON_MULTIPLES = {
    "hidden": 10.0,
    "embedding": 10.0,
    "head": 10.0,
    "norm": 10.0,
    "bias": 1.0,
    "state": 10.0,
    "adapter": 10.0,
    "router": 0.3,  # a faster one outruns the bias that balances it
}
SHORT_RUN = 300  # steps
LONG_RUN = 1000
# For a new model, in a short run and in a long one.
# What a block adds starts at 0, and would drown the embedding if it grew like the rest.
NEW_MODEL_MULTIPLES = {
    "hidden": (50.0, 22.0),
    "output": (3.0, 1.2),
    "embedding": (10.0, 14.0),
    "bigram": (5.0, 5.0),
    "head": (13.0, 8.0),
    "norm": (4.0, 4.0),
}
NEW_MODEL_BETA1 = (0.6, 0.8)
NEW_MODEL_TABLE_DECAY = (1.0, 0.1)  # of the matrices'. A rare token's row would fade before it comes again.
BETAS_BESIDE_MUON = (0.6, 0.99)


def fill_optimizer(run: Run, spec: ModelSpec, steps: int, peak: float) -> Optimizer:
    optimizer = run.optimizer
    multiples = _usual_multiples(run, spec, steps)
    optimizer = replace(optimizer, multiples=multiples | optimizer.multiples)
    if _is_new(run, spec):
        optimizer = filled(optimizer, betas=(_by_length(*NEW_MODEL_BETA1, steps), BETAS_BESIDE_MUON[1]))
    if _is_new(run, spec) and steps < LONG_RUN:
        optimizer = filled(optimizer, momentum=0.9, momentum_warmup=100)
    if optimizer.name == "muon":
        # Decay forgets within 1 / (rate x decay) steps, which should be no less than a fifth of the run.
        decay = min(0.1, 5 / (peak * multiples.get("hidden", MUON_MULTIPLES["hidden"]) * steps))
        optimizer = filled(optimizer, betas=BETAS_BESIDE_MUON, weight_decay=float(f"{decay:.2g}"))
        if _is_new(run, spec) and steps > SHORT_RUN and run.optimizer.weight_decay is None:
            table_decay = decay * _by_length(*NEW_MODEL_TABLE_DECAY, steps)
            optimizer = filled(optimizer, table_decay=float(f"{table_decay:.2g}"))
    if optimizer.name in OPTIMIZERS:
        optimizer = filled(optimizer, **OPTIMIZERS[optimizer.name].defaults)
    optimizer = filled(optimizer, weight_decay=0.0)
    for name in sorted(optimizer.names & OPTIMIZERS.keys()):
        optimizer = filled(optimizer, **OPTIMIZERS[name].defaults)
    return optimizer


def _usual_multiples(run: Run, spec: ModelSpec, steps: int) -> dict[str, float]:
    parameters = all_parameters(run, spec).values()
    roles = list(dict.fromkeys(parameter.role for parameter in parameters if parameter.role != "buffer"))
    keys = [parameter.rate_key for parameter in parameters if parameter.role != "buffer"]
    known = list(dict.fromkeys([*roles, "output", *keys]))
    for role in run.optimizer.multiples:
        if role not in known:
            raise Refusal(f"this model has no such role. {suggest('', known)}", f"optimizer.multiples.{role}")
    usual: dict[str, float] = {
        role: MUON_MULTIPLES[role] if run.optimizer.name == "muon" else 1.0 for role in roles
    }
    if _is_new(run, spec):
        usual |= {
            role: _by_length(*ends, steps) for role, ends in NEW_MODEL_MULTIPLES.items() if role in known
        }
    return usual


def _by_length(short: float, long: float, steps: int) -> float:
    """Between a short run and a long one, a power of the steps."""
    share = math.log(min(max(steps, SHORT_RUN), LONG_RUN) / SHORT_RUN, LONG_RUN / SHORT_RUN)
    return float(f"{short * (long / short) ** share:.2g}")


def _is_new(run: Run, spec: ModelSpec) -> bool:
    """Whether Muon trains a new model of lehr's, at rates that nothing has set, as a begun run has."""
    optimizer = run.optimizer
    is_set = "hidden" in optimizer.multiples or any(rule.name or rule.join for rule in optimizer.rules)
    is_pretrained = bool(run.model and run.model.pretrained)
    return optimizer.name == "muon" and not (is_set or is_pretrained or isinstance(spec, ModuleSpec))
