# An infctx config that explains every key. Copy it, set model.load_model and data.source_data_dir, and run:
#
#   python lightning_trainer.py fit -c config.yml
#
# A commented key shows its default. Any key can be overridden on the command line, as in --model.ctx_len=4096.
# Relative paths start at the working directory. `trainer:` also takes every other argument of
# Lightning's Trainer. For short configs for common jobs, see recipes/.

# ---- The run

# Other config files to build on, as in [base.yml, small-gpu.yml], relative to this file. Later ones win, this
# file wins over them, and flags win over all.
# inherit: []

# The seed for the order of the rows, dropout and LoRA's initialization. Change it to see how much of a result
# is chance. true or false picks one at random and prints it. A resumed run keeps its checkpoint's.
seed_everything: 1

# Keep the checkpoints, logs and wandb run in run_dir/run_name, unless the config sets their paths. Give each
# experiment its own name, such as chat-lr2e-5.
# run_name: null

# The directory that holds the named runs; null is runs. Without a run_name, it is this run's directory. A
# checkpoint of full training takes about 12 bytes per parameter there.
# run_dir: null

# A checkpoint to resume from as if the run had never stopped, or to validate; last is the run's last.ckpt.
# Changed settings, such as the learning rate, apply. To start a new run from its weights, use
# model.load_model instead.
# ckpt_path: null

# debug, info, warning or error. debug lists the config files, and error hides fallbacks and dropped rows.
# log_level: info

# Continue when inputs do not match. The error names the kind to list here: tokenizer (not the model's),
# stale_data (a dataset from RWKV-infctx-trainer is older than its source), base_model (an adapter or
# checkpoint began from another model), resume_data (a run resumes with other samples), optimizer (it resumes
# with another optimizer or other frozen tensors, which start without optimizer state), or lr_final (above
# lr_init).
# allow_mismatch: null

