# Teach a chat model to prefer one answer to another, with DPO.
# A line of the data is:
# {"prompt": [{"role": "user", "content": "Hi"}], "chosen": "Hello! How can I help?", "rejected": "What?"}
#
#   infctx preview -c dpo.yaml
#   infctx fit -c dpo.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/dpo/checkpoints dpo.pth fp32

inherit: chat.yaml
run_name: dpo

model:
  objective: dpo # Or orpo, simpo or kto: see docs/preference-tuning.md.
  lr_init: 1e-6 # The peak learning rate, which decays to lr_final. With lora_r, try 1e-5.
  lr_final: 1e-7
  warmup_ratio: 0.1

data:
  data_path: datapath/dpo # The tokenized data is kept here.
  source_data_dir: my-pairs.jsonl
  test_split: 0.05 # The share of the prompts that is held out for validation.
