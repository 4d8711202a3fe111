"""Who may call what, how often and at what cost. docs/operating/security.md describes it."""
