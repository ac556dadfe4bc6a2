"""The only code that talks to an old server."""
