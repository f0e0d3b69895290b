"""Helpers for the tests of train_moe.py."""
