# Fine-tune rwkv5.pth on the chats in my-chats.jsonl with LoRA, in a fraction of the memory.
#
#   python RWKV-v5/lightning_trainer.py fit -c RWKV-v5/lora.yaml --auto-resume-ckpt-dir auto
#   python RWKV-v5/export_checkpoint.py runs/v5-lora/checkpoints v5-lora.pth

inherit: ../recipes/lora.yaml
run_name: v5-lora

model:
  load_model: rwkv5.pth
