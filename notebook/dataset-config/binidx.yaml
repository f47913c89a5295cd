data:
  data_path: built/binidx
  source: built/tokens
  tokenizer: binidx
