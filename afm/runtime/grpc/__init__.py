"""The gRPC server, and what binds each port to its proto."""
