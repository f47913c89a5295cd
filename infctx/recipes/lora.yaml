# Fine-tune on chats with LoRA, in a fraction of the memory.
# The model is frozen, and only low-rank adapters are trained, on the assistant's turns. A line of the data is:
# {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}
# The first export is a whole model, and the second the adapter alone, in the peft library's layout.
#
#   infctx fit -c lora.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/lora/checkpoints tuned.pth
#   infctx export runs/lora/checkpoints adapter --format adapter

inherit: chat.yaml
run_name: lora

model:
  lora_r: 16 # The adapters' rank. A higher one can learn more.
  lr_init: 2e-4 # The peak learning rate, which decays to lr_final.
  lr_final: 2e-5
