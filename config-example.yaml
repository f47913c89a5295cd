# An infctx config. Copy it, set model.load_model and data.source_data_dir, and run:
#
#   python lightning_trainer.py fit -c config.yml
#
# A commented key shows its default. Any key can be overridden on the command line, as in --model.ctx_len=4096.
# Relative paths start at the folder that you run the command in.

# Decides the order of the rows and any dropout. With true, a seed is drawn at random and printed.
seed_everything: 1

# A checkpoint to go on from. The run continues as if it had never stopped.
ckpt_path: null

# Every argument of Lightning's Trainer is accepted here. Where Lightning says "batch", read "optimizer step".
trainer:
  # auto takes the GPUs if there are any, and the CPU otherwise.
  accelerator: auto
  devices: auto
  # auto, or ddp: each device holds the whole model and takes a share of every step's samples.
  strategy: auto
  # bf16 multiplies matrices in 16 bits and keeps the weights, state and gradients in 32. 32 is slower and finer.
  precision: bf16

  # The run ends at whichever limit it meets first. -1 sets none.
  max_epochs: 1
  max_steps: -1

  # How many samples go into one update of the weights. More gives steadier and fewer updates, and needs no more memory.
  target_batch_size: 32
  # How many segments of ctx_len tokens a device computes side by side. Raise it while memory allows.
  microbatch_size: 1
  # Shrinks an unusually large gradient, so that one odd batch cannot wreck the model.
  gradient_clip_val: 1.0

  # The end of the run is always saved, under its own name and as last.ckpt.
  callbacks:
    class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: checkpoints
      every_n_train_steps: 100
      # Keep the three latest.
      monitor: step
      mode: max
      save_top_k: 3
      save_last: true

  # Metrics go to a CSV file under lightning_logs. For Weights & Biases instead:
  # logger:
  #   class_path: lightning.pytorch.loggers.WandbLogger
  #   init_args:
  #     project: rwkv
  #     name: my first run

model:
  # ---- The starting model

  # The .pth file or checkpoint to start from. Required; `infctx init` makes an untrained one. The generation
  # and every size are read from the file.
  load_model: model.pth

  # A check: the run stops unless the file has this many layers. -1 or null skips it.
  # n_layer: -1

  # A check on the model's width.
  # n_embd: -1

  # A check on the size of the model's vocabulary.
  # vocab_size: -1

  # A check on the width of the time mix.
  # dim_att: null

  # A check on the width of the channel mix.
  # dim_ffn: null

  # ---- Memory and speed (the result stays the same)

  # How many tokens of a sample are in memory at once. A longer sample is worked through in segments of this
  # size and still gets its exact gradient. Lower it if memory runs out; raise it to keep a GPU busy.
  ctx_len: 2048

  # Compute each layer again in the backward pass instead of keeping its activations. This saves most of the
  # activation memory for one more forward pass. Turn it off if the run fits without.
  # grad_cp: true

  # Work through long samples segment by segment. With false, a whole sample is in memory at once: the
  # gradient is the same, and memory grows with its length.
  # bptt_learning: true

  # The code that runs the recurrence: auto, cuda (NVIDIA GPUs), fla (any GPU; needs the fla extra), cpp
  # (CPUs), torch (any device, slow) or reference (for checks). auto takes the first that works, and says so
  # when it falls back; a backend that you name fails instead.
  # wkv_backend: auto

  # Hand unused GPU memory back after each segment. Slow; try it only against memory fragmentation.
  # substep_cuda_cache_clear: false

  # How exact a GPU's fp32 matrix products are: high allows TF32, highest does not, null keeps torch's
  # setting. A CPU always computes them in full.
  # torch_set_float32_matmul_precision: high

  # ---- Learning rate: warm-up, then decay, then constant

  # The size of the updates at the start. Required for training. Try 6e-4 for a small new model and 1e-5 to
  # fine-tune a large one. If the loss jumps or climbs, it is too high.
  lr_init: 6e-4

  # The rate that the decay ends at and stays at. A negative value keeps lr_init throughout.
  lr_final: 6e-5

  # When the rate reaches lr_final, counted from the start of the run. 0 uses lr_final at once. -1 is the end
  # of the run, or 10 epochs if the run has no end.
  # lr_period: -1

  # The unit of lr_period: passes over the data, or optimizer steps.
  # lr_period_type: epoch

  # The shape of the decay.
  # lr_type: cosine

  # Climb from a fifth of the rate to all of it over this many first steps. 10 steadies a new model; -1 is
  # none.
  warmup_steps: 10

  # Train the state's decay at twice the rate, and RWKV-4's time_first at three times, as RWKV-LM does.
  # layerwise_lr: true

  # ---- The AdamW optimizer

  # How slowly the running average of the gradient forgets. Rarely changed.
  # beta1: 0.9

  # How slowly the running average of the squared gradient forgets. Rarely changed.
  # beta2: 0.99

  # Gradients smaller than this get smaller updates. RWKV-LM trains RWKV-7 with 1e-18.
  # adam_eps: 1e-08

  # How strongly the large matrices are pulled towards zero, which counters overfitting.
  # weight_decay: 0.01

  # ---- Shortcuts on long samples (these change what is learned)

  # Learn only from each sample's last k x ctx_len predictions; the tokens before them just build the state.
  # -1 learns from all of it.
  # bptt_learning_range: -1

  # Stop the gradient at every segment boundary. It saves one forward pass, but the model is no longer taught
  # what to remember for later segments.
  # bptt_truncated_learning: false

  # Cut each training sample that is longer than ctx_len to the largest of these lengths that it reaches.
  # ctx_len_cutoffs: []

  # For each cutoff, how many leading tokens of a sample cut to it just build the state. Empty means none.
  # ctx_len_warmup_steps: []

  # ---- Dropout and token weights

  # The share of the model's activations zeroed at random in training. 0.01 to 0.05 can help with many epochs
  # on little data.
  # dropout: 0.0

  # Do not learn from tokens whose loss is already at or below this. 0 learns from all.
  # token_loss_threshold: 0.0

  # The share of tokens, picked at random in each step, not to learn from.
  # token_dropout_rate: 0.0

  # The weight of a sample's first trained token; weights run evenly to 2 minus this at its last. Below 1
  # stresses the end of each sample.
  # position_loss_bias: 1.0

  # Weight validation/loss in the same way.
  # position_loss_bias_in_validation: false

  # ---- Logging

  # Log the training loss of all devices together. With false it is that of the first device's samples.
  # consolidated_logging: true

  # Print a line for each backward pass within a step, to watch very long steps advance.
  # substep_logging: false

