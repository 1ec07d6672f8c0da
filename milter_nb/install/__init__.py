"""The files that `setup` installs, and the commands that it prints for Postfix, Dovecot and systemd."""
