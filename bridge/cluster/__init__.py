"""Stores, leases and the relay: what lets several processes serve one set of sessions."""
