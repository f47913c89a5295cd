# Train a new RWKV-7 from scratch on text.
# The learning rate suits this size (0.1B).
#
#   infctx init --arch v7 --n_layer 12 --n_embd 768 --vocab_size world --skip-if-exists new.pth
#   infctx fit -c pretrain.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/pretrain/checkpoints pretrained.pth

inherit: base.yaml
run_name: pretrain

trainer:
  target_batch_size: 128 # About 500,000 tokens per step. With less than a billion tokens in all, try 16.
  val_check_interval: 0.05
  limit_val_batches: 4

model:
  load_model: new.pth
  optimizer: muon # It needs fewer tokens than adamw, which DeepSpeed and adapters need instead.
  lr_init: 6e-4
  lr_final: 6e-5
  warmup_ratio: 0.01
  adam_eps: 1e-18
  weight_decay: 0.1

data:
  data_path: datapath/pretrain
  text_rechunk_size: 4096 # Tokens per sample.
