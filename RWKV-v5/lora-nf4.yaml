# LoRA on my-chats.jsonl with the frozen matrices of rwkv5.pth in 4 bits. It needs pip install ".[quantization]".
#
#   python RWKV-v5/lightning_trainer.py fit -c RWKV-v5/lora-nf4.yaml --auto-resume-ckpt-dir auto
#   python RWKV-v5/export_checkpoint.py runs/v5-lora-nf4/checkpoints v5-lora-nf4.pth

inherit: ../recipes/lora-nf4.yaml
run_name: v5-lora-nf4

model:
  load_model: rwkv5.pth
