"""Replays labeled mail into a temporary database and measures error rates. It never opens the live one."""
