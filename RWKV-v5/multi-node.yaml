# Pre-train a 1.5B RWKV-5 on two machines with eight GPUs each, in a folder that they share. It needs
# pip install ".[deepspeed]". Run `fit` on each machine, with the first one's name and its own NODE_RANK.
#
#   python RWKV-v5/init_model.py --n_layer 24 --n_embd 2048 --vocab_size world --skip-if-exists v5-new-1b5.pth
#   python RWKV-v5/preload_datapath.py RWKV-v5/multi-node.yaml
#   MASTER_ADDR=node0 MASTER_PORT=29500 NODE_RANK=0 infctx fit -c RWKV-v5/multi-node.yaml --auto-resume-ckpt-dir auto
#   python RWKV-v5/export_checkpoint.py runs/v5-multi-node/checkpoints v5-multi-node.pth

inherit: ../recipes/multi-node.yaml
run_name: v5-multi-node

model:
  load_model: v5-new-1b5.pth
  adam_eps: 1e-8 # The inherited value is RWKV-7's.
