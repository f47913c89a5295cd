"""Explanations of the keys that have no docstring of ours: those at the top level, and Lightning's.

Like the docstrings, they feed `--help`, `config-example.yaml` and `docs/options.md`.
"""

TOP_LEVEL_HELP = {
    "inherit": "Other config files to build on, as in [base.yml, small-gpu.yml], relative to this file. Later ones "
    "win, this file wins over them, and flags win over all. Use it to keep only what differs in each run's file.",
    "seed_everything": "Decides the order of the rows, any dropout and LoRA's starting values, so the same number "
    "repeats a run. Change it to see how much of a result is chance. true or false draws a seed and prints it. "
    "A resumed run keeps its checkpoint's.",
    "run_name": "Keep the checkpoints, logs and wandb run in run_dir/run_name, unless the config places them itself. "
    "Give each experiment its own, such as chat-lr2e-5.",
    "run_dir": "The folder that holds the named runs; null is runs. Without a run_name, it is this run's folder. "
    "Pick a disk with room: a checkpoint of full training takes about 12 bytes per parameter.",
    "ckpt_path": "A checkpoint to go on from as if the run had never stopped, or to validate; last is the run's "
    "last.ckpt. The config stays in charge, so a changed rate applies. To start a new run from a checkpoint's "
    "weights, give it as model.load_model instead.",
    "log_level": "The least important messages to show: debug, info, warning (notices alone) or error. Try debug to "
    "see which config files are applied. error also hides notices of fallbacks and dropped rows.",
    "allow_mismatch": "Go ahead with inputs that do not belong together, which otherwise stops the command. List the "
    "kinds that you mean: tokenizer (not the model's), stale_data (a dataset of the original trainer that is older "
    "than its source), base_model (another model than an adapter or a checkpoint began from), resume_data (other "
    "samples than the checkpoint's run had) or lr_final (above lr_init). The error names the kind.",
}

FLAG_HELP = {
    "--config": "A config file; -c for short. It may be given more than once: the later file wins, and flags win "
    "over all files.",
    "--print_config": "Print the result of all files, flags and defaults, and stop. Use it to see which value a run "
    "would get. With =skip_default it leaves the defaults out.",
    "--auto-resume-ckpt-dir": "Go on from the checkpoint with the highest step in this folder, or start afresh if it "
    "holds none. auto is the checkpoint callback's dirpath, or else the run folder's checkpoints/. Put it in any "
    "command that a scheduler may start again.",
    "--auto-resume-ckpt-mode": "last takes the highest step. 2nd-last takes the one before, or passes over a damaged "
    "checkpoint, and repeats the steps since.",
    "--overwrite-checkpoints": "Start a new run in a folder that holds another's checkpoints, and delete those once "
    "this one has saved. To keep them, choose another run_name or dirpath instead.",
}

LIGHTNING_HELP = {
    "accelerator": "What computes: gpu, cpu, or auto for the GPUs if there are any. Write gpu to get an error instead "
    "of a very slow run when the driver is missing. On a Mac, auto is the CPU; gpu or mps takes its GPU.",
    "devices": "How many GPUs of each machine to use, or which, as in [0, 2]; auto is all. More finish a step sooner "
    "and, with target_batch_size set, give the same result. On a CPU it is the number of processes.",
    "num_nodes": "The number of machines, each of which runs the same command. Raise it only when one is too slow: "
    "gradients then cross the network in every step.",
    "max_epochs": "Stop after this many epochs, which are passes over the training rows. Start with 1, or 2 to 3 on "
    "little data; after too many the model recites the rows and validation/loss rises. -1 sets no limit, and null is "
    "1000 unless max_steps or max_time is set.",
    "max_steps": "Stop after this many steps, which are updates of the weights; -1 sets no limit. The first limit "
    "that is met ends the run, and the rate's decay is fitted to it. Try 20 to see that a config works.",
    "max_time": 'Save and stop after this much training, as in "00:12:00:00" (days, hours, minutes, seconds). Use it '
    "on a fixed budget. The rate's decay does not know of it, so set max_steps too.",
    "val_check_interval": "Validate, which is to measure the loss on the test rows, every so many steps, or after "
    "each such share of an epoch, as in 0.25. null is at the end of each epoch. Try 500 on long epochs; training "
    "waits meanwhile. The last planned step is validated too.",
    "check_val_every_n_epoch": "Validate only in every so-manyth epoch, which saves time if epochs are very short. "
    "With null, val_check_interval counts steps across epochs, and may be longer than one; a run shorter than it "
    "never validates.",
    "limit_val_batches": "Validate on only this many batches of val_batch_size, or this share of them, as in 0.1. "
    "Try 20 if validation takes too long; its loss is then a rougher estimate. 0 turns it off, and null is all.",
    "logger": "Where metrics go. null writes lightning_logs/version_N/metrics.csv. For live charts, give "
    "TensorBoardLogger, or {class_path: WandbLogger, init_args: {project: rwkv}}, which uploads them to Weights & "
    "Biases; they need the tensorboard or wandb extra. A list gives several, and false none.",
    "default_root_dir": "Where logs and checkpoints go that nothing else places. null is the run folder, or else the "
    "working directory. It is simpler to set run_name.",
    "enable_progress_bar": "false hides the progress bar. Set it when the output goes to a file, which the bar would "
    "fill.",
    "callbacks": "Lightning's add-ons, as one class_path with its init_args or a list of them. ModelCheckpoint saves "
    "the run; without one, the latest epoch is kept. The end of the run is always saved, also as last.ckpt. "
    "The flag --trainer.callbacks.init_args.KEY reaches the ModelCheckpoint, and adds one if there is none.",
}

CHECKPOINT_HELP = {
    "dirpath": "The folder for checkpoints. null is the run folder's checkpoints/, or else one beside the logs. "
    "Remove it if run_name is to place them.",
    "every_n_train_steps": "Save every so many steps. A crash loses the steps since the last save, and each save "
    "pauses training, so aim at a few saves an hour.",
    "train_time_interval": 'Save by the clock instead, as in "0:30:00" for every half hour. Use it when you do not '
    "know how long a step takes. Only one of the three intervals may be set.",
    "every_n_epochs": "Save every so many epochs instead; 1 if no interval is set. Give 0 with checkpoint_tiers or "
    "checkpoint_ratio, to save only when they say.",
    "save_top_k": "How many checkpoints to keep: the best by monitor, or without one the latest. -1 keeps all, "
    "which can fill the disk. Start with 3.",
    "monitor": "What ranks the checkpoints: step to keep the latest, or validation/loss to keep those that do best "
    "on the test rows.",
    "mode": "Whether the highest or the lowest of monitor is best: max for step, min for a loss.",
    "save_last": "Give each save the name last.ckpt too, so that export finds the latest during the run. It takes no "
    "more space while that step is also kept under its own name.",
    "save_weights_only": "Leave out the optimizer's state. A checkpoint is then a third of the size and can be "
    "exported, but not resumed.",
}
