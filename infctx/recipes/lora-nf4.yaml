# Fine-tune on chats with LoRA on a 4-bit model (QLoRA), if it does not fit otherwise.
# It needs `pip install bitsandbytes`. The export merges into the unquantized model.
#
#   infctx fit -c lora-nf4.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/lora-nf4/checkpoints lora-nf4.pth

inherit: lora.yaml
run_name: lora-nf4

model:
  quantization: nf4
