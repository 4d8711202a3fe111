"""Records a program's calls to a policy as one trajectory. It knows nothing of how the calls arrive."""
