"""What several test files share: real servers, stand-ins for paid APIs, tiny models and ways to run the command."""
