# An infctx config that explains every key. Copy it, set model.load_model and data.source_data_dir, and run:
#
#   python lightning_trainer.py fit -c config.yml
#
# A commented key shows its default. Any key can be overridden on the command line, as in --model.ctx_len=4096.
# Relative paths start at the working directory. `trainer:` also takes every other argument of
# Lightning's Trainer. For short configs for common jobs, see recipes/.

# ---- The run

# Other config files to build on, as in [base.yml, small-gpu.yml], relative to this file. Later ones win, this
# file wins over them, and flags win over all. Use it to keep only what differs in each run's file.
# inherit: []

# The random seed for the order of the rows, dropout and LoRA's initialization, so the same number repeats a
# run. Change it to see how much of a result is chance. true or false picks a random seed and prints it. A
# resumed run keeps its checkpoint's seed.
seed_everything: 1

# Keep the checkpoints, logs and wandb run in run_dir/run_name, unless the config sets their paths. Give each
# experiment its own name, such as chat-lr2e-5.
# run_name: null

# The directory that holds the named runs; null is runs. Without a run_name, it is this run's directory. Pick
# a disk with room: a checkpoint of full training takes about 12 bytes per parameter.
# run_dir: null

# A checkpoint to resume from as if the run had never stopped, or to validate; last is the run's last.ckpt.
# The config overrides the checkpoint's settings, so a changed learning rate applies. To start a new run from
# a checkpoint's weights, give it as model.load_model instead.
# ckpt_path: null

# The lowest level of messages to show: debug, info, warning or error. Try debug to see which config files are
# applied. error also hides warnings about fallbacks and dropped rows.
# log_level: info

# Continue when inputs do not match, which is otherwise an error. The error names the kind to list here:
# tokenizer (it is not the model's), stale_data (a dataset built by RWKV-infctx-trainer is older than its
# source), base_model (an adapter or checkpoint was trained from another model), resume_data (the samples
# differ from those of the checkpoint's run) or lr_final (it is above lr_init).
# allow_mismatch: null

