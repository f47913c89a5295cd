# Train a new RWKV-5 from scratch on the .txt files in my-texts/.
#
#   python RWKV-v5/init_model.py --n_layer 12 --n_embd 768 --vocab_size world --skip-if-exists v5-new.pth
#   python RWKV-v5/lightning_trainer.py fit -c RWKV-v5/pretrain.yaml --auto-resume-ckpt-dir auto
#   python RWKV-v5/export_checkpoint.py runs/v5-pretrain/checkpoints v5-pretrain.pth

inherit: ../recipes/pretrain.yaml
run_name: v5-pretrain

model:
  load_model: v5-new.pth
  optimizer: adamw # Muon has been compared with it only on RWKV-7.
  adam_eps: 1e-8 # The inherited value is RWKV-7's.
