"""Connects the memory planner of `modeling.memory` to stored models and datasets, and to the device at hand."""
