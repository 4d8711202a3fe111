"""What the services share for calls to the outside: the cache, budgets, recordings, and providers that fall back."""
