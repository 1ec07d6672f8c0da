"""A statistical spam filter for Postfix."""

__version__ = "0.3.0"
