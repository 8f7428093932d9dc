"""Shared benchmark code: process measurement and dataset generation."""
