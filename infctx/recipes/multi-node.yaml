# Train a new 1.5B RWKV-7 on two machines with eight GPUs each.
# It needs a shared directory, and `pip install "infctx[deepspeed]"`. Run `fit` on each machine, with its own NODE_RANK
# and the first machine's address, and the other commands once. The manual's page on scaling has SLURM and torchrun.
#
#   infctx init --arch v7 --n_layer 24 --n_embd 2048 --vocab_size world --skip-if-exists new-1b5.pth
#   infctx prepare -c multi-node.yaml
#   MASTER_ADDR=node0 MASTER_PORT=29500 NODE_RANK=0 infctx fit -c multi-node.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/multi-node/checkpoints multi-node.pth

inherit: pretrain.yaml
run_name: multi-node

trainer:
  num_nodes: 2
  devices: 8
  strategy: deepspeed_stage_1 # Shards the optimizer state, and reduces gradients only once per step.
  target_batch_size: 256
  strict_batch_size: true

model:
  load_model: new-1b5.pth
  optimizer: adamw # DeepSpeed cannot run Muon. For that, use the strategy ddp or fsdp.
  lr_init: 3e-4
  lr_final: 3e-5
