"""For tools that look for a setup.py. The settings are in pyproject.toml."""

from setuptools import setup

setup()
