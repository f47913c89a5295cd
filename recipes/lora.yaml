# The chat recipe with LoRA, in a fraction of the memory: model.pth is frozen, and only low-rank adapters are trained.
# The first export is a whole model, and the second the adapter alone, in the peft library's layout.
#
#   infctx fit -c recipes/lora.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/lora/checkpoints lora.pth
#   infctx export runs/lora/checkpoints adapter --format adapter

inherit: chat.yaml
run_name: lora

model:
  lora_r: 16
  lr_init: 2e-4
  lr_final: 2e-5
