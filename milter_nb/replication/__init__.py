"""Replicates data between hosts through Valkey or Redis.

Training examples go to one trainer, its model file goes to every member, and correspondents go from each host
to all others. Every change is delivered at least once and in order, and is idempotent, so any process may be
killed at any time. The database directory's lock is never held while waiting for the network.
"""
