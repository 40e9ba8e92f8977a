"""Teach coding agents to manage their own context."""
