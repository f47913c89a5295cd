datapack:
  data_path: built/datapack
  mixing_mode: shuffle
default:
  data_path: built/datapack-parts
  tokenizer: world
dataset:
  - name: stories
    source: text
    source_data_dir: data/text
    text_rechunk_size: 24
  - name: chats
    source: json
    source_data_dir: data/chats.jsonl
    dataset_weight: 2
