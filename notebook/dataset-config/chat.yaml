data:
  data_path: built/chat
  source: json
  source_data_dir: data/chats.jsonl
  tokenizer: world
