"""Reads the configuration of the host's Postfix, Dovecot and systemd, and its available memory."""
