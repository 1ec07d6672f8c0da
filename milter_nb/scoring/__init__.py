"""Turns one message into a score, a verdict and an explanation."""
