# Prune a fine-tuned 7B model and recover its accuracy by distillation (Kurtic et al., 2023):
#   torchrun --nproc-per-node 8 train.py example/mistral_7b_full.yaml
#   finetune sparsify example/mistral_7b_full.yaml models/sparse_7b \
#       --source runs/mistral_7b_full --method sparsegpt --sparsity 0.6
#   torchrun --nproc-per-node 8 train.py example/sparse_7b.yaml
model_id_or_path: models/sparse_7b # training preserves its zeros
run_dir: runs/sparse_7b

data:
  instruct_data: example/greenhouse.jsonl # the same chats as the dense model's
  eval_instruct_data: example/greenhouse_eval.jsonl

knowledge_distillation:
  teacher_name_or_path: runs/mistral_7b_full
  hardness_ce: 1 # the weight of the cross-entropy loss
  hardness_squarehead: 1 # the weight of the loss on the blocks' outputs

seq_len: 4096
epochs: 2

lora:
  enable: false
optim:
  lr: 3e-5 # recovery needs a higher learning rate than dense fine-tuning

num_state_keep: 1

# icl_tasks:
#   - label: gsm8k
#     dataset_uri: tasks/gsm8k.jsonl
#     icl_task_type: generation_task_with_answers
#     cot_delimiter: " #### "
