# LoRA on an 8B model, on one GPU of 24 GB or more, or on several:
#   torchrun --nproc-per-node 8 train.py example/llama_8b_lora.yaml
# The model is gated: accept its license on the Hub, and run `hf auth login`.
model_id_or_path: meta-llama/Llama-3.1-8B-Instruct
run_dir: runs/llama_8b_lora

data:
  instruct_data: example/greenhouse.jsonl # your chats; `a.jsonl:3,b.csv:1` is a weighted mixture
  eval_fraction: 0.05 # or eval_instruct_data: a file

seq_len: 4096
batch_size: 1 # packed rows in a microbatch, on each GPU
num_microbatches: 1 # gradient accumulation: increase it for a larger batch in the same memory
epochs: 2

lora:
  rank: 16 # the largest rank that vLLM serves by default
optim:
  lr: 1e-4

# For QLoRA, which stores the frozen base model in 4 bits:
# quantize: nf4

# To upload checkpoints, so that the run can resume on another machine:
# hub:
#   repo_id: your-name/your-model
