#!/bin/sh
# Shows a model's answers and its score before and after fine-tuning. Neither prompt is in the
# training data.
set -eu

print_answers() {
    for prompt in "Give the roses 7 minutes of water." "Could you keep the melons at 19 degrees?"; do
        echo "> $prompt"
        finetune generate "$1" --prompt "$prompt" --max_tokens 30
    done
}

echo "== Before"
print_answers HuggingFaceTB/SmolLM2-135M-Instruct

printf '\n== Training on two ranks\n'
# Two ranks cannot share one GPU.
device=$(python -c 'import torch; print("cuda" if torch.cuda.device_count() > 1 else "cpu")')
finetune train example/demo.yaml device="$device" --nproc_per_node 2

printf '\n== After\n'
print_answers runs/demo

printf '\n== Score on the held-out rows, before and after (runs/demo/report.html has the answers)\n'
finetune report runs/demo --text
