# Full fine-tuning of a 7B model, sharded over four or more 80 GB GPUs:
#   torchrun --nproc-per-node 8 train.py example/mistral_7b_full.yaml
model_id_or_path: mistralai/Mistral-7B-Instruct-v0.3 # or a directory in Mistral's layout
run_dir: runs/mistral_7b_full

data:
  instruct_data: example/greenhouse.jsonl # your chats
  eval_instruct_data: example/greenhouse_eval.jsonl

seq_len: 8192
max_steps: 300

lora:
  enable: false
optim:
  lr: 6e-6

ckpt_freq: 100
num_state_keep: 1 # the training state is 87 GB per checkpoint, so keep it only in the newest
