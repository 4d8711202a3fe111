"""Reinforcement learning by Adaptive Policy Optimization (APO)."""
