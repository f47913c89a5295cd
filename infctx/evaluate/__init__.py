"""Evaluation: a model's loss on any data (`loss.evaluate_loss`), and the passkey test (`passkey.evaluate_passkey`)."""
