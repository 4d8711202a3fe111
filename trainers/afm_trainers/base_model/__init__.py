"""The checkpoint that training starts from."""
