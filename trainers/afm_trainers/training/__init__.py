"""What SFT and RL share: examples, packing, the optimiser and checkpoints."""
