# Teach a model to use 131,072 tokens of context.
# Give it texts of about that length or more, such as books: short texts have no long-range dependencies to learn.
# The activations take no more memory than with short samples, and each sample still gets its exact gradient.
#
#   infctx fit -c context-128k.yaml --auto-resume-ckpt-dir auto
#   infctx export runs/context-128k/checkpoints context-128k.pth fp32

inherit: base.yaml
run_name: context-128k

trainer:
  target_batch_size: 8 # Up to a million tokens per step, on any number of devices.
  sequence_parallel: auto # Devices share samples when there are not enough to go around.

model:
  # Samples grow to their full length over the first tenth of the run.
  seq_len_warmup_ratio: 0.1
  seq_len_warmup_min: 4096

data:
  data_path: datapath/context-128k
  source_data_dir: my-long-texts
  text_rechunk_size: 131072 # The most tokens in a sample.
  text_rechunk_join: false # Each text is cut by itself, so that no sample holds parts of two.
