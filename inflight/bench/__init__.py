"""Workloads, load generation, simulation and reports."""