trainer:
  # ---- Hardware

  # gpu, cpu, or auto for the GPUs if there are any. With gpu, a missing driver gives an error instead of a
  # very slow run. On a Mac, auto is the CPU; gpu or mps selects its GPU.
  accelerator: auto

  # How many GPUs of each machine to use, or which, as in [0, 2]; auto is all. With target_batch_size set,
  # more GPUs give the same result sooner. On a CPU it is the number of processes.
  devices: auto

  # The number of machines. Each runs the same command, and gradients cross the network in every step.
  # num_nodes: 1

  # How many seconds a multi-node run waits for all nodes to start. Building the dataset does not count.
  # join_timeout: 300

  # The distributed strategy. With auto or ddp each device holds the whole model. If that does not fit, try
  # deepspeed_stage_1, deepspeed_stage_2, then deepspeed_stage_3 or fsdp: each shards more and communicates
  # more. deepspeed_stage_2_offload and deepspeed_stage_3_offload also use CPU memory, and so help on one GPU
  # too. See docs/scaling.md.
  strategy: auto

  # Sequence parallelism: how many devices share each sample, a segment each, with an exact gradient. It must
  # divide the number of devices. auto splits samples when that is faster, as with fewer long samples than
  # devices.
  # sequence_parallel: auto

  # The dtype of matmuls. Keep bf16; a GPU without it, such as a T4, falls back to 16 (fp16 with loss
  # scaling). With both, trained weights, the state and gradients stay in fp32. 32 is more exact, slower and
  # larger; 64 is for checks. A CPU falls back to 32 from 16, and from bf16 if it lacks those instructions.
  # Each fallback prints a warning.
  precision: bf16

  # The dtype in which DeepSpeed accumulates gradients. 16-bit halves their memory, but long sums lose small
  # terms to rounding. Try it only if a run almost fits.
  # grad_accum_dtype: fp32

  # ---- The length of the run

  # Stop after this many passes over the training rows. Start with 1, or 2 to 3 on little data; after too
  # many, validation/loss rises. -1 sets no limit, and null is 1000 unless max_steps or max_time is set.
  max_epochs: 1

  # Stop after this many optimizer steps; -1 sets no limit. The first limit that is met ends the run, and the
  # learning rate's decay with it. Try 20 to see that a config works.
  # max_steps: -1

  # Save and stop after this much training, as in "00:12:00:00" (days, hours, minutes, seconds). The learning
  # rate schedule ignores it, so set max_steps too.
  # max_time: null

  # ---- Samples per step

  # The global batch size: samples per optimizer step, rounded down to a multiple of the device count unless
  # it is smaller. Gradient accumulation is automatic, so a larger batch gives fewer, steadier updates in the
  # same memory. Start with 32 to fine-tune, and a few hundred to pre-train. -1 leaves it to
  # accumulate_grad_batches.
  target_batch_size: 32

  # The global batch size in tokens, for very mixed lengths; target_batch_size must then be -1. Each step
  # takes whole samples up to this many tokens, on any hardware, or one longer sample. Try 65536 to fine-tune.
  # target_batch_tokens: null

  # How many segments of ctx_len tokens a device computes in one pass. More keep a GPU busier and need more
  # memory; with target_batch_size set, the result is the same. auto takes the fastest number that fits, and
  # never changes the batch. With dropout, whose masks depend on it, auto is 1.
  microbatch_size: auto

  # Gradient accumulation steps, instead of target_batch_size, for configs from other trainers. A step has
  # this x microbatch_size (1 for auto) x devices samples, so the result changes with the hardware.
  # accumulate_grad_batches: 1

  # Stop, instead of rounding, if the devices do not divide target_batch_size, so that runs stay comparable.
  # strict_batch_size: false

  # Has no effect: samples are always sharded over the devices exactly once.
  # use_distributed_sampler: false

  # ---- Guarding against bad steps

  # Gradient clipping: scale a larger gradient down to this norm; 0 is off. Start with 1.0, and lower it if
  # the loss has spikes. null is 1.0 for RWKV-7, as in RWKV-LM, and 0 for the older generations.
  gradient_clip_val: 1.0

  # norm (the default) keeps the gradient's direction. value clips each element, but not under DeepSpeed.
  # gradient_clip_algorithm: null

  # A step whose loss or gradient is NaN or infinite is skipped, and this many in a row end the run. Before
  # you raise it, try a lower learning rate.
  # max_nonfinite_steps: 3

  # ---- Validation

  # Validate every N steps, or at a fraction of an epoch, such as 0.25; null is after each epoch. Try 500 on
  # long epochs; training waits meanwhile. The last planned step is validated too.
  # val_check_interval: null

  # Validate only every N epochs, for very short epochs. With null, val_check_interval counts steps across
  # epochs, and may be longer than one; a run shorter than that interval never validates.
  # check_val_every_n_epoch: 1

  # Validate on only this many batches of val_batch_size, or a fraction of them, such as 0.1. 0 is none, and
  # null is all. Try 20 if validation takes too long; its loss is then a rougher estimate.
  # limit_val_batches: null

  # The samples in each batch that limit_val_batches counts; it costs no memory. null is the training batch
  # size, or 32 with target_batch_tokens. Set it to validate on the same rows whatever the batch is.
  # val_batch_size: null

  # microbatch_size for validation, which needs less memory. null is the same as in training; try twice that.
  # val_microbatch_size: null

  # Validation batches before the first step. null is a whole validation, logged as the baseline. 0 saves that
  # time, and another number only tests that validation works.
  # num_sanity_val_steps: null

  # ---- Logs and progress

  # A logger, or a list of them; false turns all logging off. Otherwise every run writes metrics.csv and
  # run-id.json in lightning_logs/version_N, for `infctx plot`. For live charts add TensorBoardLogger, or
  # {class_path: WandbLogger, init_args: {project: rwkv}} to upload to Weights & Biases; they need the
  # tensorboard or wandb extra.
  # logger: null

  # Log metrics every N steps; null is 1. Try 10 or 50 on a long run, for smaller logs that may miss a spike.
  # log_every_n_steps: null

  # The directory for logs and checkpoints that have no path of their own. null is the run directory, or else
  # the working directory. It is simpler to set run_name.
  # default_root_dir: null

  # false hides the progress bar. Set it when the output goes to a file, which the bar would fill.
  # enable_progress_bar: null

  # true prints Lightning's table of layers at the start. The plan always shows the parameter counts.
  # enable_model_summary: null

  # ---- Saving

  # Pairs of [interval, last step], to study early learning: [[2, 10], [10, 100]] saves every 2 steps until
  # step 10, then every 10 to the end of the run. All are kept unless a ModelCheckpoint sets save_top_k, so
  # watch the disk.
  # checkpoint_tiers: null

  # Save at this fraction of the run: 0.1 gives ten checkpoints. They are kept like those of checkpoint_tiers.
  # checkpoint_ratio: null

  # Lightning callbacks: a class_path with its init_args, or a list of them. ModelCheckpoint sets when to
  # save; without one, only the latest epoch is kept. The final step is always saved, also as last.ckpt. The
  # flag --trainer.callbacks.init_args.KEY applies to the ModelCheckpoint, and adds one if there is none.
  callbacks:
    class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:

      # ---- The init_args of a ModelCheckpoint in callbacks

      # Where to save. null is the run directory's checkpoints/, or else one beside the logs.
      dirpath: checkpoints

      # Save every N steps. A crash loses the steps since the last save, and each save pauses training, so aim
      # at a few saves an hour.
      every_n_train_steps: 100

      # Save at a time interval instead, such as "0:30:00". Set only one of the three intervals.
      # train_time_interval: null

      # Save every N epochs instead; 1 if no interval is set. Give 0 with checkpoint_tiers or
      # checkpoint_ratio, to save only at their steps.
      # every_n_epochs: null

      # How many to keep: the best by monitor, or else the latest. Try 3; -1 keeps all, and fills the disk.
      save_top_k: 3

      # The metric that ranks checkpoints: step keeps the latest, and validation/loss the best.
      monitor: step

      # Whether the highest or the lowest of monitor is best: max for step, min for a loss.
      mode: max

      # Also name the latest checkpoint last.ckpt, so that export finds it during the run. It takes no more
      # space while that step is also kept under its own name.
      save_last: true

      # Leave out the optimizer's state, two thirds of the size. It then exports, but cannot resume.
      # save_weights_only: false

