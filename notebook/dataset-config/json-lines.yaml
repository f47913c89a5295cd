data:
  data_path: built/json-lines
  source: json
  source_data_dir: data/answers.jsonl
  tokenizer: world
