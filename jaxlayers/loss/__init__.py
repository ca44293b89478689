"""A loss that any Python callback computes."""
