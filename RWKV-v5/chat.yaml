# Fine-tune all of rwkv5.pth, such as an Eagle or World model, on the chats in my-chats.jsonl.
#
#   python RWKV-v5/lightning_trainer.py fit -c RWKV-v5/chat.yaml --auto-resume-ckpt-dir auto
#   python RWKV-v5/export_checkpoint.py runs/v5-chat/checkpoints v5-chat.pth fp32

inherit: ../recipes/chat.yaml
run_name: v5-chat

model:
  load_model: rwkv5.pth
