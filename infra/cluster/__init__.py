"""A real one-node Kubernetes cluster for tests. See docs/internals/test-cluster.md."""
