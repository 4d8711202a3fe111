"""Clients of the platform's services, over gRPC, and of chat models, over HTTP."""
