"""What the services share for external calls: the cache, budgets, recordings, and providers that fall back."""
