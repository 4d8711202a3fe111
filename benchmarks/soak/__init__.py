"""The soak test, `make soak`: the worst requests, then load while parts are killed."""
