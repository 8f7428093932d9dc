ckpt_freq: 3
data:
  instruct_data: chats.jsonl
dtype: float32
lora:
  enable: false
  rank: 3
max_steps: 6
model_id_or_path: models/pruned
optim:
  lr: 0.003
run_dir: runs/pruned_full
seq_len: 80
tensorboard: false
