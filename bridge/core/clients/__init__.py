"""Who a client is, which conversation is its own, and when that ends."""
