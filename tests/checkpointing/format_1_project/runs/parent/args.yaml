# Written by fsdp-finetune: this run's config, as resolved. It can be run again.
model_id_or_path: /project/models/llama
run_dir: /project/runs/parent
data:
  instruct_data:
  - /project/chats.jsonl
  data: []
  eval_instruct_data:
  - /project/eval.jsonl
  eval_data: []
  eval_fraction: 0.0
  columns: {}
  chat_template: null
  chat_template_kwargs: {}
  shuffle: true
  instruct:
    shuffle: true
    dynamic_chunk_fn_call: true
  too_long: error
  bad_rows: error
seq_len: 80
batch_size: 1
num_microbatches: 2
max_steps: 6
epochs: null
seed: 0
max_norm: 1.0
optim:
  lr: 0.003
  weight_decay: 0.1
  pct_start: 0.05
  schedule: cosine
  betas:
  - 0.9
  - 0.95
lora:
  enable: true
  rank: 2
  scaling: 2.0
  dropout: 0.0
  targets:
  - wq
  - wk
  - wv
  - wo
  - w1
  - w2
  - w3
  train_embeddings: false
device: cpu
dtype: float32
sharding: adapters
checkpoint: false
compile: false
quantize: none
cpu_offload: false
memory_gib: null
new_tokens: []
random_init: false
init_from: null
resume_from: null
skip_steps: []
auto_resume: true
log_freq: 1
eval_max_samples: null
eval_freq: 0
no_eval: false
ckpt_freq: 3
ckpt_minutes: null
num_ckpt_keep: 3
keep_best: true
num_state_keep: null
save_adapters: true
no_ckpt: false
dist_timeout: 600
hub:
  repo_id: null
  revision: null
  private: true
  collection_slug: null
tensorboard: false
profile_steps: []
wandb:
  project: null
  run_name: null
  offline: false
mlflow:
  tracking_uri: null
  experiment_name: null
learning_dynamics:
  enable: false
  freq: null
  layer_suffixes: []
  layers: []
  sequence_idx: -1
  batch_size: 8
  eval_data: null
  eval_samples: 64
  save:
  - activations
  - weights
  - gradients
  metrics: true
sparsity:
  keep: true
  min_fraction: 0.1
knowledge_distillation:
  teacher_name_or_path: null
  temperature: 1.0
  hardness_ce: 1.0
  hardness_kldiv: 0.0
  hardness_squarehead: 1.0
icl_tasks: []
