"""Reads mail folders and turns their messages into label requests."""
