"""HTTP handlers for clients."""
