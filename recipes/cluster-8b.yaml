# An 8B model on 64 GPUs, with a cool-down on longer rows. lehr chooses the layout for the devices it finds.
#   lehr plan recipes/cluster-8b.yaml --devices 64 --device-type h100
#   lehr prepare recipes/cluster-8b.yaml
#   sbatch --nodes=8 recipes/slurm.sh recipes/cluster-8b.yaml /shared/runs/8b
model: 8b
tokenizer: {train: 128_256}
sources:
  web: {hub: HuggingFaceFW/fineweb-edu, config: sample-350BT}
  wiki: {hub: HuggingFaceFW/finewiki, config: en}
isolate_documents: true
tokens_per_step: 4_194_304
optimizer: {name: adamw, betas: [0.9, 0.95], weight_decay: 0.1}
z_loss: 1e-5
phases:
  - name: base
    tokens: 180B
    seq_len: 4096
    mix: {web: 0.97, wiki: 0.03}
    lr: {peak: 3e-4, warmup: 2000, decay: none}
  - name: anneal
    tokens: 20B
    seq_len: 8192
    mix: {web: 0.85, wiki: 0.15}
    lr: {peak: 3e-4, decay: 1-sqrt}
guard: {skip_spikes: true}
checkpoint: {every: 30min, keep: 3}
export: bf16
