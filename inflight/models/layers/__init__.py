"""The parts that models are made of: mixers, feed-forwards, and what they need to load and run.

A part's file does not import torch when it is imported: the frontend and the simulator read configs without it.
"""
