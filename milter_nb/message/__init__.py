"""Parses untrusted message bytes into headers, text and MIME parts, within fixed resource limits."""
