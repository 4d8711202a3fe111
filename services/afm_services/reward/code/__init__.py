"""The `code` verifier: runs a program against its tests in the sandbox."""
