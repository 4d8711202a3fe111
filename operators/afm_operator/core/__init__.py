"""What the kinds share: the API client, the controller loop, leader election, and pods and Jobs."""
