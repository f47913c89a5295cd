# Fine-tune a whole model on chats.
# Only the assistant's turns are trained on. A line of the data is:
# {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}
# or {"instruction": "Say hello.", "input": "", "output": "Hello!"}
#
#   infctx preview -c chat.yaml
#   infctx fit -c chat.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/chat/checkpoints chat.pth fp32

inherit: base.yaml
run_name: chat

trainer:
  max_epochs: 2

data:
  data_path: datapath/chat # The tokenized data is kept here.
  source: json
  source_data_dir: my-chats.jsonl
  alpaca_as_chat: true # Train on instruction rows as chats.
  test_split_shuffle: true # Hold out random rows for validation, not the last ones.