data:
  # ---- Where the data comes from and where it is kept

  # The folder that holds the tokenized data set. Required. With a source, it is built here, and built again
  # whenever the files, the tokenizer or the settings change. Give it a folder of its own.
  data_path: datapath

  # The kind of files to build from: text, json (one array, or one object per line) or csv. With null, nothing
  # is built and data_path must already hold a data set.
  source: text

  # The file to read, or a folder to search, subfolders included, for files of the source's kind.
  source_data_dir: my-texts

  # Details of how to read the files. {sample_by: line} makes each line of a text file a document, where the
  # default is one document per file. {delimiter: ";"} sets the separator of a CSV file. {data_files:
  # "**/*.py"} picks the files in source_data_dir by a pattern instead of by their extension.
  # source_dataset_params: null

  # Use data_path as it is, without looking at the source files. Later changes to them, or to the settings
  # that shape the data, then have no effect.
  # skip_datapath_setup: false

  # ---- How text becomes tokens, the numbers that a model reads

  # neox, world, bytes, or a Hugging Face name, folder or tokenizer.json. It must be the one that the model
  # was trained with. With null, the size of the model's vocabulary decides, and without a model it is neox.
  # tokenizer: null

  # End each document with the tokenizer's end token, so that the model learns when to stop. With false,
  # rechunking joins documents with nothing between them.
  # add_end_token: true

  # With the world tokenizer, read <|endoftext|> in your text as the end token rather than as ordinary text.
  # world_add_endoftext_token: true

  # ---- Which parts of a JSON or CSV row are trained

  # Train on this column, such as code or body, and leave the others out. With null, a row needs either the
  # columns prompt and completion or the column text.
  # custom_text_key: null

  # Teach the model to write the prompts too. By default it reads the prompt and learns only the completion.
  # disable_prompt_completion_mask: false

  # ---- The length of the samples

  # Drop rows with fewer tokens than this, counting the end token; -1 sets no limit. With source: text the
  # limit applies to the chunks, otherwise to the rows before any rechunking.
  # min_token_size: -1

  # Drop rows with more tokens than this; -1 sets no limit. It is applied like min_token_size. A row that is
  # too long is left out whole, never shortened.
  # max_token_size: -1

  # Rechunking joins all documents and cuts them into samples of this many tokens; the last may be shorter. It
  # sets how far back the model learns to look, and may exceed model.ctx_len. 0 keeps each document whole.
  # text_rechunk_size: 2048

  # Rechunk when the source is text.
  # text_rechunk_auto: true

  # Rechunk whatever the source is. A cut may then fall between a prompt and its completion.
  # text_rechunk_force: false

  # ---- The rows held out for validation, and the order of the rest

  # How many rows to keep out of training, to measure the model on text that it has not seen: a fraction such
  # as 0.01 (rounded up) or a whole number of rows. At least one row is always held out.
  # test_split: 0.01

  # Shuffle the rows once, the same way every time, before the test rows are taken. With false, the test rows
  # are the last ones.
  # test_split_shuffle: false

  # Train on the rows in a new order each epoch, drawn from the seed. With false, they come in the saved
  # order.
  # dataloader_shuffle_training: true
