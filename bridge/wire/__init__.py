"""Bytes in, bytes out: no I/O and no await."""
