# QLoRA: LoRA with the blocks' frozen matrices in 4 bits, for a model that does not fit otherwise. It needs
# pip install ".[quantization]". The export merges into the unquantized model.pth.
#
#   infctx fit -c recipes/lora-nf4.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/lora-nf4/checkpoints lora-nf4.pth

inherit: lora.yaml
run_name: lora-nf4

model:
  quantization: nf4
