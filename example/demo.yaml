# Fine-tunes a small model on the command language of a fictional greenhouse controller.
# The data is model-written. `make demo` runs this on two ranks.
model_id_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/demo

data:
  instruct_data: example/greenhouse.jsonl
  eval_instruct_data: example/greenhouse_eval.jsonl

seq_len: 256
epochs: 2
optim:
  lr: 1e-3 # ten times the default, which suits a small model and a short run
