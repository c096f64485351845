"""Keeps what earlier releases offered working: module paths, functions and run folders."""
