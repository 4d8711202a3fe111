"""The `math` verifier: whether two answers have the same value."""
