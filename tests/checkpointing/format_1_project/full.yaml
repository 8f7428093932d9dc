ckpt_freq: 3
data:
  eval_instruct_data: eval.jsonl
  instruct_data: chats.jsonl
dtype: float32
lora:
  enable: false
max_steps: 6
model_id_or_path: models/llama
num_microbatches: 2
optim:
  lr: 0.003
  weight_decay: 1.0
run_dir: runs/full
seq_len: 80
tensorboard: false
