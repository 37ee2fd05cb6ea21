"""What all protocols share: request bodies, conversations, tool formats, the reply parser and the generation path."""
