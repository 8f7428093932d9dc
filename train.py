"""Entry point for torchrun: `torchrun --nproc-per-node N train.py CONFIG [key=value ...]`."""

import sys

from finetune.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
