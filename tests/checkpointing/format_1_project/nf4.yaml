ckpt_freq: 3
data:
  eval_instruct_data: eval.jsonl
  instruct_data: chats.jsonl
dtype: float32
lora:
  rank: 2
max_steps: 6
model_id_or_path: models/llama3
num_microbatches: 2
optim:
  lr: 0.003
quantize: nf4
run_dir: runs/nf4
seq_len: 80
sharding: full
tensorboard: false
