"""Serves requests without a session, as revision 2026-07-28 has them, from a server that expects a session."""
