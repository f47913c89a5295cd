# Teach a model the style or task of some chats by training only its initial state.
# The learning rates are those that RWKV-LM suggests. If the loss rises, try a tenth of them.
#
#   infctx fit -c state-tuning.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/state-tuning/checkpoints state.pth --format state
#   infctx generate model.pth --state state.pth --prompt $'User: Hi\n\nAssistant:'

inherit: chat.yaml
run_name: state-tuning

model:
  state_tuning: true
  lr_init: 1.0
  lr_final: 0.01
