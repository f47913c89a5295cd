# Train a whole model further on text.
#
#   infctx fit -c base.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/text/checkpoints text.pth fp32

run_name: text
seed_everything: 1

trainer:
  max_epochs: 1
  target_batch_size: 32 # Samples per step, over all devices.
  microbatch_size: auto
  gradient_clip_val: 1.0
  val_check_interval: 0.25 # Validate four times per epoch.
  callbacks:
    class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      train_time_interval: "0:30:00" # To use every_n_train_steps instead, set this to null.
      monitor: step # Keep the two latest.
      mode: max
      save_top_k: 2
      save_last: true

model:
  load_model: model.pth
  ctx_len: auto # auto, here and for microbatch_size and grad_cp, is the fastest that fits. The result is the same.
  grad_cp: auto
  lr_init: 1e-5 # The peak learning rate, which decays to lr_final.
  lr_final: 1e-6
  warmup_ratio: 0.03

data:
  data_path: datapath/text # The tokenized data is kept here.
  source: text
  source_data_dir: my-texts
