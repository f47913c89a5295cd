trainer:
  accelerator: cpu
  precision: 32
  default_root_dir: built
  max_epochs: 60
  check_val_every_n_epoch: 60
  target_batch_size: 8
model:
  load_model: built/untrained.pth
  lr_init: 3e-3
  lr_final: 3e-4
  warmup_steps: 5
data:
  data_path: built/answers
  source: json
  source_data_dir: dataset-config/data/answers.jsonl
