data:
  data_path: built/hub
  source: data/tree-facts
  custom_text_key: fact
  tokenizer: world
