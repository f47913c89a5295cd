# Fine-tune all of model.pth on the chats in my-chats.jsonl. Only the assistant's turns are trained on. A line is:
# {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}
# or {"instruction": "Say hello.", "input": "", "output": "Hello!"}
#
#   infctx preview -c recipes/chat.yaml
#   infctx fit -c recipes/chat.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/chat/checkpoints chat.pth fp32

inherit: base.yaml
run_name: chat

trainer:
  max_epochs: 2

data:
  data_path: datapath/chat
  source: json
  source_data_dir: my-chats.jsonl
  alpaca_as_chat: true
  test_split_shuffle: true
