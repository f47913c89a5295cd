"""Measuring a model: its loss on any data, and a passkey test."""
