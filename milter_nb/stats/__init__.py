"""Persistent daily statistics of the milter and the trainer."""
