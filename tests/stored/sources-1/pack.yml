datapack:
  data_path: mixed
  mixing_mode: concat
dataset:
- dataset_weight: 2
  source_data_dir: pairs.jsonl
- data_path: prepared
  source: null
default:
  data_path: parts
  source: json
  tokenizer: bytes