trainer:
  # ---- Hardware

  # The kind of device: gpu, cpu, or auto for the GPUs if there are any. Write gpu to get an error instead of
  # a very slow run when the driver is missing. On a Mac, auto is the CPU; gpu or mps selects its GPU.
  accelerator: auto

  # How many GPUs of each machine to use, or which, as in [0, 2]; auto is all. With target_batch_size set,
  # more GPUs give the same result sooner. On a CPU it is the number of processes.
  devices: auto

  # The number of machines, each of which runs the same command. Raise it only when one is too slow: gradients
  # then cross the network in every step.
  # num_nodes: 1

  # How many seconds a multi-node run waits for all nodes to start before it fails. Building the dataset does
  # not count. Raise it if nodes start slowly.
  # join_timeout: 300

  # The distributed strategy. With auto or ddp each device holds the whole model, which communicates least. If
  # that does not fit, try deepspeed_stage_1, deepspeed_stage_2, then deepspeed_stage_3 or fsdp: each shards
  # more and communicates more. deepspeed_stage_2_offload and deepspeed_stage_3_offload also offload to CPU
  # memory, and so help on one GPU too. See docs/scaling.md.
  strategy: auto

  # Sequence parallelism: how many devices share each sample. They each take one segment of it at a time, and
  # the gradient stays exact. The number must divide the number of devices. auto splits samples when that ends
  # a step sooner, as with fewer long samples than devices. 1 keeps each sample on one device.
  # sequence_parallel: auto

  # The dtype of matmuls. Keep bf16; a GPU without it, such as a T4, falls back to 16, which is fp16 with loss
  # scaling. Both are mixed precision: trained weights, the state and gradients stay in fp32. 32 is more exact
  # and needs more time and memory, and 64 is for checks. A CPU uses 32 in place of 16, and in place of bf16
  # if it lacks bf16 instructions. Each fallback prints a warning.
  precision: bf16

  # The dtype in which DeepSpeed accumulates gradients. 16-bit halves their memory, but small terms are lost
  # to rounding in long sums. Try it only if a run almost fits.
  # grad_accum_dtype: fp32

  # ---- The length of the run

  # Stop after this many epochs, which are passes over the training rows. Start with 1, or 2 to 3 on little
  # data; after too many the model recites the rows and validation/loss rises. -1 sets no limit, and null is
  # 1000 unless max_steps or max_time is set.
  max_epochs: 1

  # Stop after this many optimizer steps; -1 sets no limit. The first limit that is met ends the run, and the
  # learning rate's decay ends with it. Try 20 to see that a config works.
  # max_steps: -1

  # Save and stop after this much training, as in "00:12:00:00" (days, hours, minutes, seconds). Use it on a
  # fixed budget. The learning rate schedule ignores it, so set max_steps too.
  # max_time: null

  # ---- Samples per step

  # The global batch size: samples per optimizer step over all devices, rounded down to a multiple of the
  # device count unless it is smaller than that. Gradient accumulation is automatic, so a larger batch gives
  # steadier, fewer updates and needs no more memory. Start with 32 to fine-tune, and a few hundred to
  # pre-train. -1 leaves it to accumulate_grad_batches.
  target_batch_size: 32

  # The global batch size in tokens, for data of very mixed lengths: each step takes whole samples up to this
  # many tokens, on any hardware. A longer sample is a step by itself. Try 65536 to fine-tune. It replaces
  # target_batch_size, which must then be -1.
  # target_batch_tokens: null

  # How many segments of ctx_len tokens a device computes in one pass. A larger value keeps a GPU busier and
  # needs more memory; with target_batch_size set, the result stays the same. auto takes the fastest number
  # that fits, and never changes the batch. With dropout, whose masks depend on it, auto is 1.
  microbatch_size: auto

  # Gradient accumulation steps, as an alternative to target_batch_size for configs from other trainers. A
  # step has this x microbatch_size (1 for auto) x devices samples, so the result changes with the hardware.
  # Setting both is an error.
  # accumulate_grad_batches: 1

  # Stop with an error, instead of rounding, if the devices do not divide target_batch_size. Turn it on when
  # runs on different machines must be comparable.
  # strict_batch_size: false

  # Has no effect: samples are always sharded over the devices exactly once.
  # use_distributed_sampler: false

  # ---- Guarding against bad steps

  # Gradient clipping: scale a step's gradient down to this norm when it is larger, which limits the harm of
  # one bad batch. Start with 1.0, and lower it if the loss has spikes. 0 turns clipping off. null is 1.0 for
  # RWKV-7, as in RWKV-LM, and 0 for the older generations.
  gradient_clip_val: 1.0

  # norm (the default) keeps the gradient's direction. value clips each element separately, and is not
  # available under DeepSpeed. Rarely changed.
  # gradient_clip_algorithm: null

  # A step whose loss or gradient is NaN or infinite is skipped, and this many in a row end the run. Before
  # you raise it, try a lower learning rate.
  # max_nonfinite_steps: 3

  # ---- Validation

  # Measure the loss on the test rows every N steps, or at a fraction of an epoch, as in 0.25 for four times
  # per epoch. null validates at the end of each epoch. Try 500 on long epochs; training waits meanwhile. The
  # last planned step is validated too.
  # val_check_interval: null

  # Validate only every N epochs, which saves time if epochs are very short. With null, val_check_interval
  # counts steps across epochs, and may be longer than an epoch; a run shorter than that interval never
  # validates.
  # check_val_every_n_epoch: 1

  # Validate on only this many batches of val_batch_size, or this fraction of them, as in 0.1. Try 20 if
  # validation takes too long; its loss is then a rougher estimate. 0 turns it off, and null is all.
  # limit_val_batches: null

  # Samples per validation batch, which is what limit_val_batches counts. null is the training batch size, or
  # 32 with target_batch_tokens. Set it to validate on the same rows whatever the batch is; it costs no
  # memory.
  # val_batch_size: null

  # microbatch_size for validation, which stores no activations and so needs less memory. null is the same as
  # in training. Try twice that if validation takes long.
  # val_microbatch_size: null

  # Validation batches to run before the first step. null is a whole validation, which is logged as the
  # baseline that later ones compare with. 0 saves that time, and another number only tests that validation
  # works.
  # num_sanity_val_steps: null

  # ---- Logs and progress

  # Where metrics are logged. Every run writes lightning_logs/version_N/metrics.csv, and beside it
  # run-id.json, which `infctx plot` uses to join the logs of a resumed run. For live charts, add
  # TensorBoardLogger, or {class_path: WandbLogger, init_args: {project: rwkv}} to upload to Weights & Biases;
  # they need the tensorboard or wandb extra. A list gives several loggers, and false turns all logging off.
  # logger: null

  # Log metrics every N steps; null is every step. Try 10 or 50 on a very long run, for smaller logs that may
  # miss a spike.
  # log_every_n_steps: null

  # The directory for logs and checkpoints that have no path of their own. null is the run directory, or else
  # the working directory. It is simpler to set run_name.
  # default_root_dir: null

  # false hides the progress bar. Set it when the output goes to a file, which the bar would fill.
  # enable_progress_bar: null

  # true prints Lightning's table of layers at the start. The plan always shows the parameter counts.
  # enable_model_summary: null

  # ---- Saving

  # Pairs of [interval, last step], as in [[2, 10], [10, 100]]: save every 2 steps until step 10, then every
  # 10. The last interval continues to the end of the run. Use it to study how a model learns early on. All
  # these checkpoints are kept unless a ModelCheckpoint sets save_top_k, so watch the disk.
  # checkpoint_tiers: null

  # Save at this interval, as a fraction of the run: 0.1 gives ten checkpoints. They are kept like those of
  # checkpoint_tiers.
  # checkpoint_ratio: null

  # Lightning callbacks, as one class_path with its init_args or a list of them. ModelCheckpoint sets when
  # checkpoints are saved; without one, only the latest epoch's is kept. The final step is always saved, also
  # as last.ckpt. The flag --trainer.callbacks.init_args.KEY applies to the ModelCheckpoint, and adds one if
  # there is none.
  callbacks:
    class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:

      # ---- The init_args of a ModelCheckpoint in callbacks

      # The directory for checkpoints. null is the run directory's checkpoints/, or else one beside the logs.
      # Leave it unset if you use run_name.
      dirpath: checkpoints

      # Save every N steps. A crash loses the steps since the last save, and each save pauses training, so aim
      # at a few saves an hour.
      every_n_train_steps: 100

      # Save at a time interval instead, as in "0:30:00" for every half hour. Use it when you do not know how
      # long a step takes. Only one of the three intervals may be set.
      # train_time_interval: null

      # Save every N epochs instead; 1 if no interval is set. Give 0 with checkpoint_tiers or
      # checkpoint_ratio, to save only at their steps.
      # every_n_epochs: null

      # How many checkpoints to keep: the best by monitor, or without one the latest. -1 keeps all, which can
      # fill the disk. Start with 3.
      save_top_k: 3

      # The metric that ranks checkpoints: step keeps the latest, and validation/loss the best.
      monitor: step

      # Whether the highest or the lowest of monitor is best: max for step, min for a loss.
      mode: max

      # Also name the latest checkpoint last.ckpt, so that export finds it during the run. It takes no more
      # space while that step is also kept under its own name.
      save_last: true

      # Leave out the optimizer's state. A checkpoint is then a third of the size and can be exported, but not
      # resumed.
      # save_weights_only: false

