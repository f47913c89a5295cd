data:
  data_path: built/text
  source: text
  source_data_dir: data/text
  tokenizer: world
  text_rechunk_size: 24  # Tiny, for this example. Real runs use thousands.
