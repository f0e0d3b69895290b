"""Helpers for the tests of train_gpt_binary.py."""
