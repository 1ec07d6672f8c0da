"""Extracts hashed features from excerpts, and maps them back to readable names."""
