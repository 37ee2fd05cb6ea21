"""The parts that models are made of: mixers, feed-forwards, and what they need to load and run."""