model:
  # ---- The starting model

  # Required: a .pth or .safetensors file, a checkpoint, a Hugging Face or fla directory, or
  # hf://owner/repository/file.pth. Its weights give the generation and every size. `infctx init` makes a new
  # one.
  load_model: model.pth

  # The expected number of layers. Set it, or a size below, to stop on a wrong file. -1 or null skips the
  # check.
  # n_layer: -1

  # The expected width (embedding size).
  # n_embd: -1

  # The expected vocabulary size.
  # vocab_size: -1

  # The expected width of the time mix, RWKV's counterpart of attention.
  # dim_att: null

  # The expected hidden width of the channel mix, RWKV's feed-forward layer.
  # dim_ffn: null

  # ---- Fine-tuning only a part of the model

  # The LoRA rank; 0 trains the full model. LoRA freezes the model and trains low-rank matrices A and B beside
  # its blocks' linear layers. It needs far less memory and gives small checkpoints, but can learn less. Start
  # with 16 and an lr_init of 2e-4; raise it to teach much new material.
  # lora_r: 0

  # Scales LoRA's output by lora_alpha / lora_r, much like a learning rate. null is twice lora_r. Rarely
  # changed.
  # lora_alpha: null

  # Dropout on the adapter's inputs, at a small cost in speed. Try 0.05 if only the training loss falls.
  # lora_dropout: 0.0

  # The blocks' linear layers that get an adapter, by the end of their names, such as [att.key, att.value] or
  # [ffn.*]. Empty means all. Fewer save a little memory and learn less.
  # lora_target_modules: []

  # Modules to train in full beside an adapter, at full memory cost, and to save with it. After `infctx
  # resize`, give [emb, head], or the new tokens learn nothing.
  # lora_modules_to_save: []

  # The rank of MiSS, RWKV-PEFT's recommended alternative to LoRA, with one small matrix for each linear
  # layer. Start with 32, which has as many parameters as a lora_r of 16, and an lr_init of 2e-5.
  # lora_dropout, lora_target_modules and lora_modules_to_save apply to it too.
  # miss_r: 0

  # A directory from `infctx export --format adapter` or the peft library, to train further. It turns on LoRA
  # or MiSS with its own rank, alpha and layers; if you set those keys too, they must match.
  # load_adapter: null

  # Freeze the model and train only the initial state, which acts like a learned prompt. It is the cheapest
  # way to set a style or a task, and teaches no new facts. Start with lr_init 1 and lr_final 0.01. It works
  # for RWKV-5 to 7, also with LoRA or MiSS.
  # state_tuning: false

  # The state's peak learning rate beside LoRA or MiSS, on their schedule. null is lr_init, at which the state
  # hardly moves. Try 0.01, and compare the validation loss.
  # state_lr: null

  # A file from `infctx export --format state` to train further, instead of zeros. It turns state_tuning on.
  # load_state: null

  # Freeze the first N blocks. That saves their gradients and optimizer state and, with emb in
  # freeze_patterns, their backward pass. Try half of them on little data.
  # freeze_layers: 0

  # Modules or parameters to freeze likewise, such as [emb, head] or [blocks.*.ffn, time_decay]; * is any
  # text.
  # freeze_patterns: []

  # With an adapter or state tuning, keep the blocks' frozen matrices in 8 or 4 bits instead of 16, to make
  # the model fit. Steps are slower, and nf4 costs some quality. It needs the quantization extra.
  # quantization: null

  # ---- Preference tuning

  # The loss. cross_entropy teaches the model to write the data; dpo, orpo and simpo, to prefer each row's
  # chosen answer to its rejected one. kto learns from single answers labeled true or false. Start with dpo,
  # on a model that already follows instructions: see docs/preference-tuning.md.
  # objective: cross_entropy

  # For dpo and kto, a higher value keeps the model closer to its start. For simpo it scales the rewards, and
  # for orpo it weights the preference against the chosen answer's cross-entropy. null is 0.1, or 2 for simpo.
  # preference_beta: null

  # How far simpo wants the chosen answer's reward above the rejected one's. Try 0.3 to 1.5; more costs
  # fluency.
  # simpo_margin: 0.5

  # kto's weight for an answer labeled false; one labeled true has 1. If one kind is much rarer, set it to the
  # number of true rows divided by the number of false ones.
  # kto_undesirable_weight: 1.0

  # ---- Memory and speed (the result stays the same)

  # How many tokens of a sample are in memory at once. A longer sample is processed in segments of this size,
  # and still gets its exact gradient. auto takes the fastest length that fits, or 2048 with
  # bptt_learning_range, bptt_truncated_learning or ctx_len_cutoffs, whose result depends on it.
  ctx_len: 2048

  # Gradient checkpointing: recompute each layer but the last in the backward pass. It saves most of the
  # activations' memory, and costs one more forward pass. auto turns it on only where memory is short.
  # grad_cp: auto

  # Backpropagate through long samples segment by segment (BPTT). Leave it on: with false the gradient is the
  # same, but memory grows with a sample's length.
  # bptt_learning: true

  # GB of CPU memory per device for the states between a long sample's segments. Further states go to a file
  # in the cache directory, so raise it if that disk is slow or small. null is 2 with a GPU, and 0.05 on a
  # CPU.
  # boundary_memory_gb: null

  # The kernel for the WKV recurrence: auto, cuda (NVIDIA GPUs), fla (any GPU; needs the fla extra), cpp
  # (CPUs), torch (any device, slow) or reference (for checks). cuda is cuda_chunked, on tensor cores, where
  # that applies, and otherwise cuda_recurrent; you can name either. Only auto falls back to the next that
  # works, with a warning.
  # wkv_backend: auto

  # Use fused kernels for the norms, token shift, gates and loss, on a CPU or an NVIDIA GPU. With false, or
  # with wkv_backend torch or reference, plain PyTorch gives the same result up to rounding, with more time
  # and memory.
  # fused_kernels: true

  # Use torch.compile in place of the fused kernels, for devices that lack them, such as AMD's. It takes
  # minutes at the start, once for all lengths, and does not work with deepspeed_stage_3. null is true if
  # RWKV_TORCH_COMPILE=1.
  # torch_compile: null

  # Call torch.cuda.empty_cache() after each segment. Slow; try it only against memory fragmentation.
  # substep_cuda_cache_clear: false

  # How exact a GPU's fp32 matmuls are: high allows the faster, coarser TF32, highest does not, and null keeps
  # torch's setting. Use highest with precision 32 to compare with a CPU, which always computes them in full.
  # torch_set_float32_matmul_precision: high

  # ---- Learning rate: warm-up, then decay, then constant

  # The peak learning rate, required for training. Try 6e-4 for a small new model and 1e-5 to fine-tune a
  # large one. If the loss jumps or climbs, lower it.
  lr_init: 6e-4

  # The learning rate after the decay, at most lr_init. Start with a tenth of lr_init, to let the model
  # settle. A negative value keeps lr_init throughout, or is 0 with lr_type wsd.
  lr_final: 6e-5

  # When the learning rate reaches lr_final, counted from the start; 0 is at once. -1 is the end of the run,
  # or 10 epochs if it has none. Set it if you will stop the run by hand or with trainer.max_time; later steps
  # use lr_final, which wsd then needs.
  # lr_period: -1

  # The unit of lr_period: epochs, optimizer steps, or the whole run, so that 0.8 is 80% of it.
  # lr_period_type: epoch

  # The shape of the decay. cosine and linear differ little. wsd (warm-up, stable, decay) holds lr_init, then
  # keeps a checkpoint and decays linearly, so choose it for a run that you may extend. constant stays at
  # lr_init. exponential multiplies by lr_gamma after each epoch.
  # lr_type: cosine

  # With lr_type wsd, the fraction of the run (or of lr_period) that the decay takes. Less leaves fewer steps
  # to repeat when you extend the run, but under 0.1 the model has little time to settle.
  # lr_decay_ratio: 0.2

  # With lr_type exponential, the factor for each epoch. Lower it for few epochs. A positive lr_final is a
  # floor.
  # lr_gamma: 0.85

  # Learning rate warm-up: rise from a fifth to the full value over the first N steps; -1 is off. Start with
  # 10, and raise it if the loss jumps early on.
  warmup_steps: 10

  # The warm-up as a fraction of the run, instead of warmup_steps. Try 0.03.
  # warmup_ratio: 0.0

  # Train the state's decay at twice the learning rate, and RWKV-4's time_first at three times, as RWKV-LM
  # does. Turn it off only to match a trainer that has one learning rate for all.
  # layerwise_lr: true

  # ---- The optimizer

  # adamw (the default), muon, or a class, as in {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}.
  # muon uses Muon for the blocks' large matrices and AdamW for the rest. Try it for pre-training, with
  # AdamW's learning rate, but not with DeepSpeed. A class gets the learning rate, which it usually needs
  # changed, and weight_decay from these keys; also beta1, beta2 and adam_eps, unless its init_args have them.
  # optimizer: null

  # The decay of Adam's running average of the gradient. Higher is smoother, and reacts later. Rarely changed.
  # beta1: 0.9

  # The same for the squared gradient. Try 0.95 against spikes in the loss, at the price of noisier updates.
  # beta2: 0.99

  # Adam's epsilon: gradients below it get smaller updates. null is 1e-18 for RWKV-7 with adamw or muon, as in
  # RWKV-LM, and otherwise 1e-8. Rarely changed.
  # adam_eps: null

  # Weight decay on the large matrices, against overfitting. Try 0.1 for long pre-training; too much forgets.
  # weight_decay: 0.01

  # ---- Shortcuts on long samples (these change what is learned)

  # Learn only from each sample's last N x ctx_len predictions, or with -1 from all. Earlier tokens only build
  # up the state. It saves time but no memory, and suits samples of which only the end matters.
  # bptt_learning_range: -1

  # Truncated BPTT: stop the gradient at every segment boundary. It saves one forward pass, but the model no
  # longer learns what to remember for later segments. Use it only to repeat a run that was trained that way.
  # bptt_truncated_learning: false

  # Sequence length warm-up: for this first fraction of the run, truncate samples to a rising length. That
  # steadies and speeds up a new model's start, but what is cut off is not learned. Try 0.1; 0 is off.
  # seq_len_warmup_ratio: 0.0

  # The length in tokens at which that warm-up starts. Keep it above your prompts', or early steps have no
  # answer.
  # seq_len_warmup_min: 64

  # The length at which it ends. null is the longest sample's; set it if a few samples are far longer than
  # most.
  # seq_len_warmup_max: null

  # Truncate each training sample that is longer than ctx_len to the largest of these lengths that it reaches,
  # as in [8192, 32768]. That bounds the time for very long samples; what is cut off is not learned.
  # ctx_len_cutoffs: []

  # For each of ctx_len_cutoffs, the number of burn-in tokens at a sample's start, as in [0, 8192]. They only
  # build up the state, for the cost of a forward pass, and are not learned. Empty means none.
  # ctx_len_warmup_steps: []

  # ---- Dropout and token weights

  # Dropout on the activations. It slows learning, but 0.01 to 0.05 can help with many epochs on little data.
  # dropout: 0.0

  # Do not learn from tokens whose loss is at or below this; 0 learns from all, and 0.1 skips those that the
  # model gives 90% or more. Try it on data full of boilerplate. It saves no time.
  # token_loss_threshold: 0.0

  # The fraction of tokens left out of the loss, at random in each step. Try 0.1 if many epochs make the model
  # recite its rows; each epoch then teaches less.
  # token_dropout_rate: 0.0

  # The loss weight of a sample's first trained token. It changes linearly to 2 minus this at the last token,
  # so 1 weights all equally. Try 0.5 to emphasize the end of long samples, which needs the longest memory.
  # position_loss_bias: 1.0

  # Weight validation/loss in the same way. It then compares with train/loss, but no longer with other runs.
  # position_loss_bias_in_validation: false

  # ---- Logging

  # Log the training loss of all devices. With false it is the first device's, which is noisier and no faster.
  # consolidated_logging: true

  # Print a line for each backward pass within a step, to watch very long steps advance.
  # substep_logging: false

  # ---- Sample generations at each validation (training stays the same)

  # Texts that the model answers or continues after each validation, as in ["Who are you?"]. The results are
  # printed, and kept in samples.txt beside the logs. Training waits meanwhile.
  # sample_prompts: []

  # The most tokens for each prompt. Keep it low if you validate often, above all with deepspeed_stage_3 or
  # fsdp.
  # sample_tokens: 100

  # true puts each prompt in the training data's template as a user's message, as generate --chat does. false
  # continues it as it is. null is true if the data has prompts and answers.
  # sample_chat: null

  # The sampling temperature: 0 is greedy, and higher is more varied. Every validation uses the run's seed, so
  # the output changes only because the model has.
  # sample_temperature: 1.0

  # Nucleus sampling: sample from the likeliest tokens that add up to this probability. Lower is safer and
  # duller.
  # sample_top_p: 0.7

