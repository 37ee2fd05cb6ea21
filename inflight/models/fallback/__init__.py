"""For a model with no native family: transformers' own layers, around our attention, products and experts."""
