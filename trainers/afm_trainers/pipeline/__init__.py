"""Runs a recipe's stages in order, and resumes."""