data:
  # ---- Where the data comes from

  # What to build the dataset from: a file type (text, json, csv, tsv, parquet or binidx), with the files in
  # source_data_dir; the name of a Hugging Face dataset, such as openai/gsm8k; or a directory that holds one,
  # as downloaded or as saved by save_to_disk. With null, nothing is built and data_path must already hold a
  # dataset.
  source: text

  # The file to read, or a directory to search, subdirectories included, for files of the source's type. They
  # may be compressed (gz, bz2, xz, zst or zip). A file such as test.jsonl beside train.jsonl is held out for
  # validation. For a Hugging Face dataset, this is the subdirectory to read.
  source_data_dir: my-texts

  # Options for reading the source. {sample_by: line} makes each line of a text file a document, not each
  # file. {delimiter: ";"} sets a CSV file's separator. {data_files: "**/*.py"} picks files by a pattern, not
  # by extension. For a Hugging Face dataset, these are arguments of load_dataset, such as {name: main} to
  # choose a subset.
  # source_dataset_params: null

  # The split of a Hugging Face dataset to train on. A range of its rows may follow the name, as in
  # train[:1000]. With all, no split or file is held out for its name.
  # source_dataset_split: train

  # The split of a Hugging Face dataset to validate on, which is never trained on. By default it is the split
  # named validation, or else test; without either, test_split holds out some rows.
  # source_validation_split: null

  # A file or directory, of the same type as the source, with the rows to validate on. They are never trained
  # on, and replace the rows that test_split would hold out.
  # validation_data_dir: null

  # The directory in which Hugging Face datasets are kept once downloaded. The default is Hugging Face's own,
  # usually ~/.cache/huggingface. Set it if that disk is small.
  # cache_dir: null

  # ---- Where the tokenized data is kept

  # The directory that holds the tokenized dataset, local or on S3 (s3://bucket/directory). With a source, it
  # is built there, and rebuilt whenever the files, the tokenizer or the settings change. Give it a directory
  # of its own.
  data_path: datapath/example

  # Credentials and settings for a data_path on S3, such as {key: ..., secret: ..., endpoint_url: ...}.
  # Without it, the usual AWS environment variables and files apply. It is left out of every log and saved
  # config.
  # data_path_storage_options: null

  # Use data_path as it is, without looking at the source files. Later changes to them, or to the settings
  # that shape the data, then have no effect. Turn it on where the source files are absent, or to resume after
  # they changed.
  # skip_datapath_setup: false

  # A datapack file, which mixes several sources and names its own data_path. It replaces source.
  # datapack_config_path: null

  # ---- Tokenization

  # neox, world, bytes, or a Hugging Face name, directory or tokenizer.json. It must be the one that the model
  # was trained with. With null it is the one recorded in the model file. If none is recorded, and in a
  # datapack, the model's vocabulary size decides; without a model it is neox. binidx says that the source is
  # a binidx file, which holds tokens already.
  # tokenizer: null

  # Settings for a Hugging Face tokenizer, under kwargs or props, such as {kwargs: {revision: v2}}. revision,
  # subfolder, cache_dir, local_files_only, eos_token and add_prefix_space apply. Settings for padding and the
  # like get a warning, and any other is refused.
  # autoTokenizer: null

  # End each document with the tokenizer's end token, so that the model learns when to stop. With false,
  # rechunking joins documents with nothing between them. Turn it off if your text has end tokens already.
  # add_end_token: true

  # With the world tokenizer, read <|endoftext|> in your text as the end token rather than as ordinary text.
  # Turn it off if the text only mentions it, as source code may. Within a chat's turn it is always text.
  # world_add_endoftext_token: true

  # ---- Which parts of a JSON or CSV row are trained

  # Train on this column, such as code or body, and leave the others out. With null, a row needs one of the
  # layouts in docs/data-formats.md, such as text, prompt and completion, instruction and output, or a chat in
  # messages.
  # custom_text_key: null

  # Train on the prompts too. By default the loss covers only the completion. Turn it on if the prompts hold
  # knowledge worth learning; the answers then count for less.
  # disable_prompt_completion_mask: false

  # Write Alpaca rows (instruction, input, output) and question and answer rows as User and Assistant turns,
  # and train only the answers. Turn it on to fine-tune a chat model. With false, Alpaca rows get the headings
  # Instruction:, Input: and Output:. In preference tuning it also applies to a prompt that is plain text.
  # Columns that multi_column_keys names are not affected.
  # alpaca_as_chat: false

  # Columns of a row, or fields of a turn, to treat as absent, such as [images, label]. Metadata such as ids
  # and scores needs no entry. An unread field that holds a mask, turns, media or an answer stops the build
  # until it is listed here.
  # ignore_fields: null

  # A Python function that rewrites each row before it is read, as module.name: my_rows.convert is the
  # function convert in my_rows.py, in the working directory. It gets the row as a dict, and returns a dict in
  # a known layout, a list of them, or None to drop the row. The data is rebuilt when its source code changes.
  # row_function: null

  # ---- Rows whose columns are joined into one text

  # The columns to join, in order, such as [question, answer]. Empty cells are skipped, and a row needs at
  # least two non-empty ones. With null they are instruction, input and output, under the headings
  # Instruction:, Input: and Output:, with a blank line between them and the input not trained. [] turns
  # joining off.
  # multi_column_keys: null

  # The text before each of multi_column_keys, such as a heading. It is always trained.
  # multi_column_prefix: null

  # The text after each of multi_column_keys. It is always trained.
  # multi_column_suffix: null

  # For each of multi_column_keys: true if the model learns to write that column, false if it only reads it.
  # With null, every column that you name is trained.
  # multi_column_train_mask: null

  # The text between two of multi_column_keys. It is always trained. When it is empty and multi_column_keys is
  # null, a blank line is used.
  # multi_column_separator: ""

  # ---- How OpenAI and ShareGPT chats are written out. Only the assistant's turns are trained

  # The column that holds a chat: a list of turns, each with role and content, or with from and value. With
  # null, it is messages, conversations or conversation.
  # chat_key: null

  # The label before a system turn, which holds standing instructions for the model.
  # chat_system_prefix: "System: "

  # The label before a user's turn. The default labels are those that RWKV's chat models know.
  # chat_user_prefix: "User: "

  # The label before an assistant's turn. A space at its end counts as the start of the answer, so prompt the
  # trained model without that space.
  # chat_assistant_prefix: "Assistant: "

  # The text before the result of a tool or function call. In the default, User: follows chat_user_prefix.
  # chat_tool_prefix: "User: Function output:\n"

  # The text before the list of tools, which ends the system turn. The defaults for tools are RWKV-7 G1's.
  # chat_tools_prefix: "Tools:\n"

  # The text after the list of tools.
  # chat_tools_suffix: "\nReturn only a JSON function call."

  # The text before each tool call, which is a JSON object with name and arguments, such as <tool_call>.
  # chat_call_prefix: "```json\n"

  # The text after each tool call.
  # chat_call_suffix: "\n```"

  # Write tools and calls as JSON without spaces, with one tool on each line. With false, a space follows each
  # comma and colon, and the tools are on one line.
  # chat_compact_tools: true

  # Text that closes every turn, the last one too, such as <|im_end|>. After an answer it is trained.
  # chat_suffix: ""

  # The text between two turns. After an answer it is trained, and so is the next turn's label, so that the
  # model learns where to stop.
  # chat_separator: "\n\n"

  # Additional speaker names, each mapped to system, user, assistant or tool, as in {customer: user, agent:
  # assistant}. The usual names, such as human, gpt and function, are known already.
  # chat_role_map: null

  # Remove blank lines and leading and trailing spaces from all turns but the assistant's, as RWKV's chat
  # programs do. With false, all turns stay as typed.
  # chat_clean_prompts: true

  # ---- Conversations in a layout of your own. OpenAI and ShareGPT chats need none of these keys

  # iopairs if each turn holds both sides, as in {input: Hi, output: Hello}; sender if each turn names its
  # speaker, as in {from: human, value: Hi}. Leave it null for OpenAI and ShareGPT chats, which are
  # recognized.
  # conversation_format: null

  # The column that holds the list of turns. With null, it is conversation, conversations or messages.
  # conversation_key: null

  # Text to add after the last turn. It is always trained.
  # conversation_end_of_conversation: ""

  # For iopairs: the text before each field of a turn, as in {input: "User: "}. It is always trained. A field
  # that is not listed is included without a prefix.
  # conversation_input_key_prefix_map: null

  # For iopairs: true for each field that the model learns to write, false for each that it only reads, as in
  # {input: false, output: true}. A field that is not listed is trained, with a warning; one that looks like a
  # question or an id is an error.
  # conversation_input_key_mask: null

  # For sender: the fields of a turn to include, each with the text before it, as in {value: "{sender}: "}.
  # That text is always trained.
  # conversation_input_key_map: null

  # For sender: the field of a turn that names its speaker, such as from or role.
  # conversation_sender_key: null

  # For sender: what {sender} becomes for each speaker, as in {human: User, gpt: Assistant}. A speaker that is
  # not listed gets no text before its turn. With null, {sender} is the name in the data.
  # conversation_sender_value_map: null

  # For sender: true for each speaker whose turns the model learns to write, false for each whose turns it
  # only reads, as in {human: false, gpt: true}. A speaker that is not listed is trained, with a warning;
  # leaving out a user, system or tool speaker is an error.
  # conversation_sender_mask: null

  # The text after a turn, by speaker for sender and by field for iopairs. It is always trained.
  # conversation_sender_suffix: null

  # ---- Rows for preference tuning

  # pairs keeps each row's chosen and rejected answer, and labels each answer with its true or false label.
  # model.objective sets this, so you need it only to prepare or preview data without a model section.
  # preference_rows: null

  # ---- Which rows become samples, how long these are, and the order in which they are saved

  # Skip this many rows at the start of the source, or a fraction of them, such as 0.5 for the first half. -1
  # skips none. With source: text, a row is a whole file. Use it to continue with rows that an earlier run did
  # not see.
  # dataset_offset: -1

  # Use at most this many rows of the source, from dataset_offset on, or a fraction of all its rows, such as
  # 0.1. -1 uses all that are left. The rows that test_split holds out are among them. Try 1000 for a quick
  # trial.
  # dataset_length: -1

  # Drop rows with fewer tokens than this, counting the end token; -1 sets no limit. With source: text the
  # limit applies to the chunks, otherwise to the rows before any rechunking. Try 16 to drop fragments.
  # min_token_size: -1

  # Drop rows with more tokens than this; -1 sets no limit. It is applied like min_token_size. A row that is
  # too long is left out whole, never shortened. Long rows cost time but hardly any memory, so set it only to
  # drop outliers.
  # max_token_size: -1

  # Rechunking joins all documents and cuts them into samples of this many tokens; the last may be shorter. It
  # sets how far back the model learns to look, and may exceed model.ctx_len. 0 keeps each document whole.
  # Raise it to the longest text that the model is to handle; a step then holds more tokens, and takes longer.
  # text_rechunk_size: 2048

  # With false, rechunking cuts each document by itself, so that no sample holds parts of two, and a
  # document's last sample is shorter. Turn it off to teach a long context on books; steps then vary in
  # length.
  # text_rechunk_join: true

  # Rechunk when the source is text. Turn it off if each file must be one sample; steps then vary in length.
  # text_rechunk_auto: true

  # Rechunk whatever the source is. Turn it on to pre-train on JSON or Parquet documents, so that every step
  # holds the same number of tokens. Do not use it for prompts: a cut may fall between a prompt and its
  # completion.
  # text_rechunk_force: false

  # Exclude this many tokens from the loss at the start of each document, and of each rechunked sample. The
  # model still reads them. Leave it at 0 unless documents open with a header that is not worth learning.
  # data_prefix_skip_mask: 0

  # Train on the rows in order of length, the same in every epoch, instead of shuffling them. It saves little,
  # as nothing is padded, and the model ends up favoring the last rows; use it only for a curriculum by
  # length.
  # sort_by_length: false

  # With sort_by_length, start with the shortest rows. With false, start with the longest.
  # sort_asc: true

  # Save the training rows in reverse order. It has an effect only when they are sorted or
  # dataloader_shuffle_training is false, since they are otherwise shuffled anyway.
  # reverse_train_dataset_before_save: false

  # The maximum number of rows written to disk at once. It never changes the dataset, and rarely needs
  # changing.
  # processing_max_batch_size: 100000

  # ---- Joining several short documents into one training sample

  # Sequence packing: join whole documents into samples of about equal length, called packs. A step then holds
  # more documents, since the batch size counts packs. Nothing is cut. Validation rows and rechunked data are
  # never packed. Turn it on if lengths vary widely and you want each step to hold about the same number of
  # tokens.
  # packing_enable: false

  # A pack holds up to this many tokens. A longer document raises that to the next multiple of this number,
  # for its own pack and the others of its group (see packing_batchsize). Start with model.ctx_len; larger
  # packs mean fewer and longer steps.
  # packing_chunksize: 4096

  # The minimum capacity of a pack, in tokens; -1 means packing_chunksize. It is for older configs: set
  # packing_chunksize instead.
  # packing_min_ctx_len: -1

  # This many consecutive packs form a group, and all of them get the capacity that its longest document
  # needs. Lower it if a few very long documents make all packs long.
  # packing_batchsize: 20160

  # Take the documents in their order, instead of shuffling them once before packing. Each still goes into the
  # first pack with room for it. Turn it on only if that order is deliberate.
  # packing_in_sequence: false

  # Reset the model's state at the start of each document in a pack, so that the model learns the same as
  # without packing. With false, the state carries over from one document to the next, as in
  # RWKV-infctx-trainer. Turn it off only to teach a model to move on to a new topic without a reset.
  # packing_reset_state: true

  # ---- The rows held out for validation, and the order of the rest

  # How many rows to hold out for validation: a fraction such as 0.01 (rounded up) or a whole number of rows,
  # at least one. Duplicates of a row count once, and all of them stay out of training. A few hundred rows
  # give a stable validation loss; more make each validation longer.
  # test_split: 0.01

  # Shuffle the rows once, the same way every time, before the validation rows are taken. With false, they are
  # the last ones. Turn it on if the file is sorted, as by topic or date.
  # test_split_shuffle: false

  # Shuffle the training rows in each epoch, based on the seed. With false, they come in the saved order. Turn
  # it off only if that order is deliberate: long runs of similar rows make the model forget the others.
  # dataloader_shuffle_training: true

  # Train on the validation rows and validate on the others, for a quick trial. The saved data stays as it is.
  # dataloader_swap_train_test_split: false

  # ---- Reading the data during the run

  # Tokenize the source while training instead of beforehand, for a corpus too large to prepare. It needs
  # trainer.max_steps, and validates only on validation_data_dir or the source's own test split.
  # streaming: false

  # The size of the shuffle buffer when streaming, in samples. Raise it tenfold if the source is sorted by
  # topic: that mixes distant rows better, but needs more memory and starts more slowly.
  # streaming_shuffle_rows: 2000

  # When streaming, validate on at most this many samples, from the start of the validation data. Lower it if
  # validation takes too long; its loss is then a rougher estimate. Duplicates of these samples in the stream
  # are not trained on.
  # streaming_validation_rows: 1000

  # The number of threads that prefetch the rows of later steps during training. The rows and their order stay
  # the same. Try 1 when streaming, which uses only one thread, or 2 to 4 if the data is on a slow network
  # disk; each costs a little memory.
  # dataloader_num_workers: 0

  # How many steps each data loader thread may read ahead, or when streaming, how many blocks of half a
  # megabyte. Raise it if the disk stalls now and then.
  # dataloader_prefetch_factor: 4

  # Copy tokens and boundary states to and from a GPU through pinned (page-locked) memory, so that the GPU
  # does not wait for the copy. Turn it off only if the machine limits such memory; steps then take a little
  # longer.
  # dataloader_pin_memory: true
