# `finetune check` shows what this would train, and `finetune train` trains it.
# Any key can be overridden after the file name, as in optim.lr=2e-4.
model_id_or_path: {model} # a Hub ID or a directory
run_dir: runs/first # repeating the command resumes the run in this directory

data:
{data}

epochs: 1

lora:
  rank: 16 # `enable: false` trains every weight

optim:
  lr: 1e-4
