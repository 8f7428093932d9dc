{
 "model_id_or_path": "base",
 "run_dir": "run",
 "data": {
  "instruct_data": "chats.jsonl",
  "eval_instruct_data": "eval.jsonl"
 },
 "dtype": "float32",
 "seq_len": 80,
 "num_microbatches": 1,
 "max_steps": 9,
 "ckpt_freq": 3,
 "tensorboard": false,
 "lora": {
  "rank": 2
 },
 "optim": {
  "lr": 0.003
 }
}
