"""Runs training: imports mail, erases users, and fits and publishes the model."""
