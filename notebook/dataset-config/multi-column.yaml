data:
  data_path: built/multi-column
  source: csv
  source_data_dir: data/instructions.csv
  tokenizer: world
  multi_column_keys: [instruction, input, output]
  multi_column_prefix: ["Instruction:\n", "Input:\n", "Response:\n"]
  multi_column_train_mask: [false, false, true]
  multi_column_separator: "\n\n"
