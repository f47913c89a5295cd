# Teach rwkv5.pth the style or task of my-chats.jsonl by training only the state that it starts from.
# The first export is a model with that state in it, which the rwkv package reads, and the second the state alone.
#
#   python RWKV-v5/lightning_trainer.py fit -c RWKV-v5/state-tuning.yaml --auto-resume-ckpt-dir auto
#   python RWKV-v5/export_checkpoint.py runs/v5-state-tuning/checkpoints v5-state-tuning.pth
#   python RWKV-v5/export_checkpoint.py runs/v5-state-tuning/checkpoints v5-state.pth --format state

inherit: ../recipes/state-tuning.yaml
run_name: v5-state-tuning

model:
  load_model: rwkv5.pth
