"""HTTP handlers for operators."""
