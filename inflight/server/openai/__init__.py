"""OpenAI's protocol, with the routes that vLLM adds to it."""
