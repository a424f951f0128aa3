"""Serving and deploying the flow."""
