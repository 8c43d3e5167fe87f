"""What decides a query."""
