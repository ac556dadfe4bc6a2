"""What the bridge keeps for its clients."""
