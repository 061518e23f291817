"""A small config of nanotron's."""

CONFIG = """
general: {project: tests, seed: 3}
checkpoints: {checkpoints_path: out, checkpoint_interval: 2, resume_checkpoint_path: out}
parallelism: {dp: 2, tp: 1, pp: 1, pp_engine: 1f1b}
tokens: {sequence_length: 16, train_steps: 6, micro_batch_size: 1, batch_accumulation_per_replica: 2}
model:
  dtype: float32
  init_method: {std: 0.1}
  model_config:
    {vocab_size: 300, hidden_size: 32, intermediate_size: 48, num_hidden_layers: 2, num_attention_heads: 4}
optimizer:
  zero_stage: 0
  weight_decay: 0.1
  clip_grad: 1.0
  accumulate_grad_in_fp32: true
  optimizer_factory: {name: adamW, adam_beta1: 0.9, adam_beta2: 0.95, adam_eps: 1e-8}
  learning_rate_scheduler: {learning_rate: 1e-2, lr_warmup_steps: 2, lr_warmup_style: linear, min_decay_lr: 0}
data_stages:
- {name: first, start_training_step: 1, data: {dataset: null}}
"""
