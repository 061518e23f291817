"""Every key of the run file has its own effect.

A key is either a row of one of the tables of cases here, or `SHOWN_BY` names the test that shows its effect.
"""

import ast
import copy
import hashlib
import itertools
import json
import math
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F

import lehr
from lehr.config import Run
from lehr.config.schema import _dotted_keys
from tests.support import plain_training
from tests.support.files import REPOSITORY
from tests.support.inputs import EOS, sentences, write_jsonl

# Key → a value other than the usual one. The first step's loss must be that of a plain model.
MODEL_CASES = {
    "model.vocab_size": 400,
    "model.hidden_size": 32,
    "model.layers": 3,
    "model.tie_embeddings": False,
    "model.embedding_scale": 3,
    "model.position_table": 32,
    "model.bigram_table": 32,
    "model.final_norm": "none",
    "model.final_norm_eps": 0.5,
    "model.head_bias": True,
    "model.logit_scale": 0.3,
    "model.logit_cap": 2,
}
# Likewise, once for all layers and once in `model.pattern` for the first alone.
BLOCK_CASES = {
    "model.mixer": "mamba",
    "model.heads": 2,
    "model.kv_heads": 1,
    "model.head_dim": 8,
    "model.qk_norm": True,
    "model.positions": "none",
    "model.rope_base": 2,
    "model.rope_share": 0.5,
    "model.rope_scaling.factor": 9,
    "model.window": 2,
    "model.causal": False,
    "model.attention_bias": True,
    "model.attention_out_bias": True,
    "model.attention_gate": True,
    "model.ffn_size": 32,
    "model.activation": "relu",
    "model.gated": False,
    "model.ffn_bias": True,
    "model.norm": "layer",
    "model.norm_eps": 0.5,
    "model.norm_position": "post",
    "model.residual": False,
    "model.residual_scale": 0.3,
    "model.qk_norm_across_heads": True,
    "model.attention_scale": 0.1,
    "model.attention_cap": 0.5,
}
MAMBA_CASES = {
    "model.state_size": 3,
    "model.conv_size": 2,
    "model.expand": 1,
    "model.dt_rank": 3,
    "model.mamba_norms": True,
}
# Key → with which parts of the blocks alive it changes the loss.
DROPOUT_CASES = {
    "model.embedding_dropout": {"neither", "mixer", "ffn"},
    "model.attention_dropout": {"mixer"},
    "model.ffn_dropout": {"ffn"},
    "model.dropout": {"mixer", "ffn"},
}
# Key → a value. The trained weights must be those of a plain loop.
TRAINING_CASES = {
    "optimizer.name": "adamw",
    "optimizer.weight_decay": 0.9,
    "optimizer.table_decay": 0.9,
    "optimizer.clip": 0,
    "optimizer.betas": [0.1, 0.5],
    "optimizer.eps": 0.1,
    "optimizer.momentum": 0.3,
    "optimizer.momentum_warmup": 0,
    "optimizer.muon_scaling": "none",
    "optimizer.multiples": {"hidden": 2, "head": 3, "norm": 0, "output": 9},
    "optimizer.no_decay": [],
    "optimizer.rules.0.match": "*down*",
    "optimizer.rules.0.name": "adamw",
    "optimizer.rules.0.multiple": 0,
    "optimizer.rules.0.weight_decay": 0.9,
    "optimizer.rules.0.join": True,
    "optimizer.rules.0.transpose": True,
    "z_loss.weight": 0.5,
    "z_loss.shifted": True,
    "padding_id": ord(" "),
    "freeze_hf": ["down_proj"],
    "isolate_documents": True,
    "phases.1.reset_optimizer": True,
}
USUAL_SCHEDULE = {"peak": 0.01, "warmup": 2, "decay": "linear", "decay_span": 4, "decay_start": 3}
USUAL_RATES = [5, 10, 10, 10, 7.5, 5, 2.5, 0]
# Key → its settings, and the eight steps' rates in thousandths. Once at the top and once in a phase.
SCHEDULE_CASES = {
    "lr.peak": ({"peak": 0.1}, [50, 100, 100, 100, 75, 50, 25, 0]),
    "lr.warmup": ({"warmup": 3}, [10 / 3, 20 / 3, 10, 10, 7.5, 5, 2.5, 0]),
    "lr.warmup_ratio": ({"warmup": None, "warmup_ratio": 0.3}, [10 / 3, 20 / 3, 10, 10, 7.5, 5, 2.5, 0]),
    "lr.decay": ({"decay": "cosine"}, [5, 10, 10, 10, 5 + math.sqrt(12.5), 5, 5 - math.sqrt(12.5), 0]),
    "lr.decay_span": ({"decay_span": 2}, [5, 10, 10, 10, 5, 0, 0, 0]),
    "lr.decay_start": ({"decay_start": 4}, [5, 10, 10, 10, 10, 7.5, 5, 2.5]),
    "lr.final": ({"final": 0.6}, [5, 10, 10, 10, 9, 8, 7, 6]),
    "lr.floor": ({"floor": 0.002}, [5, 10, 10, 10, 8, 6, 4, 2]),
    "lr.start_at_zero": ({"start_at_zero": True}, [0, 5, 10, 10, 7.5, 5, 2.5, 0]),
    "lr.length": ({"length": 10, "decay_start": None}, [5, 10, 10, 10, 10, 10, 10, 7.5]),
    "lr.offset": ({"offset": 1}, [10, 10, 10, 7.5, 5, 2.5, 0, 0]),
    "lr.overlap": ({"overlap": True, "decay_start": 1}, [5, 10, 7.5, 5, 2.5, 0, 0, 0]),
    "lr.hold": ({"hold": 5}, [5, 10, 10, 10, 10, 5, 2.5, 0]),
}
# Key → a value, and then the tokens of each step. Usually the two phases have [32, 32] and [32].
BUDGET_CASES = {
    "tokens_per_step": (48, [48, 48, 48]),
    "phases.0.tokens_per_step": (48, [48, 48, 32]),
    "phases.0.steps": (3, [32, 32, 32, 32]),
    "phases.0.tokens": (63, [32, 32]),
    "phases.0.epochs": (0.1, [32, 32]),
}
# Key → a value, and then the source's text, with | for the end of a document.
READING_CASES = {
    "sources.data.path": ("other.jsonl", "other|"),
    "sources.data.field": ("title", "A|B|"),
    "sources.data.encoding": ("cp1252", " KÃ¼hlofen |kiln|"),
    "sources.data.format": (
        "text",
        '{"text": " Kühlofen ", "title": "A"}\n{"text": "kiln", "title": "B"}\n|',
    ),
    "sources.data.strip": (True, "Kühlofen|kiln|"),
    "sources.data.first": ("50%", " Kühlofen |"),
}
# Key → the setting that names a plugin. With `gain` as its option, it must train what a fixed gain trains.
OPTION_CASES = {
    "model.mixer_options": ("model.pattern", [{"mixer": "layer"}, "attention"]),
    "model.ffn_options": ("model.ffn", "layer"),
    "model.module_options": ("model", {"module": "bigrams"}),
    "optimizer.options": ("optimizer.name", "descent"),
    "objective.options": ("objective.name", "scaled"),
    "objective.terms.size.options": ("objective.terms.size.weight", 1),
}
TABLES = (
    MODEL_CASES,
    BLOCK_CASES,
    MAMBA_CASES,
    DROPOUT_CASES,
    TRAINING_CASES,
    SCHEDULE_CASES,
    BUDGET_CASES,
    READING_CASES,
    OPTION_CASES,
)
# A test's name, in whatever folder → the keys whose effect it shows.
SHOWN_BY = {
    "test_the_gradient_is_the_token_mean_of_the_advantages_on_the_sampled_ids": [
        "objective.temperature",
        "objective.group",
        "objective.max_tokens",
    ],
    "test_exact_and_number": ["objective.reward.name"],
    "test_several_rewards_are_summed_with_their_weights": ["objective.reward.weights"],
    "test_a_pattern_is_the_runs_or_the_records": ["objective.reward.pattern"],
    "test_a_hang_in_this_process_is_timed_out_and_the_programs_alarm_stays": ["guard.reward_timeout"],
    "test_failures_are_reported_or_stood_in_for_and_no_call_sees_anothers_record": ["guard.failed_reward"],
    "test_a_closure_shares_the_programs_state": ["guard.isolate_rewards"],
    "test_a_run_and_lehr_eval_give_the_answers_of_lehr_generate": ["eval.max_tokens", "eval.max_tasks"],
    "test_the_losses_and_updates_of_grpo_are_trls": [
        f"objective.{key}" for key in ("scale_advantages", "drop_cut_off", "updates", "kl")
    ],
    "test_ratios_are_1_until_the_weights_move_and_the_sampler_has_the_policys_probabilities": [
        "objective.clip_low",
        "objective.clip_high",
    ],
    "test_losses_figures_and_gradients_are_those_of_trl": [
        "objective.beta",
        "objective.variant",
        "objective.label_smoothing",
        "objective.sft_weight",
        "objective.gamma",
        "objective.desirable_weight",
        "objective.undesirable_weight",
    ],
    "test_orpo_imitates_the_chosen_answers_with_or_without_their_prompts": ["objective.learn_prompts"],
    "test_the_loss_is_the_divergence_on_isolated_documents_and_evaluation_the_cross_entropy": [
        "objective.teacher",
        "objective.divergence",
        "objective.cross_entropy",
    ],
    "test_a_teacher_in_nf4_is_its_rounded_weights_with_its_adapter_apart": ["objective.teacher_base"],
    "test_a_student_is_taught_on_its_own_answers": ["objective.on_policy"],
    "test_a_plan_shows_total_and_active_parameters": [
        "model.experts",
        "model.active_experts",
        "model.expert_size",
    ],
    "test_the_layer_equals_its_plain_twin": [
        "model.shared_expert_size",
        "model.shared_expert_gate",
        "model.router_norm",
        "model.router_scale",
    ],
    "test_the_bias_steers_the_choice_and_moves_against_the_load": ["model.balance_rate"],
    "test_the_auxiliary_loss_is_the_plain_formula_with_the_shares_of_the_step_before": [
        "model.balance",
        "model.balance_weight",
        "model.router",
    ],
    "test_a_run_is_that_on_the_same_values_in_fp32_and_its_export_has_its_logits": [
        "lora.base",
        "lora.tables",
    ],
    "test_the_form_may_change_and_a_self_contained_run_needs_no_base": ["checkpoint.self_contained"],
    "test_8bit_state_follows_fp32_state": ["optimizer.state"],
    "test_a_gpu_holds_less_and_waits_for_nothing": ["optimizer.offload"],
    "test_expert_ranks_take_no_further_devices": ["parallel.expert"],
    "test_the_files_are_those_of_datasets": ["sources.NAME.data_dir", "sources.NAME.data_files"],
    "test_a_begun_run_keeps_all_splits_and_is_told": ["sources.NAME.rules"],
    "test_ignored_fields_are_neither_marks_nor_named": ["sources.NAME.ignore_fields"],
    "test_the_runs_variables_hold_in_training_and_in_the_export": ["chat.variables"],
    "test_the_keys_of_a_sources_order": [
        "sources.NAME.shuffle",
        "sources.NAME.shuffle_window",
        "sources.NAME.tokens_per_pass",
        "chunk_length",
    ],
    "test_the_runs_seed_draws_weights_and_order_and_a_sources_seed_its_order": ["seed", "sources.NAME.seed"],
    "test_the_initial_deviations": ["init.std", "init.output_std"],
    "test_a_trained_tokenizers_size_and_the_separators": [
        "tokenizer.train",
        "tokenizer.eos",
        "tokenizer.bos",
        "separators",
    ],
    "test_a_phases_name_length_and_sources_are_its_own": [
        "phases.0.name",
        "phases.0.seq_len",
        "phases.0.mix",
        "phases.0.sources",
    ],
    "test_a_skipped_step_leaves_the_weights_as_they_were": ["skip_steps"],
    "test_the_keys_of_evaluation_change_what_is_scored_and_not_the_training": [
        "eval.enabled",
        "eval.every",
        "eval.mix",
    ],
    "test_evaluation_scores_that_many_tokens": ["eval.tokens", "eval.sources"],
    "test_the_holdout_is_the_documents_that_the_manual_names": ["eval.holdout"],
    "test_a_models_name_description_and_longest_context": [
        "model.name",
        "model.description",
        "model.context_length",
    ],
    "test_the_cache_is_where_the_run_says": ["cache"],
    "test_a_data_set_is_read_from_its_folder": ["sources.NAME.dataset"],
    "test_run_yaml_trains_the_same_model_again": ["output"],
    "test_a_bare_answer_gets_no_space_from_a_sentencepiece_tokenizer": ["tokenizer.path"],
    "test_added_tokens_get_rows_and_change_no_other": ["tokenizer.add"],
    "test_training_starts_from_the_base_and_resumes_without_it": ["model.base"],
    "test_a_run_file_can_ask_for_llama_3s_scaling_and_for_a_family": [
        "model.family",
        "model.rope_scaling.kind",
        "model.rope_scaling.original_context",
        "model.rope_scaling.low_freq_factor",
        "model.rope_scaling.high_freq_factor",
    ],
    "test_angles_equal_those_of_transformers_as_read_and_as_written": [
        "model.rope_scaling.attention_factor",
        "model.rope_scaling.beta_fast",
        "model.rope_scaling.beta_slow",
        "model.rope_scaling.mscale",
        "model.rope_scaling.mscale_all_dim",
        "model.rope_scaling.truncate",
        "model.rope_scaling.short_factor",
        "model.rope_scaling.long_factor",
    ],
    "test_queries_grow_only_past_the_original_context": ["model.rope_scaling.query_growth"],
    "test_the_keys_size_the_mixer": [
        "model.key_heads",
        "model.value_heads",
        "model.key_dim",
        "model.value_dim",
    ],
    "test_a_published_folder_gives_its_text_model_and_its_first_layers": ["init.surplus_layers"],
    "test_the_run_ends_with_the_trainers_own_weights": ["take_over.path"],
    "test_a_later_phase_is_found_by_its_length_or_its_name": ["take_over.phase"],
    "test_only_what_the_plan_needs_is_stored_and_more_only_appends": ["sources.NAME.hub"],
    "test_wrong_names_are_refused": ["sources.NAME.config"],
    "test_another_split_can_be_the_evaluation": ["sources.NAME.split"],
    "test_the_revision_is_pinned_and_a_resume_needs_no_network": ["sources.NAME.revision"],
    "test_a_bad_record_is_named_or_skipped_and_counted": ["sources.NAME.bad_records"],
    "test_repeats_are_shown_and_can_be_forbidden": ["sources.NAME.repeat"],
    "test_fields_can_be_mapped_and_a_text_field_wins_in_pretraining": [
        "sources.NAME.fields",
        "sources.NAME.kind",
    ],
    "test_random_ids_are_uniform_and_follow_their_seed": ["sources.NAME.random"],
    "test_a_programs_data_set_trains_as_preset_batches_do": ["sources.NAME.python"],
    "test_a_shards_width_is_found_without_its_optional_files": ["sources.NAME.dtype"],
    "test_boundaries_and_masks_decide_the_targets": [
        "sources.NAME.max_tokens",
        "sources.NAME.eos_id",
        "sources.NAME.ignore_id",
        "sources.NAME.predict_starts",
    ],
    "test_lehrs_templates_are_exported_with_their_stop": ["chat.template", "chat.template_file"],
    "test_ids_are_the_tokenizers_own_and_only_answers_count": ["chat.loss"],
    "test_overlong_and_answerless_samples_are_counted": ["chat.overlong"],
    "test_a_step_has_that_many_samples_packed_among_themselves": [
        "samples_per_step",
        "phases.0.samples_per_step",
        "phases.0.round_epochs",
    ],
    "test_frozen_parameters_stay_as_they_were": ["freeze"],
    "test_lora_trains_low_ranks_resumes_exactly_and_exports_merged": [
        "lora.rank",
        "lora.alpha",
        "lora.targets",
    ],
    "test_a_run_holds_the_stored_codes_and_leaves_skipped_modules_as_they_are": ["lora.unquantized"],
    "test_lora_needs_weights_and_trains_the_rows_of_new_tokens": ["lora.train"],
    "test_cross_entropy_written_by_a_user_trains_what_lehr_trains": ["objective.name"],
    "test_a_term_that_is_the_z_loss_trains_what_the_z_loss_trains": ["objective.terms.NAME.weight"],
    "test_a_phase_has_its_own_objective_and_keeps_it_through_an_edit": ["phases.0.objective"],
    "test_what_is_exported_is_what_was_trained": ["model.ffn"],
    "test_a_modules_export_loads_into_the_module_itself": ["model.module"],
    "test_a_spike_is_reported_and_skipped_on_request_also_after_a_resume": ["guard.skip_spikes"],
    "test_bad_steps_in_a_row_end_the_run_and_can_be_skipped": ["guard.patience"],
    "test_a_run_asks_its_questions_at_each_evaluation": ["eval.choices"],
    "test_saves_by_time_and_stops_before_the_time_limit": ["checkpoint.every", "time_limit"],
    "test_pruning_touches_nothing_that_lehr_did_not_write": ["checkpoint.keep"],
    "test_a_save_is_whole_before_the_next_step": ["checkpoint.background"],
    "test_an_export_has_its_dtype_shards_and_card": ["export.dtype", "export.shard_bytes"],
    "test_weights_and_biases_gets_the_metrics": ["report.wandb"],
    "test_a_page_has_the_curves_marks_mix_and_samples_of_a_run": ["report.prompts", "report.sample_tokens"],
    "test_speed_settings_reach_the_step": ["micro_batch", "deterministic", "report.tensorboard"],
    "test_a_missing_device_is_a_warning_in_a_plan_and_a_refusal_in_training": ["device"],
    "test_bf16_follows_fp32": ["precision"],
    "test_a_compiled_run_follows_the_plain_one_and_resumes_exactly": ["compile"],
    "test_recomputation_keeps_less": ["recompute"],
    "test_a_layout_trains_what_one_process_trains": [
        "parallel.replicate",
        "parallel.tensor",
        "parallel.pipeline",
        "parallel.context",
    ],
    "test_a_shard_holds_and_saves_only_its_share": ["parallel.shard"],
    "test_a_layout_that_does_not_divide_is_refused_with_some_that_do": [
        "parallel.schedule",
        "parallel.stages_per_device",
    ],
    "test_a_rank_that_stalls_in_a_step_ends_the_run_after_the_timeout": ["parallel.timeout"],
    "test_a_lost_rank_ends_the_others_with_one_message": ["parallel.heartbeat"],
    "test_on_other_devices_than_the_file_names_the_batch_stays": ["parallel.adapt"],
    "test_the_triton_scan_trains_once_it_has_passed_its_check": ["kernels.scan"],
    "test_each_attention_kernel_follows_the_portable_one": ["kernels.attention"],
    "test_a_failing_flex_attention_costs_one_notice_and_not_the_compiler": ["kernels.masked_attention"],
    "test_a_run_follows_the_portable_one_and_resumes_exactly": ["kernels.cpu"],
    "test_shared_prefixes_change_only_the_rounding": ["kernels.prefixes"],
    "test_a_run_with_native_deltanet_follows_the_portable_one": ["kernels.deltanet"],
    "test_a_dense_run_takes_the_native_muon_unless_it_began_without": ["kernels.muon"],
    "test_a_gpus_head_has_only_aligned_products": ["kernels.head"],
    "test_a_compiled_step_of_samples_has_few_shapes": ["kernels.shapes"],
    "test_tf32_is_on_for_a_steps_products_and_no_longer": ["kernels.fp32_products"],
    "test_a_run_with_shortcuts_follows_the_plain_one_and_resumes_exactly": [
        "kernels.projections",
        "kernels.residual",
        "kernels.casts",
    ],
}
# Sections whose keys are those of one class.
SAME_SECTIONS = {
    r"model\.pattern\.0\.": "model.",
    r"phases\.\d\.lr\.": "lr.",
    r"phases\.1\.": "phases.0.",
    r"phases\.0\.objective\.": "objective.",
    r"eval\.reward\.": "objective.reward.",
    r"objective\.terms\.\w+\.": "objective.terms.NAME.",
    r"(eval\.sources|eval\.choices|eval\.answers|sources)\.\w+\.": "sources.NAME.",
}


