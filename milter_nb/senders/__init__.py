"""Sender rules that override the model. docs/senders.md describes them."""
