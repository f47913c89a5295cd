"""Evaluation: the loss on any data, the passkey test, LAMBADA, and the tasks of lm-evaluation-harness."""