def canonical(key):
    for pattern, section in SAME_SECTIONS.items():
        key = re.sub(f"^{pattern}", section, key)
    return key


def test_the_tables_have_every_key_and_no_other():
    keys = set(_dotted_keys(Run))
    sections = {key for key in keys if any(other.startswith(f"{key}.") for other in keys)}
    listed = [canonical(key) for table in (*TABLES, *SHOWN_BY.values()) for key in table]
    assert {canonical(key) for key in keys - sections} == set(listed) - sections
    assert set(listed) <= keys


def test_every_test_that_the_table_names_exists():
    modules = [ast.parse(path.read_bytes()) for path in REPOSITORY.glob("tests/**/test_*.py")]
    names = {node.name for module in modules for node in module.body if isinstance(node, ast.FunctionDef)}
    assert SHOWN_BY.keys() - names == set()


SMALL = {"hidden_size": 16, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_size": 24}
USUAL = {
    "model": SMALL,
    "tokens_per_step": 32,
    "phases": [{"steps": 2, "seq_len": 16}],
    "eval": "off",
    "report": {"tensorboard": False},
}


def with_key(settings, key, value):
    settings = copy.deepcopy(settings)
    *path, last = key.split(".")
    section = settings
    for name in path:
        section = section[int(name)] if name.isdigit() else section.setdefault(name, {})
    section[last] = value
    return settings


def train(space, output, **settings):
    space.write(**USUAL | settings, output=output)
    space.train()
    return output


def rows_of(space, output):
    """Of all steps, as `lehr batch` shows them."""
    steps = [space.json("batch", output, "--step", step) for step in space.column("step", output)]
    return [row for step in steps for row in step["rows"]]


def ids_of(space, output):
    return [token for row in rows_of(space, output) for token in row["input_ids"]]


def randomise(model):
    """A new model's zeros and ones would hide most settings. Returns a copy of the weights."""
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(sum(name.encode()))
        torch.nn.init.normal_(weight, 1.0 if weight.ndim == 1 else 0.0, 0.3, generator)
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def first_loss(trainer):
    loss = trainer.train_step()["loss"]
    trainer.close()
    return loss


def plain_loss(settings, weights, rows):
    model = plain_training.PlainModel(settings, weights)
    logits = torch.cat([model.logits(torch.tensor(row["input_ids"])) for row in rows])
    return F.cross_entropy(logits, torch.tensor([label for row in rows for label in row["labels"]])).item()


def assert_plain_loss(space, usual, key, value):
    settings = with_key(usual, key, value)
    space.write(**settings)
    trainer = space.trainer()
    weights = randomise(trainer.model)
    loss = first_loss(trainer)
    rows = rows_of(space, "out")
    assert loss == pytest.approx(plain_loss(settings, weights, rows), abs=2e-5)
    space.write(**usual, output="usual")
    trainer = space.trainer()
    assert loss != pytest.approx(plain_loss(usual, randomise(trainer.model), rows), abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("key", MODEL_CASES)
def test_a_key_of_the_model(space, key):
    assert_plain_loss(space, USUAL, key, MODEL_CASES[key])


@pytest.mark.slow
@pytest.mark.parametrize("place", ["model.", "model.pattern.0."])
@pytest.mark.parametrize("key", BLOCK_CASES | MAMBA_CASES)
def test_a_key_of_the_blocks(space, key, place):
    model = dict(SMALL)
    if key in MAMBA_CASES:
        model = {"hidden_size": 16, "layers": 2, "ffn_size": 24, "mixer": "mamba"}
    if place != "model.":
        model["pattern"] = [{"norm": "rms"}, {"norm": "rms"}]
    elif key == "model.mixer":
        model["pattern"] = [{"norm": "rms"}, {"mixer": "attention"}]  # one layer still has the heads
    value = (BLOCK_CASES | MAMBA_CASES)[key]
    assert_plain_loss(space, USUAL | {"model": model}, key.replace("model.", place), value)


@pytest.mark.slow
@pytest.mark.parametrize("key", DROPOUT_CASES)
def test_a_dropout_acts_in_its_own_place(space, key):
    def loss(alive, rate):
        space.write(**with_key(USUAL, key, rate), output=f"{alive}-{rate}")
        trainer = space.trainer()
        randomise(trainer.model)
        for name, weight in trainer.model.named_parameters():
            if name.endswith(("mixer.out.weight", "ffn.down.weight")) and alive not in name:
                weight.data.zero_()
        return first_loss(trainer)

    changed = {
        alive for alive in ("neither", "mixer", "ffn") if abs(loss(alive, 0.5) - loss(alive, 0)) > 1e-5
    }
    assert changed == DROPOUT_CASES[key]


def largest_gap(found, expected, start):
    """As a share of how far the weight was to move."""
    moves = {name: max((expected[name] - start[name]).norm(), 1e-6) for name in start}
    return max((found[name] - expected[name]).norm() / moves[name] for name in start)


@pytest.mark.slow
@pytest.mark.parametrize("key", TRAINING_CASES)
def test_a_key_of_the_update(space, key):
    optimizer = {"name": "muon", "weight_decay": 0.3, "clip": 0.1, "betas": [0.8, 0.9], "eps": 1e-3}
    optimizer |= {"momentum": 0.9, "momentum_warmup": 50, "muon_scaling": "aspect"}
    optimizer["multiples"] = {"hidden": 1, "head": 1, "norm": 1}
    optimizer["rules"] = [{"match": "*.up.*|*.gate.*", "multiple": 5}]
    if key == "optimizer.name":
        optimizer["rules"][0]["name"] = "muon"  # for which Muon's settings still hold
    usual = USUAL | {"optimizer": optimizer, "z_loss": {"weight": 0.05}}
    usual["lr"] = {"peak": 0.01, "warmup": 0, "decay": "none"}
    usual["phases"] = [{"steps": 2, "seq_len": 16}, {"steps": 1, "seq_len": 16}]
    settings = with_key(usual, key, TRAINING_CASES[key])
    write_jsonl("data.jsonl", sentences(100, words=(1, 2)))
    space.write(**settings)
    trainer = space.trainer()
    start = randomise(trainer.model)
    trainer.train()
    found = dict(trainer.model.named_parameters())
    rows = [(row["input_ids"], row["labels"]) for row in rows_of(space, "out")]
    batches = [rows[0:2], rows[2:4], rows[4:6]]
    assert largest_gap(found, plain_training.train(settings, start, batches), start) < 2e-3
    assert largest_gap(found, plain_training.train(usual, start, batches), start) > 2e-2


@pytest.mark.slow
@pytest.mark.parametrize("place", ["run", "phase"])
@pytest.mark.parametrize("key", SCHEDULE_CASES)
def test_a_key_of_the_schedule(space, key, place):
    change, rates = SCHEDULE_CASES[key]
    schedule = {name: value for name, value in (USUAL_SCHEDULE | change).items() if value is not None}
    phases = [{"steps": 4, "seq_len": 16}, {"steps": 4, "seq_len": 16}]
    if place == "run":
        train(space, "out", lr=schedule, phases=phases)
    else:
        phases = [{"steps": 8, "seq_len": 16, "lr": own} for own in (dict(USUAL_SCHEDULE), schedule)]
        rates = USUAL_RATES + rates
        train(space, "out", phases=phases)
    assert [1000 * rate for rate in space.column("lr")] == pytest.approx(rates)


@pytest.mark.slow
@pytest.mark.parametrize("key", BUDGET_CASES)
def test_a_key_of_the_budget(space, key):
    value, tokens = BUDGET_CASES[key]
    write_jsonl("data.jsonl", [f"{n:015}" for n in range(30)])  # 480 tokens
    usual = USUAL | {"phases": [{"steps": 2, "seq_len": 16}, {"steps": 1, "seq_len": 16}]}
    train(space, "out", **with_key(usual, key, value))
    assert space.column("tokens") == [sum(tokens[: n + 1]) for n in range(len(tokens))]


@pytest.mark.slow
@pytest.mark.parametrize("key", READING_CASES)
def test_a_key_for_reading_a_source(space, key):
    value, text = READING_CASES[key]
    lines = '{"text": " Kühlofen ", "title": "A"}\n{"text": "kiln", "title": "B"}\n'
    Path("data.jsonl").write_bytes(lines.encode())
    write_jsonl("other.jsonl", ["other"])
    usual = {"sources": {"data": {"path": "data.jsonl", "shuffle": False}}, "tokens_per_step": 64}
    usual["phases"] = [{"steps": 2, "seq_len": 1}]
    ids = ids_of(space, train(space, "out", **with_key(usual, key, value)))
    epoch = [EOS if byte == ord("|") else byte for byte in text.encode()]
    assert ids == (128 * epoch)[:128]


def plugins_with(usual_gain):
    class Layer(torch.nn.Linear):
        def __init__(self, hidden_size, gain=usual_gain):
            super().__init__(hidden_size, hidden_size)
            self.gain = gain

        def forward(self, x):
            return self.gain * super().forward(x)

    def bigrams(vocab_size, gain=usual_gain):
        table = torch.nn.Embedding(vocab_size, 8)
        return torch.nn.Sequential(table, Layer(8, gain), torch.nn.Linear(8, vocab_size))

    def descent(groups, gain=usual_gain):
        return torch.optim.SGD(groups, momentum=gain)

    def scaled(forward, gain=usual_gain):
        return lehr.Loss(gain * forward.cross_entropy().total)

    def size(forward, gain=usual_gain):
        return gain * forward.hidden.square().mean(-1)

    return {"layer": Layer, "bigrams": bigrams, "descent": descent, "scaled": scaled, "size": size}


@pytest.mark.parametrize("key", OPTION_CASES)
def test_options_reach_their_plugin(space, key):
    def losses(output, settings, usual_gain):
        space.write(**settings, output=output)
        lehr.Trainer(lehr.load_run("run.yaml"), plugins=plugins_with(usual_gain)).train()
        return space.column("loss", output)

    usual = with_key(USUAL | {"phases": [{"steps": 3, "seq_len": 16}]}, *OPTION_CASES[key])
    given = losses("given", with_key(usual, key, {"gain": 0.9}), usual_gain=0.1)
    assert given == losses("fixed", usual, usual_gain=0.9)
    assert given != losses("usual", usual, usual_gain=0.1)


def order_of(space, output, source=None, **settings):
    """The 24 documents are numbered, and each fills a row. Returns the numbers of one epoch."""
    write_jsonl("data.jsonl", [f"{n:015}" for n in range(24)])
    sources = {"data": {"path": "data.jsonl"} | (source or {})}
    train(space, output, sources=sources, tokens_per_step=12 * 16, **settings)
    return [int(bytes(row["input_ids"][:-1])) for row in rows_of(space, output)]


@pytest.mark.slow
def test_the_keys_of_a_sources_order(space):
    in_order = list(range(24))
    usual = order_of(space, "usual")
    assert sorted(usual) == in_order != usual
    assert order_of(space, "plain", {"shuffle": False}) == in_order
    assert space.column("loss", "plain") != space.column("loss", "usual")
    windowed = order_of(space, "windowed", {"shuffle_window": 3})
    assert sorted(windowed) == in_order != windowed
    assert [n // 3 for n in windowed] == [n // 3 for n in in_order]
    assert order_of(space, "short", {"shuffle": False, "tokens_per_pass": 64}) == 6 * [0, 1, 2, 3]
    paired = order_of(space, "paired", chunk_length=32)
    assert sorted(paired) == in_order != paired
    assert paired[1::2] == [n + 1 for n in paired[::2]]


@pytest.mark.slow
def test_the_runs_seed_draws_weights_and_order_and_a_sources_seed_its_order(space):
    orders = {
        "usual": order_of(space, "usual", skip_steps="1-2"),
        "run": order_of(space, "run", skip_steps="1-2", seed=1),
        "source": order_of(space, "source", {"seed": 1}, skip_steps="1-2"),
        "both": order_of(space, "both", {"seed": 1}, skip_steps="1-2", seed=2),
    }
    tables = {output: space.weights(output)["model.embed_tokens.weight"] for output in orders}
    assert orders["run"] != orders["usual"] != orders["source"] == orders["both"]
    assert torch.equal(tables["source"], tables["usual"])
    assert not torch.equal(tables["run"], tables["usual"])


@pytest.mark.slow
def test_the_initial_deviations(space):
    space.write(**USUAL | {"model": SMALL | {"hidden_size": 64}, "init": {"std": 0.1, "output_std": 0.5}})
    for name, weight in space.trainer().model.named_parameters():
        if weight.ndim == 2:
            expected = 0.5 if name.endswith(("out.weight", "down.weight")) else 0.1
            assert weight.std().item() == pytest.approx(expected, rel=0.1), name


@pytest.mark.slow
def test_a_trained_tokenizers_size_and_the_separators(space):
    def special_ids(output, separators="bos_eos", **tokenizer):
        source = {"data": {"path": "data.jsonl", "shuffle": False}}
        tokenizer |= {"train": 290}
        train(space, output, tokenizer=tokenizer, separators=separators, sources=source, tokens_per_step=128)
        return [token for token in ids_of(space, output) if token < 10][:4]

    assert special_ids("usual") == [1, 2, 1, 2]
    assert tokenizers.Tokenizer.from_file("usual/final/tokenizer.json").get_vocab_size() == 290
    assert special_ids("ends", separators="eos") == [2, 2, 2, 2]
    assert special_ids("other-end", eos="<|unk|>") == [1, 3, 1, 3]
    assert special_ids("other-start", bos="<|unk|>") == [3, 2, 3, 2]


@pytest.mark.slow
def test_a_phases_name_length_and_sources_are_its_own(space):
    write_jsonl("b.jsonl", sentences(400, seed=1))
    phases = [
        {"name": "first", "steps": 1, "seq_len": 8, "mix": {"a": 1, "b": 3}},
        {"name": "second", "steps": 1, "seq_len": 16, "sources": ["b"]},
    ]
    train(space, "out", sources={"a": "data.jsonl", "b": "b.jsonl"}, phases=phases)
    rows = rows_of(space, "out")
    assert space.column("phase") == ["first", "second"]
    assert Path("out/phases/first/config.json").exists()
    assert [len(row["input_ids"]) for row in rows] == [8, 8, 8, 8, 16, 16]
    assert sorted(row["source"] for row in rows[:4]) == ["a", "b", "b", "b"]
    assert [row["source"] for row in rows[4:]] == ["b", "b"]


@pytest.mark.slow
def test_a_skipped_step_leaves_the_weights_as_they_were(space):
    train(space, "out", skip_steps=2, checkpoint={"every": 1}, phases=[{"steps": 3, "seq_len": 16}])
    tables = [space.weights(model=f"checkpoints/step-{step}")["embedding.weight"] for step in (1, 2, 3)]
    assert space.column("skipped") == [None, "skip_steps", None]
    assert torch.equal(tables[0], tables[1])
    assert not torch.equal(tables[1], tables[2])


@pytest.mark.slow
def test_the_keys_of_evaluation_change_what_is_scored_and_not_the_training(space):
    def evaluated(output, **settings):
        usual = {"holdout": "10%", "tokens": 512, "every": 4}
        sources = {"a": "data.jsonl", "b": "b.jsonl"}
        train(space, output, eval=usual | settings, sources=sources, phases=[{"steps": 4, "seq_len": 16}])
        assert space.column("loss", output) == space.column("loss", "usual")
        return {line["step"]: line for line in space.metrics(output) if "eval_loss" in line}

    write_jsonl("b.jsonl", [text.upper() for text in sentences(400, seed=1)])
    usual = evaluated("usual")
    assert list(usual) == [4]
    assert evaluated("off", enabled=False) == {}
    often = evaluated("often", every=2)
    assert list(often) == [2, 4]
    assert often[4] == usual[4]
    mixed = evaluated("mixed", mix={"a": 1, "b": 3})[4]
    assert mixed["eval_loss"] == pytest.approx(
        (mixed["eval_losses"]["a"] + 3 * mixed["eval_losses"]["b"]) / 4
    )


@pytest.mark.slow
def test_evaluation_scores_that_many_tokens(space):
    """Two of the text's five rows."""
    text = sentences(1, words=(30, 30))[0][:80]
    write_jsonl("held.jsonl", [text])
    space.write(**USUAL | {"eval": {"sources": {"held": "held.jsonl"}, "tokens": 32}})
    trainer = space.trainer()
    trainer.train()
    ids = [*text.encode(), EOS]
    rows = [{"input_ids": ids[n : n + 16], "labels": ids[n + 1 : n + 17]} for n in range(0, 80, 16)]
    weights = dict(trainer.model.named_parameters())
    losses = [plain_loss(USUAL, weights, pair) for pair in itertools.combinations(rows, 2)]
    assert pytest.approx(space.column("eval_loss")[-1], abs=2e-5) in losses


@pytest.mark.slow
def test_the_holdout_is_the_documents_that_the_manual_names(space):
    def is_held_out(number):
        digest = hashlib.blake2b(f"{number:015}".encode(), digest_size=8).digest()
        return int.from_bytes(digest) % 10_000 < 3000

    kept = [number for number in range(24) if not is_held_out(number)]
    order = order_of(space, "out", {"shuffle": False}, eval={"holdout": "30%"})
    assert len(kept) < 24
    assert order == (2 * kept)[:24]


@pytest.mark.slow
def test_a_models_name_description_and_longest_context(space):
    train(space, "out", model=SMALL | {"name": "kiln", "description": "It cools.", "context_length": 64})
    space.lehr("export", "out", "hermes", "--format", "hermes")
    config = json.loads(Path("hermes/config.json").read_text())
    assert (config["name"], config["description"]) == ("kiln", "It cools.")
    assert "context_length, 64" in space.refusal(
        "output=longer", "phases.0.seq_len=128", "tokens_per_step=128"
    )


@pytest.mark.slow
def test_the_cache_is_where_the_run_says(space):
    train(space, "out", cache="own")
    assert [path.parts[0] for path in Path().glob("*/stores/*/tokens.bin")] == ["own"]


@pytest.mark.slow
def test_a_data_set_is_read_from_its_folder(space):
    Path("set").mkdir()
    write_jsonl("set/train.jsonl", [15 * "a"] * 4)
    write_jsonl("set/test.jsonl", [15 * "b"] * 4)
    assert set(ids_of(space, train(space, "out", sources={"data": {"dataset": "set"}}))) == {ord("a"), EOS}
