"""Immutable folders: their catalogue, and their files on a disk or in S3."""