model:
  # ---- The starting model

  # The model to start from: a .pth or .safetensors file, a checkpoint, a Hugging Face or fla directory, or
  # hf://owner/repository/file.pth. Required; `infctx init` makes an untrained one. The generation and every
  # size are read from the weights.
  load_model: model.pth

  # The expected number of layers: the run stops if the model has another. Set it, or the sizes below, to
  # catch a wrong file. -1 or null skips the check.
  # n_layer: -1

  # The expected width (embedding size) of the model.
  # n_embd: -1

  # The expected size of the model's vocabulary.
  # vocab_size: -1

  # The expected width of the time mix, RWKV's counterpart of attention.
  # dim_att: null

  # The expected hidden width of the channel mix, RWKV's feed-forward layer.
  # dim_ffn: null

  # ---- Fine-tuning only a part of the model

  # The LoRA rank. Above 0, the model is frozen, and low-rank matrices A and B are trained beside each linear
  # layer of its blocks. That needs a fraction of the memory and gives small checkpoints, but can learn less.
  # Start with 16 and an lr_init of 2e-4; raise it to teach much new material. 0 trains the full model.
  # lora_r: 0

  # LoRA's output is scaled by lora_alpha / lora_r, so a higher value acts like a higher learning rate. null
  # is twice lora_r, which rarely needs changing.
  # lora_alpha: null

  # The dropout probability for the adapter's inputs. Try 0.05 if the validation loss rises while the training
  # loss falls; it costs a little speed.
  # lora_dropout: 0.0

  # The linear layers that get an adapter, by the end of their names, such as [att.key, att.value] or [ffn.*].
  # Fewer save a little memory and learn less. An empty list selects all of the blocks' linear layers.
  # lora_target_modules: []

  # Modules that are trained in full beside an adapter, and saved with it. After `infctx resize`, give [emb,
  # head], or the new tokens learn nothing. Each costs as much memory as in full training.
  # lora_modules_to_save: []

  # The rank of MiSS, the adapter that RWKV-PEFT recommends, to use instead of LoRA. It trains one small
  # matrix beside each linear layer. Start with 32, which has as many parameters as a lora_r of 16, and an
  # lr_init of 2e-5. lora_dropout, lora_target_modules and lora_modules_to_save apply to it too.
  # miss_r: 0

  # A directory from `infctx export --format adapter`, or from the peft library, to train further. It turns
  # LoRA or MiSS on with the adapter's rank, alpha and layers; if you set those keys too, they must match.
  # load_adapter: null

  # Freeze the model and train only the state that every sample starts from, which acts like a learned prompt.
  # It is the cheapest way to set a style or a task, and teaches no new facts. Start with lr_init 1 and
  # lr_final 0.01. It works for RWKV-5 to 7, and can be combined with LoRA or MiSS.
  # state_tuning: false

  # The state's peak learning rate when it is tuned beside LoRA or MiSS. It follows their schedule in
  # proportion. null is lr_init, at which the state hardly moves. Try 0.01, and compare the validation loss.
  # state_lr: null

  # A file from `infctx export --format state` to train further, instead of starting from zero. It turns
  # state_tuning on.
  # load_state: null

  # Freeze the first N blocks, which saves their gradients and optimizer state. With emb in freeze_patterns it
  # saves their backward pass too. Try half of them on little data.
  # freeze_layers: 0

  # Freeze the modules or parameters with these names, such as [emb, head] or [blocks.*.ffn, time_decay]; *
  # matches any text. This saves their gradients and optimizer state.
  # freeze_patterns: []

  # With an adapter or state tuning, keep the blocks' frozen matrices in 8 or 4 bits instead of 16. Use it
  # when the model does not fit otherwise: steps are slower, and nf4 costs some quality. It needs the
  # quantization extra.
  # quantization: null

  # ---- Preference tuning

  # The loss to minimize. cross_entropy teaches the model to write the data. dpo, orpo and simpo teach it to
  # prefer each row's chosen answer to its rejected one, and kto learns from single answers with a true or
  # false label. Start with dpo, on a model that already follows instructions: see docs/preference-tuning.md.
  # objective: cross_entropy

  # For dpo and kto, a higher value keeps the model closer to where it started. For simpo it scales the
  # rewards, and for orpo it weights the preference against the chosen answer's cross-entropy. null is 2 for
  # simpo and 0.1 for the others.
  # preference_beta: null

  # How far simpo wants the chosen answer's reward above the rejected one's. A higher value separates them
  # further, at some cost in fluency. Try 0.3 to 1.5.
  # simpo_margin: 0.5

  # The weight in kto's loss of an answer labeled false, where one labeled true has 1. If one kind is much
  # rarer, set it to the number of true rows divided by the number of false ones.
  # kto_undesirable_weight: 1.0

  # ---- Memory and speed (the result stays the same)

  # How many tokens of a sample are in memory at once. A longer sample is processed in segments of this size
  # and still gets its exact gradient. auto takes the fastest length that fits in memory, or 2048 with
  # bptt_learning_range, bptt_truncated_learning or ctx_len_cutoffs, whose result depends on it.
  ctx_len: 2048

  # Gradient checkpointing: recompute each layer but the last in the backward pass instead of keeping its
  # activations. This saves most of their memory and costs one more forward pass. auto turns it on only where
  # memory is short.
  # grad_cp: auto

  # Backpropagate through long samples segment by segment (BPTT). With false, a whole sample is in memory at
  # once: the gradient is the same, and memory grows with its length. Leave it on.
  # bptt_learning: true

  # How many GB of CPU memory each device may use for the states between a long sample's segments. Further
  # states are written to a file in the cache directory. null is 2 with a GPU, which would have to wait for
  # the disk, and 0.05 on a CPU, where a segment takes far longer than writing its state. Raise it if that
  # disk is slow or small.
  # boundary_memory_gb: null

  # The kernel that runs the WKV recurrence: auto, cuda (NVIDIA GPUs), fla (any GPU; needs the fla extra), cpp
  # (CPUs), torch (any device, slow) or reference (for checks). cuda is cuda_chunked, on tensor cores, where
  # that applies, and otherwise cuda_recurrent; you can name either. auto takes the first that works, and
  # warns when it falls back; a backend that you name never falls back.
  # wkv_backend: auto

  # Run the norms, the token shift, the gates and the loss in fused kernels, on a CPU or an NVIDIA GPU. With
  # false, or with wkv_backend torch or reference, they run in plain PyTorch: the same result up to rounding,
  # but slower and with more memory. Leave it on.
  # fused_kernels: true

  # Let torch.compile fuse the blocks' small operations in place of infctx's own fused kernels. It is for
  # devices that lack those, such as AMD's, and costs some minutes at the start, once for all lengths. null
  # turns it on if RWKV_TORCH_COMPILE=1. It does not work with deepspeed_stage_3.
  # torch_compile: null

  # Call torch.cuda.empty_cache() after each segment. Slow; try it only against memory fragmentation.
  # substep_cuda_cache_clear: false

  # How exact a GPU's fp32 matmuls are: high allows the faster, coarser TF32, highest does not, null keeps
  # torch's setting. Use highest with precision 32 to compare with a CPU, which always computes them in full.
  # torch_set_float32_matmul_precision: high

  # ---- Learning rate: warm-up, then decay, then constant

  # The peak learning rate, which the decay starts from. Required for training. Try 6e-4 for a small new model
  # and 1e-5 to fine-tune a large one. If the loss jumps or climbs, lower it.
  lr_init: 6e-4

  # The learning rate that the decay ends at and stays at. Small last updates let the model settle: start with
  # a tenth of lr_init. A negative value keeps lr_init throughout, or is 0 with lr_type wsd. One above lr_init
  # is refused.
  lr_final: 6e-5

  # When the learning rate reaches lr_final, counted from the start of the run. 0 uses lr_final at once. -1 is
  # the end of the run, or 10 epochs if the run has no end. Set it if you will stop the run by hand or with
  # trainer.max_time; later steps use lr_final, which wsd then needs.
  # lr_period: -1

  # The unit of lr_period: passes over the data, optimizer steps, or the whole run, so that 0.8 is 80% of it.
  # lr_period_type: epoch

  # The shape of the decay. cosine and linear go from lr_init to lr_final, and differ little. wsd (warm-up,
  # stable, decay) holds lr_init and decays linearly at the end. It keeps a checkpoint where the decay begins,
  # so choose it for a run that you may want to extend. constant stays at lr_init. exponential multiplies by
  # lr_gamma after each epoch.
  # lr_type: cosine

  # With lr_type wsd, the last share of the run (or of lr_period) that the decay takes. Less leaves fewer
  # steps to repeat when you extend the run, but under 0.1 the model has little time to settle.
  # lr_decay_ratio: 0.2

  # With lr_type exponential, the factor for each epoch. Lower it for few epochs. A positive lr_final is a
  # floor.
  # lr_gamma: 0.85

  # Learning rate warm-up: rise from a fifth of the learning rate to its full value over the first N steps.
  # Start with 10, and raise it if the loss jumps early on. -1 turns it off.
  warmup_steps: 10

  # The warm-up as a fraction of the run, instead of warmup_steps, so that it follows the run's length. Try
  # 0.03.
  # warmup_ratio: 0.0

  # Train the state's decay at twice the learning rate, and RWKV-4's time_first at three times, as RWKV-LM
  # does. Turn it off only to match a trainer that has one learning rate for all.
  # layerwise_lr: true

  # ---- The optimizer

  # adamw (the default), muon, or a class, as in {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}.
  # muon uses Muon for the blocks' large matrices and AdamW for the rest. Try it for pre-training, with
  # AdamW's learning rate; it does not work with DeepSpeed. A class gets the learning rate and weight_decay
  # from the keys under model:, and beta1, beta2 and adam_eps too unless its init_args have them. It will
  # usually need a different learning rate.
  # optimizer: null

  # Adam's beta1, the decay of its running average of the gradient. Higher gives smoother updates that react
  # later. Rarely changed.
  # beta1: 0.9

  # Adam's beta2, the decay of its running average of the squared gradient. Try 0.95 against spikes in the
  # loss, at the price of noisier updates.
  # beta2: 0.99

  # Adam's epsilon: gradients smaller than this get smaller updates. null is 1e-18 for RWKV-7 with adamw or
  # muon, as in RWKV-LM, so that weights with tiny gradients learn too, and otherwise 1e-8. Rarely changed.
  # adam_eps: null

  # Weight decay on the large matrices, which counters overfitting. Try 0.1 for long pre-training; too much
  # makes the model forget.
  # weight_decay: 0.01

  # ---- Shortcuts on long samples (these change what is learned)

  # Learn only from each sample's last N x ctx_len predictions; earlier tokens only build up the state. That
  # saves time but no memory, and suits samples of which only the end matters. -1 learns from the whole
  # sample.
  # bptt_learning_range: -1

  # Truncated BPTT: stop the gradient at every segment boundary. It saves one forward pass, but the model is
  # no longer taught what to remember for later segments. Leave it off unless you are repeating a run that was
  # trained that way.
  # bptt_truncated_learning: false

  # Sequence length warm-up: for this first fraction of the run, truncate samples to a length that rises from
  # seq_len_warmup_min to the full one. That steadies and speeds up the start of a new model, but what is cut
  # off is not learned. Try 0.1; 0 is off.
  # seq_len_warmup_ratio: 0.0

  # The length in tokens at which the sequence length warm-up starts. Keep it longer than your prompts, or
  # early steps have no answers to train on.
  # seq_len_warmup_min: 64

  # The length at which the sequence length warm-up ends. null is the longest sample's; set it if a few
  # samples are far longer than most.
  # seq_len_warmup_max: null

  # Truncate each training sample that is longer than ctx_len to the largest of these lengths that it reaches,
  # as in [8192, 32768]. That bounds the time that very long samples take; what is cut off is not learned.
  # ctx_len_cutoffs: []

  # For each of ctx_len_cutoffs, the number of burn-in tokens at the start of a sample, which only build up
  # the state, as in [0, 8192]. They cost only a forward pass, and are not learned. Empty means none.
  # ctx_len_warmup_steps: []

  # ---- Dropout and token weights

  # The dropout probability for the model's activations. Dropout reduces overfitting and slows learning. 0.01
  # to 0.05 can help with many epochs on little data.
  # dropout: 0.0

  # Do not learn from tokens whose loss is already at or below this; 0.1 skips those that the model gives 90%
  # or more. Try it on data full of boilerplate. It saves no time. 0 learns from all.
  # token_loss_threshold: 0.0

  # The fraction of tokens that are left out of the loss, picked at random in each step. Try 0.1 if many
  # epochs make the model recite its rows; each epoch then teaches less.
  # token_dropout_rate: 0.0

  # The loss weight of a sample's first trained token. The weight changes linearly to 2 minus this at the last
  # token. Try 0.5 to emphasize the end of long samples, which needs the longest memory, at the expense of
  # their start. 1 weights all tokens equally.
  # position_loss_bias: 1.0

  # Weight validation/loss in the same way, so that it is comparable with train/loss, but no longer with other
  # runs.
  # position_loss_bias_in_validation: false

  # ---- Logging

  # Log the training loss averaged over all devices. With false it covers only the first device's samples,
  # which is noisier and no faster. Leave it on.
  # consolidated_logging: true

  # Print a line for each backward pass within a step, to watch very long steps advance.
  # substep_logging: false

  # ---- Sample generations at each validation (training stays the same)

  # Texts that the model answers or continues after each validation, as in ["Who are you?"], so that you can
  # read what it has learned. The results are printed, and kept in samples.txt beside the logs. Training waits
  # meanwhile.
  # sample_prompts: []

  # The maximum number of tokens to generate for each prompt. They are computed one at a time, so keep it low
  # if you validate often, especially under deepspeed_stage_3 or fsdp.
  # sample_tokens: 100

  # Whether each prompt is a user's message, put in the training data's template as generate --chat does. null
  # means true if the data has prompts and answers. With false, the model continues the prompts as they are.
  # sample_chat: null

  # The sampling temperature: 0 is greedy decoding, and higher values give more varied text. Every validation
  # samples with the run's seed, so the output changes only because the model has.
  # sample_temperature: 1.0

  # Nucleus sampling: sample from the likeliest tokens that together have this probability. Lower it for
  # safer, duller text.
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
  # train[:1000].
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
  # model.objective sets this for you, so you need it only to prepare or preview data without a model section.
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
  # more documents, since the batch size counts packs. Nothing is cut. Test rows and rechunked data are never
  # packed. Turn it on if lengths vary widely and you want each step to hold about the same number of tokens.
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

  # Shuffle the rows once, the same way every time, before the test rows are taken. With false, the test rows
  # are the last ones. Turn it on if the file is sorted, as by topic or date.
  # test_split_shuffle: false

  # Shuffle the training rows in each epoch, based on the seed. With false, they come in the saved order. Turn
  # it off only if that order is deliberate: long runs of similar rows make the model forget the others.
  # dataloader_shuffle_training: true

  # Train on the test rows and validate on the training rows, for a quick trial. The saved data stays as it
  # is.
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
