ckpt_freq: 3
data:
  eval_instruct_data: eval.jsonl
  instruct_data: chats.jsonl
dtype: float32
lora:
  rank: 2
max_steps: 6
model_id_or_path: models/llama
num_microbatches: 2
optim:
  lr: 0.003
run_dir: runs/parent
seq_len: 80
tensorboard: false
