"""Figures computed from episodes."""
