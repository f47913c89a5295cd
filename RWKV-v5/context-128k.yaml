# Teach rwkv5.pth to use 131,072 tokens of context, on the books or other long .txt files in my-long-texts/.
#
#   python RWKV-v5/lightning_trainer.py fit -c RWKV-v5/context-128k.yaml --auto-resume-ckpt-dir auto
#   python RWKV-v5/export_checkpoint.py runs/v5-context-128k/checkpoints v5-context-128k.pth fp32

inherit: ../recipes/context-128k.yaml
run_name: v5-context-128k

model:
  load_model: rwkv5.pth
