"""A run's plugins: that they are there and can work, what they rule out, and whether they have changed."""

import logging
from dataclasses import replace
from functools import partial

from lehr.config import ModelSpec, Plan, Run
from lehr.config.objective import NEXT_TOKEN
from lehr.engine.setup import Setup
from lehr.engine.user_code import named_code, needs_plugin_to_open, user_code
from lehr.errors import Refusal
from lehr.formats.hf_config import mismatch
from lehr.model.custom import layer_factory
from lehr.model.describe import try_longest_row
from lehr.objectives.next_token import NextToken
from lehr.objectives.table import build_objective, with_terms
from lehr.optim.torch_optimizer import TorchOptimizer, rehearse
from lehr.plugins import accepts, refusal_for
from lehr.resolve.general import check_general
from lehr.spec.custom import CustomLayerSpec
from lehr.spec.general import GeneralSpec
from lehr.spec.module import ModuleSpec

log = logging.getLogger(__name__)

STAND_IN_SIZE = 8  # of each dimension, in an optimizer's rehearsal


def with_plugin_model(run: Run) -> Run:
    """`model: NAME` is short for `model.module`, where a plugin has that name."""
    model = run.model
    if not (model and model.pretrained and model.pretrained in run.plugins):
        return run
    try:
        return replace(run, model=replace(model, base=None, module=model.pretrained.lower()))
    except Refusal as refusal:
        raise Refusal(str(refusal), f"model.{refusal.key}") from None


def check_names(run: Run) -> None:
    """Before any data is prepared."""
    for named in named_code(run):
        if named.is_built_in:
            run.plugins.check_not_hidden(named.name, named.key)
        elif named.is_plugin:
            run.plugins.find(named.name, named.key, named.built_in)
    optimizers = [named.name for named in user_code(run) if named.kind == "optimizer"]
    if run.optimizer.options and not optimizers:
        raise Refusal("has no effect on lehr's own optimizers. Remove it.", "optimizer.options")
    if optimizers and (run.optimizer.state == "8bit" or run.optimizer.offload):
        raise Refusal(
            f"`{optimizers[0]}` is a plugin's optimizer, and stores its state by itself. Remove this key, "
            "or use `adamw` or `muon`.",
            "optimizer.state" if run.optimizer.state == "8bit" else "optimizer.offload",
        )
    for key, own in {"lr": "lr", "weight_decay": "optimizer.weight_decay"}.items():
        if key in (run.optimizer.options or {}):
            raise Refusal(
                f"lehr sets this for each parameter group. Use `{own}`.", f"optimizer.options.{key}"
            )


def check_still_given(run: Run, recorded: dict[str, str]) -> None:
    """lehr's own objective of the same name would take the place of a begun run's in silence."""
    for named in named_code(run):
        if named.kind == "objective" and named.is_built_in and named.name in recorded:
            problem = f"the run began with a plugin's `{named.name}`, and not with lehr's own."
            raise Refusal(f"{problem} Name its file with --plugin, or pass `plugins=` in Python.", named.key)


def warn_of_unread_size(asked: Run, spec: ModelSpec) -> None:
    """A plugin's feed-forward layer gets `ffn_size` only if it names that argument."""
    layers = [block.ffn for block in spec.cycle if block.ffn]
    if not (asked.model and asked.model.ffn_size and layers):
        return
    for layer in layers:
        if not isinstance(layer, CustomLayerSpec) or accepts(layer_factory(layer, asked.plugins), "ffn_size"):
            return
    log.warning(f"`model.ffn_size` has no effect, as `{layers[0].kind}` has no argument of that name.")


def check_user_code(run: Run, setup: Setup, plan: Plan) -> None:
    """Refuses what would fail or have no effect, and says what the run cannot do."""
    for index, phase in enumerate(plan.phases):
        key = f"phases.{index}.objective" if run.phases[index].objective else "objective"
        asked = setup.objectives[phase.name]
        if setup.methods[phase.name] not in (None, NEXT_TOKEN):  # its feed builds it
            with_terms(NextToken(), asked, run.plugins, key)
            continue
        together = build_objective(asked, run.plugins, key).rows_together
        if phase.rows_per_step % together:
            problem = f"`{asked.name}` takes rows {together} at a time, and a step has {phase.rows_per_step}."
            raise Refusal(f"{problem} Make the batch a multiple.", key)
    if run.z_loss and all(asked.name != NEXT_TOKEN for asked in setup.objectives.values()):
        raise Refusal(f"belongs to the objective `{NEXT_TOKEN}`. Remove it, or add it to your own.", "z_loss")
    for named in user_code(run):
        if named.kind == "optimizer":
            _rehearse_optimizer(run, setup, named.name, named.key)
    if isinstance(setup.spec, GeneralSpec):
        check_general(run, setup.spec, setup)
    elif isinstance(setup.spec, ModuleSpec):
        try_longest_row(setup.spec, run.plugins, setup.longest_row)
        for key, value in {"padding_id": run.padding_id, "init.std": run.init.std}.items():
            if value is not None:
                raise Refusal("has no effect on a plugin's model. Remove it, and set it in your module.", key)
    if needs_plugin_to_open(run):
        log.warning(
            f"{mismatch(setup.spec)} Its exports are in lehr's own format, and open only with the plugin."
        )
    if run.plugins and not digests(run):
        log.warning("The run names nothing that the plugins offer, so they have no effect.")


def _rehearse_optimizer(run: Run, setup: Setup, name: str, key: str) -> None:
    """On one parameter for each group and number of dimensions."""
    groups = {parameter: group for parameter, group in setup.groups.items() if group.name == name}
    alike = {
        (group, len(setup.parameters[parameter].shape)): parameter for parameter, group in groups.items()
    }
    shapes = {parameter: (STAND_IN_SIZE,) * dimensions for (_, dimensions), parameter in alike.items()}
    if not shapes:
        return
    build = partial(
        TorchOptimizer,
        name,
        run.plugins.find(name).code,
        groups=groups,
        arguments=setup.optimizer.plugin_arguments,
    )
    try:
        rehearse(build, shapes)
    except Exception as error:
        if isinstance(error, Refusal):
            raise Refusal(str(error), error.key or key) from None
        problem = str(refusal_for(error, f"in a trial, `{name}`")).rstrip(".")
        contract = "It must take parameter groups, and step on dense gradients without a closure."
        raise Refusal(f"{problem}. {contract}", key) from error


def digests(run: Run) -> dict[str, str]:
    """A reward is none of the `user_code` that rules out layouts and kernels: it only sees text."""
    names = [named.name for named in user_code(run) if named.is_plugin]
    names += [name for reward in run.rewards.values() for name in reward.parts if name in run.plugins]
    return {name: run.plugins.find(name).digest for name in names}


def warn_of_changes(recorded: dict[str, str], found: dict[str, str], step: int) -> None:
    changed = [f"`{name}`" for name, digest in found.items() if recorded.get(name, digest) != digest]
    if changed:
        problem = f"The plugin of {', '.join(changed)} has changed since step {step:,}"
        log.warning(f"{problem}, so from here on the run may differ from an unbroken one.")
